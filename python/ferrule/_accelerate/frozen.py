"""One copy of a model and of its packed weights, which all of its programs share."""

from typing import NamedTuple

import torch

from ferrule import _locks, _lowering
from ferrule._packing import Packings
from ferrule._snapshot import Snapshot
from ferrule._target import Target
from ferrule._tuning.tuner import Tuner
from ferrule._weights import Weights


class Options(NamedTuple):
    fallback: bool
    precision: str | None
    tuner: Tuner | None
    target: Target


class Frozen:
    def __init__(self, model: torch.nn.Module, options: Options, warned: set[str]) -> None:
        self.weights = Weights(live=False)
        snapshot = Snapshot(model, self.weights.snapshot)
        self.state = snapshot.state
        self.twins = dict(zip(map(id, model.modules()), snapshot.model.modules(), strict=False))
        self.packings = Packings(options.target)
        self.packings.drops_originals = True
        self.lowerings = _lowering.registered()
        self.lock = _locks.RLock()
        self.options = options
        self.warned = warned
