"""Interleaved turns of calls that each wait for the device."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

from benchmarks.contestant import TURN_SECONDS, WrongResult, seconds_per_call
from benchmarks.workload import difference

ROUNDS = 5


def median_seconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            samples[name].append(seconds_per_call(call, TURN_SECONDS))
    return {name: statistics.median(own) for name, own in samples.items()}


def check(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    if (error := difference([x.cpu() for x in actual], expected)) > 1e-3:
        raise WrongResult(f"differs from eager by {error:.1e}")


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"
