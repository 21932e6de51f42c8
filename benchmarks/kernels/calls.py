"""The cost of a call that computes next to nothing, and the memory of a long attention."""

import contextlib
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.tables import table
from benchmarks.worker import Worker

ROUNDS = 40
CALLS = 2000
HEADS, WIDTH = 12, 64


class _Small(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a + b).relu()


class _Calls:
    def measure(self) -> dict[str, float]:
        """Calls this short start no threads, so the runners can share a process."""
        import ferrule

        model, a, b = _Small().eval(), torch.randn(8), torch.randn(8)
        runners: dict[str, Callable[..., torch.Tensor]] = {
            "eager": model,
            "Inductor": torch.compile(model),
            "`optimize`": ferrule.optimize(model, (a, b)),
        }
        samples: dict[str, list[float]] = {name: [] for name in runners}
        for call in runners.values():
            torch.testing.assert_close(call(a, b), model(a, b))
        for _ in range(ROUNDS):
            for name, call in runners.items():
                start = time.perf_counter()
                for _ in range(CALLS):
                    call(a, b)
                samples[name].append((time.perf_counter() - start) / CALLS)
        return {name: statistics.median(own) for name, own in samples.items()}


def small_call() -> str:
    with contextlib.closing(Worker(_Calls())) as worker:
        seconds = worker.call("measure")
    ours = seconds.pop("`optimize`")
    lines = [["`optimize`", f"{ours * 1e6:.2f}", "", ""]]
    for (name, own), bound in zip(seconds.items(), (1, 1 / 3), strict=True):
        verdict = f"at most {bound:.2f}x: {'met' if ours / own <= bound else '**missed**'}"
        lines.append([name, f"{own * 1e6:.2f}", f"{ours / own:.2f}x", verdict])
    return table(["", "microseconds", "`optimize` over it", "target"], lines)


def _kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class _Attention:
    def measure(self, tokens: int, threads: int) -> float:
        """The MiB that a first call adds to the process, at its peak."""
        import ferrule

        torch.set_num_threads(threads)
        attend = torch.nn.functional.scaled_dot_product_attention
        operands = tuple(torch.randn(1, HEADS, tokens, WIDTH) for _ in range(3))
        fast = ferrule.optimize(lambda q, k, v: attend(q, k, v), operands)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _kibibytes("VmRSS")
        result = fast(*operands)
        added = _kibibytes("VmHWM") - before
        torch.testing.assert_close(result, attend(*operands), rtol=1e-4, atol=1e-5)
        return added / 1024


def attention_memory(threads: int) -> str:
    lines = []
    for tokens in (2048, 4096, 8192):
        with contextlib.closing(Worker(_Attention())) as worker:
            added = worker.call("measure", tokens, threads)
        result, scores = (HEADS * tokens * columns * 4 >> 20 for columns in (WIDTH, tokens))
        lines.append([str(tokens), f"{added:.1f}", str(result), str(scores)])
    return table(["tokens", "MiB added", "the result alone", "a matrix of scores"], lines)
