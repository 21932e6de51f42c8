"""How well each model's tasks would divide among more threads than this machine has."""

import contextlib
import heapq
import itertools
from collections.abc import Sequence

from benchmarks.catalogue import CATALOGUE, Unavailable
from benchmarks.tables import table
from benchmarks.worker import Worker
from benchmarks.workload import Workload

THREADS = (1, 2, 3, 4, 8, 16, 32, 48, 64)
REPEATS = 3


def finish_time(tasks: Sequence[float], workers: int) -> float:
    """Of one step, as src/runtime/executor.cpp hands it out: own share first, then the others'."""
    each, extra = divmod(len(tasks), workers)
    starts = [owner * each + min(owner, extra) for owner in range(workers + 1)]
    shares = [list(reversed(tasks[a:b])) for a, b in itertools.pairwise(starts)]
    idle = [(0.0, worker) for worker in range(workers)]
    for _ in tasks:
        now, worker = heapq.heappop(idle)
        share = next(filter(None, shares[worker:] + shares[:worker]))
        heapq.heappush(idle, (now + share.pop(), worker))
    return max(idle)[0]


class _Model:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def balances(self, batch: int) -> list[float]:
        import ferrule
        from ferrule._profile import task_times

        inputs = self._workload.inputs(batch)
        fast = ferrule.optimize(self._workload.module, (inputs,))
        shares = []
        for threads in THREADS:
            runs = [task_times(fast, threads, inputs) for _ in range(REPEATS)]
            steps = [list(map(min, *same)) for same in zip(*runs, strict=True)]
            total = sum(finish_time(tasks, threads) for tasks in steps)
            shares.append(sum(map(sum, steps)) / threads / total)
        return shares


def balance(models: list[str]) -> str:
    lines = []
    for entry in map(CATALOGUE.__getitem__, models):
        with contextlib.suppress(Unavailable):
            workload = Workload(entry)
            with contextlib.closing(Worker(_Model(workload))) as worker:
                shares = worker.call("balances", 1)
            lines.append([f"{entry.name} 1x{entry.size}", *(f"{share:.0%}" for share in shares)])
    return table(["threads", *map(str, THREADS)], lines)
