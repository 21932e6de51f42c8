"""Runs programs on one call's inputs, to check and time them, with no effect on those inputs."""

import statistics
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _native
from ferrule._tolerance import Reference

_FEWEST_PAIRS = 5
_MOST_PAIRS = 200
# A difference must be this large, and show in this share of the pairs, to count as more than noise.
_LEAST_GAIN = 1.01
_LEAST_WINS = 0.75


class Pairs(NamedTuple):
    """The seconds of each step, in runs of two programs that took turns."""

    old: list[list[float]]
    new: list[list[float]]

    def seconds(self) -> tuple[float, float]:
        """Of a whole call. The new one's follow from the paired ratios, in which drift cancels."""
        old = statistics.median(map(sum, self.old))
        return old, old / statistics.median(self._ratios(range(len(self.old[0]))))

    def is_faster(self, steps: Collection[int] | None = None) -> bool:
        ratios = self._ratios(range(len(self.old[0])) if steps is None else steps)
        wins = sum(ratio > 1 for ratio in ratios)
        return statistics.median(ratios) >= _LEAST_GAIN and wins >= _LEAST_WINS * len(ratios)

    def _ratios(self, steps: Collection[int]) -> list[float]:
        def total(run: list[float]) -> float:
            return sum(run[step] for step in steps) + 1e-9  # a branch may not have run

        return [total(old) / total(new) for old, new in zip(self.old, self.new, strict=True)]


class Trials:
    def __init__(
        self, default: _native.Program, inputs: Sequence[Any], written: Collection[int]
    ) -> None:
        self._threads = torch.get_num_threads()
        self._originals = {position: inputs[position].detach() for position in written}
        self._inputs = [
            x.new_empty_strided(x.shape, x.stride()) if position in written else x
            for position, x in enumerate(inputs)
        ]
        expected = self._results(default)
        self._reference = Reference(lambda wide: {} if wide else expected)

    def agrees(self, program: _native.Program) -> bool:
        """Whether its results and writes are those of the default program."""
        try:
            results = self._results(program)
        except _native.KernelError:
            return False
        return not any(self._reference.difference(*item) for item in results.items())

    def compare(self, old: _native.Program, new: _native.Program, seconds: float) -> Pairs:
        pairs, end = Pairs([], []), time.monotonic() + seconds
        turns = [(old, pairs.old), (new, pairs.new)]
        for count in range(_MOST_PAIRS):
            if count >= _FEWEST_PAIRS and time.monotonic() >= end:
                break
            for program, runs in turns:
                runs.append([x for _, x in program.profile(self._fresh(), self._threads)])
            turns.reverse()
        return pairs

    def _fresh(self) -> list[Any]:
        for position, original in self._originals.items():
            self._inputs[position].copy_(original)
        return self._inputs

    def _results(self, program: _native.Program) -> dict[int, Any]:
        outputs = program.run(self._fresh(), self._threads)
        writes = [self._inputs[position].clone() for position in self._originals]
        return {place: x.cpu() for place, x in enumerate([*outputs, *writes])}
