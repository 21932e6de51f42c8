"""Times the sparse rows. One set of workers serves all the rows of a size."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import machine
from benchmarks.phases import Field, outcomes, run_rounds
from benchmarks.results import Cell, Results, SparseRow
from benchmarks.sparse.contestant import RUNNERS, SparseContestant, warm_up_capture
from benchmarks.sparse.problems import KERNELS, OPERATIONS, Problem
from benchmarks.worker import Worker

ENTRIES = [10**4, 10**5, 10**6, 10**7]
MINIMUM_ROUNDS = 3
SLOW_ROUND_SECONDS = 4
MOST_NETWORK_ENTRIES = 10**6
NETWORK_FAMILIES = ("uniform", "power-law")
PACKAGES = ("scipy", "sparse-dot-mkl", "mkl")


@dataclass(frozen=True)
class SparsePlan:
    operations: list[str]
    families: list[str]
    entries: list[int]
    runners: list[str]
    threads: list[int]
    seconds: float  # for the rounds of one row
    resume: bool

    def runners_of(self, operation: str) -> list[str]:
        return [name for name in self.runners if RUNNERS[name].offers(operation)]

    def rows(self, entries: int) -> Iterator[tuple[str, str]]:
        for operation in self.operations:
            for family in self.families:
                is_graph = entries <= MOST_NETWORK_ENTRIES and family in NETWORK_FAMILIES
                if (operation in KERNELS or is_graph) and self.runners_of(operation):
                    yield operation, family


class SparseField(Field):
    """The workers inherit the operands, so all runners read the same memory."""

    def __init__(self, problems: dict[tuple[str, str], Problem]) -> None:
        super().__init__(None)
        self._problems = problems

    def fork(self, name: str) -> Worker:
        return Worker(SparseContestant(name, self._problems))

    def check(self, names: list[str], row: SparseRow) -> dict[str, float]:
        """Fills in the row, and returns how long each correct first call took."""
        seconds = {}
        for name in names:
            if name not in self.workers:
                self.workers[name] = self.fork(name)
            cell = row.cells[name] = Cell()
            with self.recording_failure(name, cell):
                entrance = self.workers[name].call("enter", row.operation, row.family, row.threads)
                cell.difference, cell.peak_bytes = entrance.difference, entrance.peak_bytes
                row.bytes_moved = min(row.bytes_moved or entrance.bytes_moved, entrance.bytes_moved)
                seconds[name] = entrance.seconds
        return seconds


def time_sparse(plan: SparsePlan, results: Results) -> None:
    warnings.filterwarnings("ignore", message="Sparse .*(beta|invariant)")
    results.sparse_setting = machine.versions(PACKAGES)
    warm_up_capture()
    done = {
        row.key
        for row in results.sparse
        if plan.resume
        and all(
            name in row.cells and not row.cells[name].failure
            for name in plan.runners_of(row.operation)
        )
    }
    for threads in plan.threads:
        for entries in plan.entries:
            rows = [row for row in plan.rows(entries) if (*row, entries, threads) not in done]
            if rows:
                results.record_bandwidth(threads, machine.bandwidth(threads))
                _time_rows(rows, entries, threads, plan, results)


def _time_rows(
    rows: list[tuple[str, str]], entries: int, threads: int, plan: SparsePlan, results: Results
) -> None:
    problems = {(name, family): OPERATIONS[name](family, entries) for name, family in rows}
    with SparseField(problems) as field:
        for operation, family in rows:
            row = SparseRow(operation, family, entries, threads)
            first_calls = field.check(plan.runners_of(operation), row)
            rounds = MINIMUM_ROUNDS
            if sum(first_calls.values()) > SLOW_ROUND_SECONDS:
                rounds -= 1
                for name, seconds in first_calls.items():
                    row.cells[name].seconds.append(seconds)
            run_rounds(field, row.cells, plan.seconds, rounds)
            print(
                f"{time.strftime('%X')} {row.label}, threads {threads}: {outcomes(row.cells)}",
                flush=True,
            )
            results.record(results.sparse, row)
