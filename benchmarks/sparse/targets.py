"""The speed targets of sparse programs, judged from the measurements."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.results import Cell, Results, SparseRow
from benchmarks.targets import Target, Verdict, lowest_speed

PEERS = ("eager", "scipy", "mkl")

NETWORKS = ("GCN", "attention")
ENOUGH_BANDWIDTH = 0.8

Measure = Callable[[Cell], float]


def seconds(cell: Cell) -> float:
    return cell.median


def peak_bytes(cell: Cell) -> float:
    return cell.peak_bytes


def kernel_rows(results: Results) -> list[SparseRow]:
    return [row for row in results.sparse if row.operation not in NETWORKS]


def network_rows(results: Results) -> list[SparseRow]:
    return [row for row in results.sparse if row.operation in NETWORKS]


def share_of_bandwidth(row: SparseRow, results: Results) -> float:
    cell = row.cells.get("optimize")
    if cell is None or cell.failure:
        return 0
    return row.bytes_moved / cell.median / results.bandwidths[row.threads]


def growth(row: SparseRow, results: Results, measure: Measure) -> float | None:
    """Ferrule's cost over that with a tenth of the entries; None if either was not measured."""
    key = (row.operation, row.family, row.size // 10, row.threads)
    smaller = next((other.cells for other in results.sparse if other.key == key), {})
    if "optimize" not in row.cells or "optimize" not in smaller:
        return None
    large, small = row.cells["optimize"], smaller["optimize"]
    return math.inf if large.failure or small.failure else measure(large) / measure(small)


@dataclass(frozen=True)
class GrowthTarget:
    title: str
    measure: Measure
    relation: str = "at most"
    bound: float = 12

    def judge(self, results: Results) -> Verdict | None:
        steps = (growth(row, results, self.measure) for row in kernel_rows(results))
        ratios = [ratio for ratio in steps if ratio is not None]
        if not ratios:
            return None
        value = math.inf if math.inf in ratios else statistics.geometric_mean(ratios)
        return Verdict(value, value <= self.bound, len(ratios))


TARGETS = {
    "ahead": Target(
        f"Speed over the fastest peer's, worst row below {ENOUGH_BANDWIDTH:.0%} of the bandwidth",
        ours="optimize",
        others=PEERS,
        summarise=lowest_speed,
        relation="at least",
        bound=1.5,
        select=lambda results: [
            row
            for row in kernel_rows(results)
            if share_of_bandwidth(row, results) < ENOUGH_BANDWIDTH
        ],
    ),
    "worst": Target(
        "Speed over the fastest peer's, worst row",
        ours="optimize",
        others=PEERS,
        summarise=lowest_speed,
        relation="at least",
        bound=0.9,
        select=kernel_rows,
    ),
    "networks": Target(
        "Speed of a graph network over eager's, worst row",
        ours="optimize",
        others=("eager",),
        summarise=lowest_speed,
        relation="at least",
        bound=2.5,
        select=network_rows,
    ),
    "time": GrowthTarget("Time for ten times the entries, geometric mean", seconds),
    "memory": GrowthTarget("Peak memory for ten times the entries, geometric mean", peak_bytes),
}
