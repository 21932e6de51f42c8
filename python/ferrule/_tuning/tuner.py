"""Tunes the programs of one model within its budget, and reports the gains."""

import functools
import math
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ferrule import _cache, _native
from ferrule._progress import Progress
from ferrule._tuning import knobs
from ferrule._tuning.records import Records
from ferrule._tuning.search import Search
from ferrule._tuning.trials import Trials

_VERDICT_SECONDS = 1.0


@dataclass(frozen=True)
class Tuning:
    """What tuning did for one program. The times are those of its kernels in one call."""

    __module__ = "ferrule"

    default_seconds: float
    tuned_seconds: float  # equal to the default if nothing was faster
    measured: int  # candidates; the records spare those that were measured before
    rejected: int  # of those, for giving other results
    is_complete: bool  # False if the budget ran out

    @property
    def gain(self) -> float:
        return self.default_seconds / self.tuned_seconds if self.tuned_seconds else 1.0

    def __str__(self) -> str:
        default, tuned = self.default_seconds * 1e3, self.tuned_seconds * 1e3
        outcome = f"from {default:.4g} ms to {tuned:.4g} ms"
        if tuned == default:
            outcome = f"the default, at {default:.4g} ms, is the fastest"
        return (
            f"tuning gained {self.gain:.2f}x: {outcome}; {self.measured} new candidates measured"
            + f", {self.rejected} rejected for their results" * bool(self.rejected)
            + "; the budget ran out, and another run would go on" * (not self.is_complete)
        )


class Tuner:
    def __init__(self, budget: float, expects_more: bool) -> None:
        self.results: list[Tuning] = []
        self._expects_more = expects_more  # programs, for which each then leaves half of the budget
        self._seconds_left = budget

    @staticmethod
    def of(tune: bool | float, *, expects_more: bool = False) -> "Tuner | None":
        return Tuner(math.inf if tune is True else tune, expects_more) if tune else None

    def choose(
        self,
        graph: str,
        isa: str,
        store: _native.Store,
        inputs: Sequence[Any],
        written: Collection[int],
        progress: Progress,
    ) -> str:
        """The choices to compile with. The store must hold the graph's packed weights."""
        start, threads = time.monotonic(), torch.get_num_threads()

        @functools.lru_cache(maxsize=2)
        def program(choices: str) -> _native.Program:
            # Not through the disk cache, which these would flood.
            code = _native.compile(graph, isa, threads=threads, choices=choices)
            return _native.Program(code, store)

        records, default = Records(isa, threads), program("")
        try:
            default.accepts(inputs)  # a copy would hide an overlap
            trials = Trials(default, inputs, written)
        except _native.Overlap:
            return ""  # the call gets another program, on the memory that its arguments share
        except _native.KernelError:
            skip("the call fails")
            return ""
        search = Search(graph, isa, records, trials, lambda x: program(knobs.encode(x)))
        is_complete = search.run(start + self._seconds_left / (1 + self._expects_more), progress)

        # Records may come from other models, and kernels share caches, so the whole is judged too.
        choices = knobs.encode(search.best())
        name = _cache.key(graph, choices)
        if (times := records.times(name)) is None:
            is_usable = bool(choices) and trials.agrees(program(choices))
            tuned = program(choices) if is_usable else default
            pairs = trials.compare(default, tuned, _VERDICT_SECONDS * is_usable)
            before, after = pairs.seconds()
            times = before, after if is_usable and pairs.is_faster() else before
            records.note_times(name, *times)
            records.save()
        self._seconds_left -= time.monotonic() - start
        self.results.append(Tuning(*times, search.measured, search.rejected, is_complete))
        progress.close()
        _say(str(self.results[-1]))
        return choices if times[1] < times[0] else ""


def skip(reason: str) -> None:
    _say(f"a program is not tuned, because {reason}")


def _say(message: str) -> None:
    if sys.stderr is not None:
        print(f"ferrule: {message}", file=sys.stderr)
