"""Matmuls against the FMA limit, and kernels that stream memory against its bandwidth."""

import contextlib
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from benchmarks import machine
from benchmarks.contestant import WrongResult, seconds_per_call
from benchmarks.tables import table
from benchmarks.worker import Worker
from benchmarks.workload import difference

ROUNDS = 15
TURN_SECONDS = 0.03
# Rows, depth and columns: the main ones of each model, and then some that no tile divides.
SHAPES = {
    "minilm": [(128, 384, 384), (128, 384, 1536), (1024, 1536, 384)],
    "bert": [(128, 768, 768), (128, 3072, 768), (512, 768, 3072)],
    "distilgpt2": [(64, 768, 2304), (256, 768, 50257)],
    "bart": [(32, 1024, 1024), (128, 1024, 4096)],
    "t5": [(64, 512, 2048), (32, 512, 32128)],
    "vit": [(197, 768, 3072), (788, 3072, 768)],
    "resnet50": [(3136, 64, 256), (196, 1024, 256), (49, 512, 2048)],
    "mobilenetv3": [(196, 112, 672), (3136, 72, 24)],
    "convnext": [(3136, 96, 384), (196, 1536, 384)],
    "odd": [(127, 381, 1531), (333, 777, 555), (1001, 1001, 1001)],
}
SIDE = 8192  # a square of floats is 256 MiB

Make = Callable[[], tuple[Callable[..., Any], tuple[torch.Tensor, ...]]]


def _squares(function: Callable[..., Any], count: int) -> Make:
    return lambda: (function, tuple(torch.randn(SIDE, SIDE) for _ in range(count)))


def _linear(rows: int, depth: int, columns: int) -> Make:
    return lambda: (torch.nn.Linear(depth, columns).eval(), (torch.randn(rows, depth),))


# With the squares that each reads and writes. Results go to an argument, since fresh memory of
# this size would measure the page faults.
STREAMS: dict[str, tuple[Make, int]] = {
    "add": (_squares(lambda out, a, b: out.copy_(a + b), 3), 3),
    "GELU": (_squares(lambda out, x: out.copy_(functional.gelu(x)), 2), 2),
    "layer norm": (_squares(lambda out, x: out.copy_(functional.layer_norm(x, (SIDE,))), 2), 2),
    "softmax": (_squares(lambda out, x: out.copy_(x.softmax(-1)), 2), 2),
    "sums of rows": (_squares(lambda x: x.sum(1), 1), 1),
    "sums of columns": (_squares(lambda x: x.sum(0), 1), 1),
    "one row times a weight": (_linear(1, SIDE, SIDE), 1),
}


class _Kernel:
    def __init__(self, make: Make) -> None:
        self._make = make

    def enter(self, threads: int) -> None:
        import ferrule

        torch.set_num_threads(threads)
        function, self._args = self._make()
        self._fast = ferrule.optimize(function, self._args)
        actual = self._fast(*self._args).clone()
        if (error := difference([actual], [function(*self._args)])) > 1e-4:
            raise WrongResult(f"differs from eager by {error:.1e}")

    def take_turn(self) -> float:
        return seconds_per_call(lambda: self._fast(*self._args), TURN_SECONDS)


def _rates(make: Make, work: float, threads: int, probe: Callable[[], float]) -> list[float]:
    """The kernel's best rate, the probe's, and the median ratio of turns that follow each other."""
    with contextlib.closing(Worker(_Kernel(make))) as worker:
        worker.call("enter", threads)
        pairs = [(work / worker.call("take_turn"), probe()) for _ in range(ROUNDS)]
    return [*map(max, zip(*pairs, strict=True)), statistics.median(a / b for a, b in pairs)]


def matmuls(thread_counts: list[int]) -> str:
    shapes = [(model, shape) for model, own in SHAPES.items() for shape in own]
    header, columns = ["model", "rows x depth x columns"], []
    for threads in thread_counts:
        rates = [
            _rates(_linear(m, k, n), 2 * m * k * n, threads, lambda t=threads: machine.fma_rate(t))
            for _, (m, k, n) in shapes
        ]
        limit = max(machine.fma_limit(threads), *(rate[1] for rate in rates))
        header += [f"{threads}: of the limit, {limit / 1e9:.0f} GFLOP/s", "of the probe beside it"]
        columns += [[rate[0] / limit for rate in rates], [rate[2] for rate in rates]]
    labels = [[model, " x ".join(map(str, shape))] for model, shape in shapes]
    return _shares(header, labels, columns, 0.9)


def streams(thread_counts: list[int]) -> str:
    header, columns = ["kernel", "MiB"], []
    for threads in thread_counts:
        limit = machine.bandwidth(threads)
        header.append(f"{threads}: of the bandwidth, {limit / 1e9:.1f} GB/s")
        columns.append(
            [
                _rates(make, count * SIDE**2 * 4, threads, lambda: 1.0)[0] / limit
                for make, count in STREAMS.values()
            ]
        )
    labels = [[name, str(count * SIDE**2 * 4 >> 20)] for name, (_, count) in STREAMS.items()]
    return _shares(header, labels, columns, 0.8)


def _shares(
    header: list[str], labels: list[list[str]], columns: list[list[float]], target: float
) -> str:
    lines = [[*label, *(f"{own[i]:.0%}" for own in columns)] for i, label in enumerate(labels)]
    met = (f"{sum(share >= target for share in own)} of {len(own)}" for own in columns)
    return table(header, [*lines, [f"**at least {target:.0%}**", "", *met]])
