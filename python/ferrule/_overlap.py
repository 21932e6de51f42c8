"""Calls that write to an argument which shares memory with another, or among its own elements.

A program's inputs are separate, so the shared memory becomes one flat argument, and the model's
own arguments become views of it inside the graph.
"""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _compat
from ferrule._capture import Model
from ferrule._contract import Contract, sizes_of
from ferrule._sparse.form import is_sparse
from ferrule._trace import Value


class Merged(NamedTuple):
    key: Hashable  # equal for calls whose arguments overlap in the same way
    model: Model
    contract: Contract
    leaves: list[Any]


def merge(model: Model, contract: Contract, leaves: Sequence[Any]) -> Merged | None:
    """None if the overlap is not between plain views of one storage."""
    contract.check(leaves)
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and not is_sparse(leaf) and leaf.numel() > 0:
            groups[_compat.storage_identity(leaf)].append(index)
    merged = list(leaves)
    views = {}  # for each argument: the place of its memory, and its layout there
    for members in groups.values():
        tensors = [leaves[index] for index in members]
        if len(tensors) == 1 and not Value.like(tensors[0]).may_repeat():
            continue
        if len({tensor.dtype for tensor in tensors}) > 1:
            return None
        start = min(tensor.storage_offset() for tensor in tensors)
        length = max(map(_end, tensors)) - start
        for index, tensor in zip(members, tensors, strict=True):
            views[index] = (
                members[0],
                tensor.shape,
                tensor.stride(),
                tensor.storage_offset() - start,
            )
            merged[index] = None
        merged[members[0]] = tensors[0].detach().as_strided([length], [1], start)
    if not views:
        return None

    def function(flat: Sequence[Any]) -> Any:
        arguments = list(flat)
        for index, (place, sizes, strides, offset) in views.items():
            arguments[index] = flat[place][offset:].as_strided(sizes, strides)
        return model.function(arguments)

    dims = [
        (None,) * len(sizes_of(leaf)) if index in views else contract.dims[index]
        for index, leaf in enumerate(merged)
    ]
    return Merged(
        tuple(views.items()),
        dataclasses.replace(model, function=function),
        Contract(contract.names, merged, dims),
        merged,
    )


def _end(tensor: torch.Tensor) -> int:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in pairs) + 1
