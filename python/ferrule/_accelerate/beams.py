"""Reorders a cache for beam search, so that it keeps its room and is copied no more than needed."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule import _compat_transformers
from ferrule._accelerate import rooms
from ferrule._accelerate.arguments import Call

_SELECT = (torch.Tensor.index_select, torch.index_select)


class Beams(torch.overrides.TorchFunctionMode):
    """For one call of `generate`. The cache's own code runs, with a cheaper `index_select`."""

    def __init__(self) -> None:
        super().__init__()
        # By id, each tensor that is computed from the encoder, and a label that equal rows share.
        self._constant: dict[int, tuple[torch.Tensor, list[int]]] = {}

    def reorder(
        self, plain: Callable[[Any, torch.Tensor], Any], cache: Any, order: torch.Tensor
    ) -> Any:
        known, part = self._constant, _compat_transformers.encoder_part(cache)
        tensors = [x for x in Call([part]).leaves if x.ndim > 2]
        self._constant = {id(x): known.get(id(x)) or (x, _labels(x)) for x in tensors}
        with self:
            return plain(cache, order)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in _SELECT and len(args) == 3 and args[1] == 0 and not kwargs:
            return self._select(args[0], args[2])
        return function(*args, **kwargs or {})

    def _select(self, tensor: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        if order.ndim == 1 and id(tensor) in self._constant:
            labels = self._constant[id(tensor)][1]
            if [labels[row] for row in order.tolist()] == labels:
                return tensor
        if order.ndim != 1 or tensor.ndim < 3 or not rooms.has_room(tensor):
            return tensor.index_select(0, order)
        result = rooms.allocate(tensor, [len(order), *tensor.shape[1:]], spare=1)
        return torch.stack([tensor[row] for row in order.tolist()], out=result)


def _labels(tensor: torch.Tensor) -> list[int]:
    """The beams of one text are neighbours, and have the same encoder's output."""
    differs = (not torch.equal(a, b) for a, b in itertools.pairwise(tensor))
    return list(itertools.accumulate(differs, initial=0))[: len(tensor)]
