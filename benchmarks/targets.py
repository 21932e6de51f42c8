"""Ferrule's speed targets, judged from the measurements."""

import math
import operator
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.results import Results, Row

PEERS = ("eager", "inductor", "autotune", "aoti", "onnxruntime", "openvino")
NEAR_LIMIT = 0.85
RELATIONS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}


def relative_time(row: Row, ours: str, others: tuple[str, ...]) -> float | None:
    """The time of `ours` over that of the fastest of `others`; None if either was not measured.

    One of `others` that failed is not counted. If `ours` failed, its time is infinite.
    """
    if ours not in row.cells:
        return None
    if row.cells[ours].failure:
        return math.inf
    cells = [row.cells[name] for name in others if name in row.cells]
    best = min((cell.median for cell in cells if not cell.failure), default=None)
    return None if best is None else row.cells[ours].median / best


def relative_memory(row: Row, ours: str, others: tuple[str, ...]) -> float | None:
    """The peak memory of `ours` over the least of `others`, with the rules of `relative_time`."""
    if (time := relative_time(row, ours, others)) in (None, math.inf):
        return time
    cells = [row.cells[name] for name in others if name in row.cells]
    return row.cells[ours].peak_bytes / min(cell.peak_bytes for cell in cells if not cell.failure)


def share_of_limit(row: Row, results: Results) -> float:
    """The time that the multiply-adds or the weights alone would take, over that of `optimize`."""
    if (cell := row.cells.get("optimize")) is None or cell.failure:
        return 0
    computing = row.flops / results.fma_limits.get(row.threads, math.inf)
    reading = row.weight_bytes / results.bandwidths.get(row.threads, math.inf)
    return max(computing, reading) / cell.median


def _mean_speed(times: list[float]) -> float:
    return 0 if math.inf in times else 1 / statistics.geometric_mean(times)


def lowest_speed(times: list[float]) -> float:
    return 1 / max(times)


@dataclass(frozen=True)
class Verdict:
    value: float
    met: bool
    rows: int


@dataclass(frozen=True)
class Target:
    title: str
    ours: str
    others: tuple[str, ...]
    summarise: Callable[[list[float]], float]
    relation: str
    bound: float
    select: Callable[[Results], list[Row]] = lambda results: results.speed
    ratio: Callable[[Row, str, tuple[str, ...]], float | None] = relative_time

    def judge(self, results: Results) -> Verdict | None:
        ratios = (self.ratio(row, self.ours, self.others) for row in self.select(results))
        times = [ratio for ratio in ratios if ratio is not None]
        if not times:
            return None
        value = self.summarise(times)
        return Verdict(value, RELATIONS[self.relation](value, self.bound), len(times))


TARGETS = {
    "mean": Target(
        "Speed of `optimize` over the fastest peer's, geometric mean",
        ours="optimize",
        others=PEERS,
        summarise=_mean_speed,
        relation="at least",
        bound=1.0,
    ),
    "worst": Target(
        "Speed of `optimize` over the fastest peer's, worst row",
        ours="optimize",
        others=PEERS,
        summarise=lowest_speed,
        relation="at least",
        bound=1.0,
    ),
    "clear": Target(
        f"The same, worst row below {NEAR_LIMIT:.0%} of the machine's limit",
        ours="optimize",
        others=PEERS,
        summarise=lowest_speed,
        relation="at least",
        bound=1.25,
        select=lambda results: [
            x for x in results.speed if share_of_limit(x, results) < NEAR_LIMIT
        ],
    ),
    "dynamic": Target(
        "Time with dynamic shapes over that for the exact shape, worst row",
        ours="dynamic",
        others=("optimize",),
        summarise=max,
        relation="at most",
        bound=1.15,
    ),
    "backend": Target(
        "Speed of the backend over default `torch.compile`'s, geometric mean",
        ours="backend",
        others=("compile",),
        summarise=_mean_speed,
        relation="above",
        bound=1.0,
    ),
    "live": Target(
        "Time of the backend over that of `optimize`, worst throughput row",
        ours="backend",
        others=("optimize",),
        summarise=max,
        relation="at most",
        bound=1.3,
        select=lambda results: [row for row in results.speed if row.batch > 1],
    ),
    "cold": Target(
        "Time of a cold compile over Inductor's, worst model",
        ours="optimize",
        others=("inductor",),
        summarise=max,
        relation="at most",
        bound=0.5,
        select=lambda results: results.cold,
    ),
}

LOAD_TARGETS = {
    "time": Target(
        "Time from the file to the first result over ONNX Runtime's, worst row",
        ours="load",
        others=("onnxruntime",),
        summarise=max,
        relation="at most",
        bound=1 / 3,
        select=lambda results: results.loading,
    ),
    "memory": Target(
        "Peak memory over ONNX Runtime's, worst row",
        ours="load",
        others=("onnxruntime",),
        summarise=max,
        relation="below",
        bound=1.0,
        select=lambda results: results.loading,
        ratio=relative_memory,
    ),
}

PRECISION_TARGETS = {
    precision: Target(
        f"Speed at {precision} over the fastest peer's at {precision}, geometric mean",
        ours="optimize",
        others=PEERS,
        summarise=_mean_speed,
        relation="at least",
        bound=1.0,
        select=lambda results, prefix=precision: [
            row for row in results.precision if row.model.startswith(prefix)
        ],
    )
    for precision in ("bf16", "int8")
}

TRAINING_TARGET = Target(
    "Speed of a training step with the backend over default `torch.compile`'s, worst row",
    ours="backend",
    others=("compile",),
    summarise=lowest_speed,
    relation="at least",
    bound=1.0,
    select=lambda results: results.training,
)
