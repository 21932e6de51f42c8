"""A Module's weights under the keys of the model's own state dict."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch

from ferrule import _compat, _compile, _placeholders
from ferrule._errors import Error
from ferrule._sparse.form import Form, arrays_of, build, malformed
from ferrule._specializer import Specializer
from ferrule._weights import SparseWeight, Weight, Weights


def name_weights(model: Any, weights: Weights) -> None:
    """A function has no state dict, so its tensors go by the names of its variables."""
    if isinstance(model, torch.nn.Module):
        with contextlib.suppress(Exception):  # a hook of the user's may raise anything
            tensors = model.state_dict(keep_vars=True).items()
            found = ((key, weights.find(x)) for key, x in tensors if isinstance(x, torch.Tensor))
            weights.keys = {key: weight for key, weight in found if weight is not None}
            return
    dense = [w for w in weights if not w.in_sparse and not w.is_literal]
    held: list[Weight | SparseWeight] = [*dense, *weights.sparse]
    weights.keys = {weight.name: weight for weight in held}


def values(specializer: Specializer) -> dict[str, torch.Tensor]:
    """State itself, and copies of the rest, since what has been packed must not change."""
    keys = specializer.model.weights.keys
    with specializer.lock, _compat.real_tensors(), _compile.public_errors():
        made = {weight: _value(weight) for weight in dict.fromkeys(keys.values())}
    return {key: made[weight] for key, weight in keys.items()}


def _value(weight: Weight | SparseWeight) -> torch.Tensor:
    if isinstance(weight, SparseWeight):
        return build(Form.of(weight.tensor), weight.tensor.shape, list(map(_value, weight.arrays)))
    if weight.absent is not None:
        return weight.absent.detach()
    return weight.value() if weight.live else weight.copy()


def read(path: str | os.PathLike[str], specializer: Specializer) -> dict[str, torch.Tensor]:
    from ferrule._stored import safetensors, torch_tensors

    found = {key: torch_tensors.dense(x) for key, x in safetensors.read(path).items()}
    keys = specializer.model.weights.keys
    by_weight = {keys[key]: value for key, value in found.items() if key in keys}
    return {key: by_weight[weight] for key, weight in keys.items() if weight in by_weight} | found


def missing(specializer: Specializer, given: Mapping[str, Any]) -> list[str]:
    """Batch norm does not insist on its counter, which older checkpoints lack."""
    keys = specializer.model.weights.keys
    return [key for key in keys if key not in given and not key.endswith("num_batches_tracked")]


def load(
    specializer: Specializer, given: Mapping[str, Any], prefix: str, problems: list[str]
) -> set[str]:
    """Returns the keys that it knows. It takes either all of their values or, with problems, none.

    A tensor that is in no state dict, such as a buffer that is not persistent, goes by its name.
    """
    weights = specializer.model.weights
    named = {w.name: w for w in weights if not w.in_sparse and not w.is_literal}
    known: dict[str, Weight | SparseWeight] = {**named, **weights.keys}
    taken = [key for key in known if key in given]
    found: dict[Weight, torch.Tensor] = {}
    before = len(problems)
    for key in taken:
        try:
            found.update(_pairs(known[key], given[key], found))
        except Error as error:
            problems.append(f"'{prefix}{key}' {error}")
    problems += _stale_views(weights, found)
    if found and len(problems) == before:
        try:
            _assign(specializer, found)
        except Error as error:
            problems.append(str(error))
    return set(taken)


def _pairs(
    weight: Weight | SparseWeight, value: Any, earlier: Mapping[Weight, torch.Tensor]
) -> list[tuple[Weight, torch.Tensor]]:
    own = weight.tensor
    if not isinstance(value, torch.Tensor):
        raise Error(f"must be a tensor, but is a {type(value).__name__}")
    if value.is_meta or _placeholders.has_no_data(value):
        raise Error("holds no data, since it is a meta or fake tensor")
    if (value.layout, value.shape) != (own.layout, own.shape):
        found = f"layout {value.layout}" if value.layout != own.layout else f"{[*value.shape]}"
        wanted = f"layout {own.layout}" if value.layout != own.layout else f"shape {[*own.shape]}"
        raise Error(f"must have {wanted}, but has {found}")
    if isinstance(weight, Weight):
        return [(weight, value)]
    if (problem := malformed(value)) is not None:
        raise Error(problem)
    if own.is_sparse and own.is_coalesced():
        value = value.coalesce()
    pairs = list(zip(weight.arrays, arrays_of(value), strict=True))
    if any(array.tensor.shape != new.shape for array, new in pairs):
        raise Error(
            f"has {value._nnz()} entries in values of shape {[*pairs[-1][1].shape]}, but the code "
            f"is for values of shape {[*pairs[-1][0].tensor.shape]}; optimize the model again"
        )
    for array, new in pairs[:-1]:
        if array in earlier and not torch.equal(earlier[array], new):
            raise Error("must have the pattern of the tensor with which it shared its indices")
        if not torch.equal(new.to(array.tensor.dtype).to(new.dtype), new):
            raise Error(f"has indices that do not fit in {array.tensor.dtype}")
    return pairs


def _stale_views(weights: Weights, changed: Mapping[Weight, torch.Tensor]) -> list[str]:
    """In eager a view follows its base. Here it is a weight of its own."""
    storages = {weight.storage for weight in changed}
    others = [w for w in weights if w.storage in storages and w not in changed]
    return [
        f"'{other.name}' shared memory with '{weight.name}', so it needs a value too, by that name"
        for other in others
        if (weight := next(filter(other.overlaps, changed), None)) is not None
    ]


def _assign(specializer: Specializer, values: Mapping[Weight, torch.Tensor]) -> None:
    with specializer.lock, _compat.real_tensors(), torch.inference_mode(False), torch.no_grad():
        copies = {weight: weight.empty().copy_(value) for weight, value in values.items()}
        specializer.review()
        frozen = {weight: value for weight, value in copies.items() if not weight.live}
        if frozen:
            specializer.replace_weights(frozen)
        for weight in copies.keys() - frozen.keys():
            weight.tensor.copy_(copies[weight])
            weight.recover = weight.absent = None
        specializer.review()
