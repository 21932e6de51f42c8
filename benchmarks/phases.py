"""The phases of a run: filling the caches, timing cold compiles, timing calls, and training."""

import collections
import contextlib
import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine
from benchmarks.catalogue import CATALOGUE, Entry, Unavailable
from benchmarks.contestant import Contestant, set_up
from benchmarks.results import Cell, Results, Row
from benchmarks.runners import RUNNERS, onnx_file
from benchmarks.trainees import TRAINEES, Trainee
from benchmarks.training import TRAINERS, Trainer
from benchmarks.worker import PATIENCE_SECONDS, Failure, Worker
from benchmarks.workload import Workload

MINIMUM_ROUNDS = 5
COLD_RUNNERS = ("inductor", "optimize")


@dataclass(frozen=True)
class Plan:
    models: list[str]
    runners: list[str]
    batches: list[str]  # "1" and "throughput"
    threads: list[int]
    seconds: float  # for the rounds of one row
    resume: bool
    trainees: list[str]

    def rows(self, entry: Entry) -> list[tuple[int, int]]:
        sizes = {"1": 1, "throughput": entry.throughput_batch}
        return [(sizes[batch], threads) for batch in self.batches for threads in self.threads]


class Field(contextlib.AbstractContextManager):
    """The workers of one model. One is kept for as long as what it built serves the next row."""

    def __init__(self, entry: Entry | Trainee | None) -> None:
        self.entry = entry
        self.flops: dict[int, int] = {}  # by batch size
        self.weight_bytes = 0
        self.workers: dict[str, Worker] = {}
        self._built_for: dict[str, tuple[int | None, int | None]] = {}

    def __exit__(self, *_: object) -> None:
        for name in list(self.workers):
            self.dismiss(name)

    def fork(self, name: str) -> Worker:
        raise NotImplementedError

    def export(self, names: list[str], batch: int) -> dict[str, Cell]:
        """Writes the files that the runners read, and returns the failures."""
        return {}

    def dismiss(self, name: str) -> None:
        if name in self.workers:
            self.workers.pop(name).close()
            self._built_for.pop(name, None)

    def enter(self, names: list[str], batch: int, threads: int, jobs: int) -> dict[str, Cell]:
        """Builds and checks the runners for a row, `jobs` of them at a time."""
        cells = {name: Cell() for name in names} | self.export(names, batch)
        waiting = collections.deque(name for name in names if not cells[name].failure)
        for name in waiting:
            self._assign(name, batch, threads)
        busy: dict[Any, str] = {}
        while waiting or busy:
            while waiting and len(busy) < jobs and not _needs_quiet(waiting[0], *busy.values()):
                name = waiting.popleft()
                self.workers[name].begin("enter", batch, threads)
                busy[self.workers[name].connection] = name
            for connection in wait(list(busy), PATIENCE_SECONDS) or list(busy):
                name = busy.pop(connection)
                with self.recording_failure(name, cells[name]):
                    cells[name].difference = self.workers[name].finish()
        return cells

    @contextlib.contextmanager
    def recording_failure(self, name: str, cell: Cell) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            cell.failure = str(failure)
            self.dismiss(name)

    def _assign(self, name: str, batch: int, threads: int) -> None:
        runner = RUNNERS[name]
        purpose = (None if runner.any_batch else batch, None if runner.any_threads else threads)
        if self._built_for.get(name) != purpose:
            self.dismiss(name)
            self.workers[name], self._built_for[name] = self.fork(name), purpose


class InferenceField(Field):
    def __init__(self, entry: Entry, batches: Iterable[int]) -> None:
        super().__init__(entry)
        self.workload = Workload(entry)
        self.weight_bytes = self.workload.weight_bytes()
        self.expected = {}
        for batch in set(batches):
            self.expected[batch], self.flops[batch] = self.workload.reference(batch)

    def fork(self, name: str) -> Worker:
        return Worker(Contestant(RUNNERS[name], self.workload, self.expected))

    def export(self, names: list[str], batch: int) -> dict[str, Cell]:
        readers = [name for name in names if name in RUNNERS and RUNNERS[name].reads_onnx]
        if readers and not onnx_file(self.workload, batch).exists():
            try:
                with contextlib.closing(self.fork(readers[0])) as exporter:
                    exporter.call("export", batch)
            except Failure as failure:
                return {name: Cell(failure=f"export to ONNX: {failure}") for name in readers}
        return {}


class TrainingField(Field):
    def __init__(self, trainee: Trainee) -> None:
        super().__init__(trainee)
        with contextlib.closing(self.fork("eager")) as counter:
            self.flops[trainee.batch] = counter.call("count_flops")

    def fork(self, name: str) -> Worker:
        return Worker(Trainer(name, self.entry))


def _needs_quiet(*names: str) -> bool:
    """Whether these must not be built side by side."""
    return len(names) > 1 and any(name in RUNNERS and RUNNERS[name].measures for name in names)


def prepare(plan: Plan) -> None:
    """Exports and compiles whatever later phases can take from disk. Only max-autotune times."""
    readers = [name for name in plan.runners if RUNNERS[name].reads_onnx]
    compilers = [name for name in plan.runners if RUNNERS[name].uses_inductor]
    # One export serves every thread count.
    for names, part in [(readers, replace(plan, threads=plan.threads[:1])), (compilers, plan)]:
        _set_up_inductor_for(names)
        wanted = {model: part.rows(CATALOGUE[model]) for model in plan.models if names}
        for field, rows in fields_of(wanted):
            for batch, threads in rows:
                log_row(field, batch, threads, field.enter(names, batch, threads, jobs=1))


def time_cold_compiles(plan: Plan, results: Results) -> None:
    names = [name for name in COLD_RUNNERS if name in plan.runners]
    wanted = {model: [(1, max(plan.threads))] for model in plan.models}
    for field, [(batch, threads)] in fields_of(to_do(plan, wanted, names, results.cold)):
        cells = {name: Cell(timed_at=time.time()) for name in names}
        for name, cell in cells.items():
            _set_up_inductor_for([name])
            with (
                tempfile.TemporaryDirectory() as folder,
                contextlib.closing(field.fork(name)) as worker,
                field.recording_failure(name, cell),
            ):
                cell.seconds.append(worker.call("compile_cold", batch, threads, Path(folder)))
        results.record(results.cold, row_of(field, batch, threads, cells))
        log_row(field, batch, threads, cells)


def time_calls(plan: Plan, results: Results) -> None:
    wanted = {model: plan.rows(CATALOGUE[model]) for model in plan.models}
    for field, rows in fields_of(to_do(plan, wanted, plan.runners, results.speed)):
        _set_up_inductor_for(plan.runners)
        for threads in plan.threads:
            results.record_limit(threads, machine.fma_limit(threads))
            results.record_bandwidth(threads, machine.bandwidth(threads))
        _time_rows(field, rows, plan, results, results.speed)


def time_training(plan: Plan, results: Results) -> None:
    plan = replace(plan, runners=[name for name in TRAINERS if name in plan.runners])
    wanted = {name: [(TRAINEES[name].batch, n) for n in plan.threads] for name in plan.trainees}
    for name, rows in to_do(plan, wanted, plan.runners, results.training).items():
        if rows:
            with TrainingField(TRAINEES[name]) as field:
                _time_rows(field, rows, plan, results, results.training)


def _time_rows(
    field: Field, rows: list[tuple[int, int]], plan: Plan, results: Results, table: list[Row]
) -> None:
    for batch, threads in rows:
        cells = field.enter(plan.runners, batch, threads, jobs=len(os.sched_getaffinity(0)))
        rates = run_rounds(field, cells, plan.seconds, probe=lambda n=threads: machine.fma_rate(n))
        row = row_of(field, batch, threads, cells)
        row.fma_rate = statistics.median(rates) if rates else None
        results.record(table, row)
        log_row(field, batch, threads, cells)


def run_rounds(
    field: Field,
    cells: dict[str, Cell],
    seconds: float,
    least: int = MINIMUM_ROUNDS,
    probe: Callable[[], float] | None = None,
) -> list[float]:
    """Each round gives every runner one turn, in a new order, so that drift falls on all alike.

    Returns what the probe gave before each turn.
    """
    readings = []
    shuffler = random.Random(0)
    start, rounds = time.time(), 0
    while rounds < least or time.time() < start + seconds:
        names = [name for name, cell in cells.items() if not cell.failure]
        if not names:
            break
        shuffler.shuffle(names)
        for name in names:
            readings += [probe()] if probe else []
            cells[name].timed_at = start
            with field.recording_failure(name, cells[name]):
                cells[name].seconds.append(field.workers[name].call("take_turn"))
        rounds += 1
    return readings


Wanted = dict[str, list[tuple[int, int]]]  # each model's batch sizes and thread counts


def to_do(plan: Plan, wanted: Wanted, names: list[str], table: list[Row]) -> Wanted:
    if not names:
        return {}
    done = {
        row.key
        for row in table
        if plan.resume and all(name in row.cells and not row.cells[name].failure for name in names)
    }
    return {
        model: [row for row in rows if (model, *row) not in done] for model, rows in wanted.items()
    }


def fields_of(wanted: Wanted) -> Iterator[tuple[Field, list[tuple[int, int]]]]:
    for model, rows in wanted.items():
        if not rows:
            continue
        try:
            field = InferenceField(CATALOGUE[model], (batch for batch, _ in rows))
        except Unavailable as reason:
            print(f"Skipping {model}: {reason}", flush=True)
            continue
        with field:
            yield field, rows


def _set_up_inductor_for(names: list[str]) -> None:
    if any(name in RUNNERS and RUNNERS[name].uses_inductor for name in names):
        _set_up_inductor()


@functools.cache
def _set_up_inductor() -> None:
    """Done in the parent, it spares each worker several seconds."""
    from torch._inductor import config

    # A pool of compile threads would not survive the fork. Both settings are restored afterwards.
    with config.patch(freezing=False, compile_threads=1):
        set_up(RUNNERS["inductor"])
    torch.compiler.reset()


def row_of(field: Field, batch: int, threads: int, cells: dict[str, Cell]) -> Row:
    entry = field.entry
    return Row(
        entry.name, batch, threads, entry.size, field.flops[batch], cells, field.weight_bytes
    )


def outcomes(cells: dict[str, Cell]) -> str:
    def outcome(cell: Cell) -> str:
        if cell.failure:
            return f"FAILED ({cell.failure})"
        return f"{cell.median:.4g} s" if cell.seconds else f"within {cell.difference:.0e}"

    return ", ".join(f"{name} {outcome(cell)}" for name, cell in cells.items())


def log_row(field: Field, batch: int, threads: int, cells: dict[str, Cell]) -> None:
    row = f"{field.entry.name}, batch {batch}, threads {threads}"
    print(f"{time.strftime('%X')} {row}: {outcomes(cells)}", flush=True)
