"""Sparse arguments and results: the way between a tensor and a program's arrays, at each call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule._compat import Size
from ferrule._sparse.form import Form, accessors
from ferrule._trace import Value

# Gives a program's inputs for one argument, or None if the argument does not fit the program.
Unpacker = Callable[[Any], Sequence[torch.Tensor] | None]
CARRIER = torch.zeros((), dtype=torch.bool, device="cpu")  # expanded, it holds nothing but sizes


class Stored(NamedTuple):
    """A sparse tensor in a trace, at one moment."""

    form: Form
    sizes: tuple[Size, ...]
    arrays: tuple[Value, ...]
    argument: int | None = None  # its place among the leaves of the call, if it is one

    @property
    def entries(self) -> Size:
        return self.arrays[-2].sizes[-1]

    @property
    def varies(self) -> bool:
        """Whether a size is symbolic. An argument then has a carrier for them after its arrays."""
        return any(isinstance(size, torch.SymInt) for size in self.sizes)


class Format(NamedTuple):
    """What a program expects of a sparse argument.

    Torch calls a tensor of fewer than two entries coalesced, whatever it was built from. With
    `takes_trivial`, such a one passes for an uncoalesced one.
    """

    form: Form
    index_dtype: torch.dtype
    shape: tuple[int, ...] | None  # None if it varies
    takes_trivial: bool

    @staticmethod
    def of(argument: Stored, takes_trivial: bool) -> "Format":
        shape = None if argument.varies else tuple(map(int, argument.sizes))
        return Format(argument.form, argument.arrays[0].dtype, shape, takes_trivial)


def describe(form: Form, index_dtype: torch.dtype) -> str:
    blocks = f", blocks of {[*form.block]}" * bool(form.block)
    order = ", uncoalesced" * (not form.coalesced)
    return f"layout {form.layout}{blocks}{order}, {index_dtype} indices"


def unpacker(expected: Format) -> Unpacker:
    """It checks what the arrays do not show, and the index dtype, which may differ next time."""
    form, index_dtype, shape, takes_trivial = expected
    layout, coalesced = form.layout, form.coalesced
    first, second, *others = accessors(layout)

    def coo(tensor: Any) -> Sequence[torch.Tensor] | None:
        if tensor.layout is not layout:
            return None
        if tensor.is_coalesced() is not coalesced and not (takes_trivial and tensor._nnz() < 2):
            return None
        if shape is None:
            return first(tensor), second(tensor), CARRIER.expand(tensor.shape)
        return (first(tensor), second(tensor)) if tensor.shape == shape else None

    def compressed(tensor: Any) -> Sequence[torch.Tensor] | None:
        if tensor.layout is not layout or (positions := first(tensor)).dtype is not index_dtype:
            return None
        if shape is None:
            return positions, second(tensor), tensor.values(), CARRIER.expand(tensor.shape)
        return (positions, second(tensor), tensor.values()) if tensor.shape == shape else None

    return compressed if others else coo
