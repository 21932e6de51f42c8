"""The torch device: what the host spends on an operator, and the wait for a first training step."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import ferrule
from benchmarks.gpu.opencl import heading
from benchmarks.gpu.turns import check, verdict
from benchmarks.tables import table

ROUNDS, CALLS = 30, 100
MOST_MICROSECONDS = 30
OPERATORS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "x + y": lambda x, y: x + y,
    "x.relu()": lambda x, y: x.relu(),
    "x * 0.5": lambda x, y: x * 0.5,
    "x.add_(y, alpha=0.5)": lambda x, y: x.add_(y, alpha=0.5),
    "x @ y": lambda x, y: x @ y,
    "x.sum(0)": lambda x, y: x.sum(0),
    "x.softmax(1)": lambda x, y: x.softmax(1),
    "x.clone()": lambda x, y: x.clone(),
    "x.t()": lambda x, y: x.t(),
}


def _microseconds(operator: Callable[..., torch.Tensor], *operands: torch.Tensor) -> float:
    """Of this thread's processor time, which leaves out a driver's own threads."""
    samples = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        for _ in range(CALLS):
            operator(*operands)
        samples.append((time.thread_time() - start) / CALLS * 1e6)
        torch.ferrule.synchronize()
    return statistics.median(samples)


def operators() -> str:
    ferrule.enable_device()
    lines = []
    for name, operator in OPERATORS.items():
        operands = [torch.randn(8, 8) for _ in range(2)]
        moved = [x.to("ferrule") for x in operands]
        check([operator(*moved)], [operator(*operands)])
        cpu, ours = (_microseconds(operator, *own) for own in (operands, moved))
        lines.append([f"`{name}`", f"{cpu:.1f}", f"{ours:.1f}", verdict(ours <= MOST_MICROSECONDS)])
    header = ["microseconds", "on the CPU", "on the device", f"at most {MOST_MICROSECONDS}"]
    return f"{heading()}\n\n{table(header, lines)}"


def _two_steps() -> None:
    """Prints the seconds from `enable_device` to the end of the first step, and of the second."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 11 * 11, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    images, labels = torch.randn(32, 1, 28, 28), torch.randint(10, (32,))
    start = time.perf_counter()
    ferrule.enable_device()
    model.to("ferrule")
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(model(images.to("ferrule")), labels.to("ferrule")).backward()
        optimizer.step()
        torch.ferrule.synchronize()
        print(time.perf_counter() - start)
        start = time.perf_counter()


def first_step() -> str:
    ferrule.enable_device()
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name}" for name in ("FERRULE_CACHE_DIR", "POCL_CACHE_DIR")}
        for state in ("cold", "warm"):
            command = [sys.executable, "-m", __name__]
            root = Path(__file__).parents[2]
            seconds = subprocess.check_output(command, env=os.environ | caches, cwd=root).split()
            lines.append([state, *(f"{float(x):.2f}" for x in seconds)])
    header = ["caches", "seconds to the end of the first step", "the second step"]
    return f"{heading()}\n\n{table(header, lines)}"


if __name__ == "__main__":
    _two_steps()
