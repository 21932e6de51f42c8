"""What happens inside a worker: one runner is built, checked and timed on one model."""

import gc
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from benchmarks import runners
from benchmarks.catalogue import CATALOGUE
from benchmarks.workload import Workload, difference

TURN_SECONDS = 0.1


class WrongResult(Exception):
    """A runner's results are not eager's."""


def seconds_per_call(call: Callable[[], object], turn_seconds: float) -> float:
    """A short call is repeated, since the first finds cold caches."""
    times: list[float] = []
    end = time.perf_counter() + turn_seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def set_up(runner: runners.Runner) -> None:
    """Pays for imports, probes of the toolchain and precompiled headers, on a model of no row."""
    workload = Workload(CATALOGUE["minilm"], tiny=True)
    runner.build(workload, 2)(workload.inputs(2))


class Contestant:
    def __init__(
        self,
        runner: runners.Runner,
        workload: Workload,
        expected: dict[int, Sequence[torch.Tensor]],
    ) -> None:
        self._runner, self._workload, self._expected = runner, workload, expected
        self._call: runners.Call | None = None

    def export(self, batch: int) -> None:
        runners.export_onnx(self._workload, batch)

    def enter(self, batch: int, threads: int) -> float:
        """Gets ready for a row, and returns the difference from eager."""
        torch.set_num_threads(threads)
        self._inputs = self._workload.inputs(batch)
        start = time.perf_counter()
        if self._call is None:
            self._call = self._runner.build(self._workload, batch)
        results = self._call(self._inputs)
        self._seconds_to_enter = time.perf_counter() - start
        error = difference(results, self._expected[batch])
        if error > self._workload.entry.tolerance:
            raise WrongResult(f"differs from eager by {error:.1e}")
        # Or a collection of the compilers' garbage would fall into some turn.
        gc.freeze()
        return error

    def take_turn(self) -> float:
        return seconds_per_call(lambda: self._call(self._inputs), TURN_SECONDS)

    def compile_cold(self, batch: int, threads: int, empty_folder: Path) -> float:
        """Seconds from the model to its first result."""
        runners.use_compile_caches(empty_folder)
        torch.set_num_threads(threads)
        set_up(self._runner)
        torch.compiler.reset()
        self.enter(batch, threads)
        shutil.copytree(empty_folder, runners.CACHE, dirs_exist_ok=True)
        return self._seconds_to_enter
