"""Times the generation rows."""

import time

from benchmarks import machine
from benchmarks.catalogue import Unavailable
from benchmarks.generation.contestant import Contestant, supports
from benchmarks.generation.tasks import GENERATORS, NEW_TOKENS, Task
from benchmarks.phases import Field, Plan, outcomes, run_rounds, to_do
from benchmarks.results import Cell, GenerationRow, Results
from benchmarks.worker import Worker


def time_generation(plan: Plan, results: Results) -> None:
    wanted = {name: [(1, threads) for threads in plan.threads] for name in plan.models}
    for name, rows in to_do(plan, wanted, plan.runners, results.generation).items():
        if not rows:
            continue
        try:
            task = Task(GENERATORS[name])
        except Unavailable as reason:
            print(f"Skipping {name}: {reason}", flush=True)
            continue
        expected, bytes_moved = task.generate(NEW_TOKENS), task.bytes_per_token()
        for _, threads in rows:
            results.record_bandwidth(threads, machine.bandwidth(threads))
            cells = _time_row(plan, task, expected, threads)
            results.record(results.generation, GenerationRow(name, threads, bytes_moved, cells))
            print(f"{time.strftime('%X')} {name}, threads {threads}: {outcomes(cells)}", flush=True)


def _time_row(plan: Plan, task: Task, expected: list[int], threads: int) -> dict[str, Cell]:
    cells = {name: Cell() for name in plan.runners if supports(name, task)}
    with Field(None) as field:
        for name, cell in cells.items():
            field.workers[name] = Worker(Contestant(name, task, expected))
            with field.recording_failure(name, cell):
                cell.difference = field.workers[name].call("enter", threads)
        run_rounds(field, cells, plan.seconds)
    return cells
