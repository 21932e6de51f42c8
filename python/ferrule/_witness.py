"""Notices that a model has changed between two captures.

A snapshot cannot copy everything that a model reads, such as other modules' globals or opaque
objects. So before a late capture the previous one is repeated, and must give the same graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule._capture import Capture
from ferrule._errors import Error, UnsupportedError
from ferrule._sparse.form import Form, arrays_of, build, is_sparse


class Witness:
    def __init__(
        self, capture: Callable[[Sequence[Any]], Capture], leaves: Sequence[Any], text: str
    ) -> None:
        self._capture = capture
        self._leaves = list(map(_imitation, leaves))
        self._text = text

    def check(self) -> None:
        try:
            same = self._capture([make() for make in self._leaves]).text == self._text
        except UnsupportedError:
            same = False
        if not same:
            raise Error(
                "this call needs another capture, but Python state that the model reads has "
                "changed since optimize; call optimize again"
            )


def _imitation(leaf: Any) -> Callable[[], Any]:
    """Makes leaves that trace as this one does, without keeping its memory alive."""
    if not isinstance(leaf, torch.Tensor):
        return lambda: leaf
    if is_sparse(leaf):
        form, shape, arrays = Form.of(leaf), leaf.shape, list(map(_imitation, arrays_of(leaf)))
        return lambda: build(form, shape, [make() for make in arrays])
    sizes, strides, offset, dtype = leaf.shape, leaf.stride(), leaf.storage_offset(), leaf.dtype
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(sizes, strides, strict=True))
    number = leaf.item() if leaf.dim() == 0 else None  # capture may read it

    def make() -> torch.Tensor:
        memory = torch.empty(offset + span, dtype=dtype, device="cpu")
        tensor = memory.as_strided(sizes, strides, offset)
        return tensor if number is None else tensor.fill_(number)

    return make
