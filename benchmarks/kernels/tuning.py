"""What `tune=True` gains, from empty records, by a measurement apart from the tuner's own."""

import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import runners
from benchmarks.catalogue import CATALOGUE, Unavailable
from benchmarks.contestant import TURN_SECONDS, seconds_per_call
from benchmarks.tables import table
from benchmarks.worker import Worker
from benchmarks.workload import Workload

MODELS = ("minilm", "resnet50", "mobilenetv3")
ROUNDS = 20
NODES, DEGREE, FEATURES = 100_000, 10, 64

Problem = tuple[Callable[..., Any], tuple[Any, ...]]


def _model(name: str) -> Problem:
    workload = Workload(CATALOGUE[name])
    return workload.module, (workload.inputs(1),)


def _sparse(*columns: int) -> Problem:
    torch.manual_seed(0)
    entries = torch.randint(NODES, (2, NODES * DEGREE))
    matrix = torch.sparse_coo_tensor(entries, torch.randn(NODES * DEGREE), (NODES, NODES))
    return lambda s, x: s @ x, (matrix.coalesce().to_sparse_csr(), torch.randn(NODES, *columns))


class _Tuner:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def measure(self, threads: int, folder: Path) -> list[str]:
        import ferrule

        runners.use_compile_caches(folder)
        torch.set_num_threads(threads)
        model, args = self._problem
        default = ferrule.optimize(model, args)
        start = time.perf_counter()
        tuned = ferrule.optimize(model, args, tune=True)
        seconds, [result] = time.perf_counter() - start, tuned.tuning_results()

        def turn(fast: Callable[..., Any]) -> float:
            return seconds_per_call(lambda: fast(*args), TURN_SECONDS)

        gain = statistics.median(turn(default) / turn(tuned) for _ in range(ROUNDS))
        return [str(result.measured), f"{seconds:.0f}", f"{result.gain:.2f}x", f"{gain:.2f}x"]


def gains(models: list[str], threads: int) -> str:
    problems = {name: functools.partial(_model, name) for name in MODELS if name in models}
    problems |= {"SpMV": _sparse, "SpMM": functools.partial(_sparse, FEATURES)}
    lines = []
    for name, make in problems.items():
        with (
            contextlib.suppress(Unavailable),
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Worker(_Tuner(make()))) as worker,
        ):
            lines.append([name, *worker.call("measure", threads, Path(folder))])
    return table(["", "candidates", "seconds", "gain reported", "gain measured again"], lines)
