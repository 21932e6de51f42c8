"""One copy of a model and of its packed weights, which all of its programs share."""

import torch

from ferrule import _locks, _lowering
from ferrule._packing import Packings
from ferrule._snapshot import Snapshot
from ferrule._weights import Weights


class Frozen:
    def __init__(self, model: torch.nn.Module, fallback: bool, warned: set[str]) -> None:
        self.weights = Weights(live=False)
        snapshot = Snapshot(model, self.weights.snapshot)
        self.state = snapshot.state
        self.twins = dict(zip(map(id, model.modules()), snapshot.model.modules(), strict=False))
        self.packings = Packings()
        self.packings.drops_originals = True
        self.lowerings = _lowering.registered()
        self.lock = _locks.RLock()
        self.fallback = fallback
        self.warned = warned
        self.counters: set[str] = set()  # the integer attributes of arguments that calls change
