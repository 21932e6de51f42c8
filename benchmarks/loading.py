"""Times the way from a saved model to its first result, with a new process for each sample."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import phases, runners
from benchmarks.results import Cell, Results
from benchmarks.worker import PATIENCE_SECONDS, Failure, Worker
from benchmarks.workload import Workload, difference

MODELS = ["bert"]
BATCH = 1


def _export(workload: Workload, folder: Path) -> Path:
    runners.export_onnx(workload, BATCH)
    return runners.onnx_file(workload, BATCH)


def _save(workload: Workload, folder: Path) -> Path:
    runners.RUNNERS["optimize"].build(workload, BATCH).save(folder / "model.ferrule")
    return folder / "model.ferrule"


# Each writes a runner's file, and returns its path.
FILES = {"onnxruntime": _export, "load": _save}


class Loader:
    """Takes the place of a worker: each of its turns is a process."""

    def __init__(self, name: str, field: phases.InferenceField, folder: Path) -> None:
        self.peaks: list[int] = []
        self.difference = 0.0
        self._name, self._field, self._folder = name, field, folder
        self._path: Path | None = None

    def write(self) -> Path:
        return FILES[self._name](self._field.workload, self._folder)

    def enter(self, threads: int) -> None:
        """A turn that is not counted brings the file into the page cache."""
        if self._path is None:
            with contextlib.closing(Worker(self)) as writer:
                self._path = writer.call("write")
        self._threads = threads
        self.call("take_turn")
        self.peaks.clear()

    def call(self, method: str) -> float:
        script = Path(__file__).with_name("first_result.py")
        inputs, results = self._folder / "inputs.npz", self._folder / "results.npz"
        command = [sys.executable, script, self._name, self._path, str(self._threads)]
        try:
            done = subprocess.run(
                [*command, inputs, results],
                capture_output=True,
                text=True,
                timeout=PATIENCE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"no answer in {PATIENCE_SECONDS} s") from None
        if done.returncode != 0:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise Failure(last_line[:200] or f"the process ended with status {done.returncode}")
        with np.load(results) as arrays:
            self.difference = difference(list(arrays.values()), self._field.expected[BATCH])
        if self.difference > self._field.entry.tolerance:
            raise Failure(f"differs from eager by {self.difference:.1e}")
        seconds, peak = done.stdout.split()[-2:]
        self.peaks.append(int(peak))
        return float(seconds)

    def close(self) -> None:
        """No process outlives its turn."""


def time_loads(plan: phases.Plan, results: Results) -> None:
    wanted = {model: [(BATCH, threads) for threads in plan.threads] for model in plan.models}
    runners.CACHE.mkdir(parents=True, exist_ok=True)
    for field, rows in phases.fields_of(phases.to_do(plan, wanted, plan.runners, results.loading)):
        # Beside the exports, so that both files are on one file system.
        with tempfile.TemporaryDirectory(dir=runners.CACHE) as folder:
            np.savez(Path(folder, "inputs.npz"), *(x.numpy() for x in field.workload.inputs(BATCH)))
            loaders = {name: Loader(name, field, Path(folder)) for name in plan.runners}
            for _, threads in rows:
                cells = _time_row(field, loaders, threads, plan.seconds)
                results.record(results.loading, phases.row_of(field, BATCH, threads, cells))
                phases.log_row(field, BATCH, threads, cells)


def _time_row(
    field: phases.Field, loaders: dict[str, Loader], threads: int, seconds: float
) -> dict[str, Cell]:
    cells = {name: Cell() for name in loaders}
    field.workers = dict(loaders)
    for name, loader in loaders.items():
        with field.recording_failure(name, cells[name]):
            loader.enter(threads)
    phases.run_rounds(field, cells, seconds)
    for name, cell in cells.items():
        if not cell.failure:
            cell.difference = loaders[name].difference
            cell.peak_bytes = statistics.median_high(loaders[name].peaks)
    return cells
