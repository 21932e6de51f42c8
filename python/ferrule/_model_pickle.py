"""The pickle of a Module that falls back. PyTorch runs part of it, so it holds the model itself.

Its weights are stored as in a checkpoint, and a meta tensor marks each one's place in the model.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _checkpoint_weights, _compat, _compile
from ferrule._contract import Contract
from ferrule._coverage import Origin
from ferrule._errors import Cause, refusal
from ferrule._example import model_of
from ferrule._signature import Signature
from ferrule._snapshot import Snapshot
from ferrule._specializer import Specializer
from ferrule._target import CPU, Target
from ferrule._weights import SparseWeight, Weight


class Pickled(NamedTuple):
    model: torch.nn.Module
    markers: Sequence[tuple[torch.Tensor, str | int]]  # with a name, or a sparse weight's position
    table: dict[str, Any]
    tensors: Sequence[torch.Tensor | None]
    from_meta: bool
    signature: Signature
    contract: Contract
    autocast: tuple[bool, torch.dtype]
    fallbacks: Sequence[Cause]
    refused_whole: bool
    precision: str | None = None
    target: Target = CPU


def describe(signature: Signature, specializer: Specializer, origin: Origin) -> Pickled:
    if not isinstance(origin.model, torch.nn.Module):
        remedy = "PyTorch runs that part, so the model must be an nn.Module to be pickled."
        raise refusal(specializer.fallbacks, remedy)
    weights = specializer.model.weights
    markers: dict[Weight | SparseWeight, torch.Tensor] = {}

    def mark(tensor: torch.Tensor, name: str) -> torch.Tensor:
        if (weight := weights.find(tensor)) is None:
            return tensor
        marker = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if isinstance(tensor, torch.nn.Parameter):
            marker = torch.nn.Parameter(marker, requires_grad=False)
        return markers.setdefault(weight, marker)

    def place(weight: Weight | SparseWeight) -> str | int:
        return weight.name if isinstance(weight, Weight) else weights.sparse.index(weight)

    with specializer.lock, _compat.real_tensors(), _compile.public_errors():
        model = Snapshot(origin.model, mark).model
        table, tensors = _checkpoint_weights.describe(weights)
        with specializer.autocast():
            autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return Pickled(
            model=model,
            markers=[(marker, place(weight)) for weight, marker in markers.items()],
            table=table,
            tensors=tensors,
            from_meta=weights.from_meta,
            signature=signature,
            contract=specializer.contract,
            autocast=autocast,
            fallbacks=tuple(specializer.fallbacks),
            refused_whole=specializer.refused_whole,
            precision=specializer.model.precision,
            target=specializer.model.target,
        )


def restore(pickled: Pickled) -> tuple[Signature, Specializer, Origin]:
    """The model is captured at its first call."""
    with _compat.real_tensors():
        weights = _checkpoint_weights.restore(pickled.table, pickled.tensors)
        weights.from_meta = pickled.from_meta
        kept = {
            id(marker): (weights.sparse[place] if isinstance(place, int) else weights[place]).tensor
            for marker, place in pickled.markers
        }
        snapshot = Snapshot(pickled.model, lambda tensor, name: kept.get(id(tensor), tensor))
    model = model_of(snapshot, pickled.signature, weights)
    model.precision, model.target = pickled.precision, pickled.target
    enabled, dtype = pickled.autocast
    with torch.autocast("cpu", dtype if enabled else None, enabled):
        specializer = Specializer(model, pickled.contract, fallback=True)
    specializer.fallbacks = dict.fromkeys(pickled.fallbacks)
    specializer.refused_whole = pickled.refused_whole
    specializer.packings.drops_originals = True
    return pickled.signature, specializer, Origin(snapshot.model, calls=())
