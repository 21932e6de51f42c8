"""Finds the best value of each knob of one program, one knob after another.

A round changes one knob of every site at once. Each step is timed by itself, so one compile and a
few calls judge all of those candidates, on the real data and with the caches as the model has them.
"""

import time
from collections.abc import Callable

from ferrule import _native
from ferrule._progress import Progress
from ferrule._tuning import knobs
from ferrule._tuning.knobs import Choices
from ferrule._tuning.records import Candidate, Records
from ferrule._tuning.trials import Trials

_ROUND_SECONDS = 0.3


class Search:
    def __init__(
        self,
        graph: str,
        isa: str,
        records: Records,
        trials: Trials,
        load: Callable[[Choices], _native.Program],
    ) -> None:
        self.measured = 0  # candidates
        self.rejected = 0  # for their results
        self._graph, self._isa = graph, isa
        self._records, self._trials, self._load = records, trials, load
        self._steps: dict[str, set[int]] = {}
        for offer in knobs.offers(graph, isa, {}):
            self._steps.setdefault(offer.site, set()).update(offer.steps)

    def best(self) -> Choices:
        return self._records.best(self._steps)

    def run(self, deadline: float, progress: Progress) -> bool:
        """False if the time ran out first. The records are saved after each round."""
        batches: list[list[Candidate]] = []
        while pending := self._pending():
            progress.tuned(self.measured, self.measured + len(pending))
            if time.monotonic() >= deadline:
                return False
            first_of_site = {candidate[0]: candidate for candidate in reversed(pending)}
            batches += self._try(batches.pop() if batches else list(first_of_site.values()))
            self._records.save()
        return True

    def _pending(self) -> list[Candidate]:
        return [
            (offer.site, offer.knob, value)
            for offer in knobs.offers(self._graph, self._isa, self.best())
            for value in offer.values[1:]
            if not self._records.has_tried(offer.site, offer.knob, value)
        ]

    def _try(self, batch: list[Candidate]) -> list[list[Candidate]]:
        """If the results differ, returns the halves, since one may be innocent."""
        best = self.best()
        program = self._load({**best, **{(site, knob): value for site, knob, value in batch}})
        better = []
        if self._trials.agrees(program):
            current = self._load(best)
            better = batch
            for _ in range(2):  # among many candidates, some win once by chance
                if better:
                    pairs = self._trials.compare(current, program, _ROUND_SECONDS)
                    better = [x for x in better if pairs.is_faster(self._steps[x[0]])]
        elif len(batch) > 1:
            return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        else:
            self.rejected += 1
        for candidate in batch:
            self._records.note(*candidate, is_better=candidate in better)
        self.measured += len(batch)
        return []
