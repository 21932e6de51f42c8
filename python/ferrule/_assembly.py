"""How eager's results are put together from a program's outputs, as data and as a function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _complex, _tree
from ferrule._errors import Error
from ferrule._formula import Formula
from ferrule._sparse import form
from ferrule._stored import nesting

# Takes the program's outputs, its inputs and the leaves of the call.
Builder = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Any]


class Dense(NamedTuple):
    """One of the program's outputs or inputs, or a view of it."""

    is_output: bool
    place: int
    dtype: torch.dtype
    sizes: tuple[int | None, ...]  # None where one varies
    view: Formula | None = None  # its sizes, its strides and how far into the tensor it starts
    in_parts: bool = False  # the start counts real numbers, rather than bytes
    conjugated: bool = False
    negated: bool = False


class Sparse(NamedTuple):
    form: form.Form
    sizes: Formula
    arrays: tuple[Dense, ...]


class Number(NamedTuple):
    kind: str  # "int", "float" or "bool"
    value: Formula


class Argument(NamedTuple):
    leaf: int


class Constant(NamedTuple):
    value: Any


Part = Dense | Sparse | Number | Argument | Constant


class Assembly(NamedTuple):
    tree: Any  # a Tree, its stored form, or None for a single result
    parts: tuple[Part, ...]
    places: tuple[int, ...]  # the part that each leaf is; two leaves may be one object
    outputs: int
    floats: tuple[tuple[int, torch.dtype], ...]  # the outputs that hold a measured float

    def builder(self) -> Builder:
        tree, places = self.tree, self.places
        nest = nesting.consumer(tree) if isinstance(tree, dict) else _tree.builder(tree)
        if tree is not None and self._are_outputs([self.parts[place] for place in places]):
            return lambda outputs, inputs, leaves: nest(iter(outputs))
        parts = list(map(self._builder, self.parts))
        if tree is None:
            return parts[0]

        def build(outputs: Sequence[Any], inputs: Sequence[Any], leaves: Sequence[Any]) -> Any:
            made = [part(outputs, inputs, leaves) for part in parts]
            return nest(map(made.__getitem__, places))

        return build

    def _are_outputs(self, parts: Sequence[Part]) -> bool:
        return len(parts) == self.outputs and all(
            isinstance(part, Dense) and part.is_output and part.view is None and part.place == place
            for place, part in enumerate(parts)
        )

    def _builder(self, part: Part) -> Builder:
        if isinstance(part, Dense):
            return _dense(part)
        if isinstance(part, Sparse):
            return _sparse(part, self._are_outputs(part.arrays))
        if isinstance(part, Number):
            kind, read = {"int": int, "float": float, "bool": bool}[part.kind], part.value.reader()
            return lambda outputs, inputs, leaves: kind(read(leaves, outputs)[0])
        if isinstance(part, Argument):
            return lambda outputs, inputs, leaves: leaves[part.leaf]
        return lambda outputs, inputs, leaves: part.value


def _dense(part: Dense) -> Builder:
    is_output, place, rank = part.is_output, part.place, len(part.sizes)
    if part.view is None:
        return lambda outputs, inputs, leaves: (outputs if is_output else inputs)[place]
    read = part.view.reader()

    def build(outputs: Sequence[Any], inputs: Sequence[Any], leaves: Sequence[Any]) -> Any:
        base = (outputs if is_output else inputs)[place]
        numbers = read(leaves, outputs)
        if part.in_parts:
            return _complex.rebuild(part, base, numbers[:rank], numbers[rank:-1], numbers[-1])
        return _view(base, part.dtype, numbers[:rank], numbers[rank:-1], numbers[-1])

    return build


def _sparse(part: Sparse, is_all: bool) -> Builder:
    parts = list(map(_dense, part.arrays))
    read_sizes = part.sizes.reader() if part.sizes.facts else None
    kind, fixed = part.form, None if read_sizes else part.sizes.function()()
    in_order = kind._replace(coalesced=True)

    def build(outputs: Sequence[Any], inputs: Sequence[Any], leaves: Sequence[Any]) -> Any:
        arrays = outputs if is_all else [array(outputs, inputs, leaves) for array in parts]
        sizes: Any = fixed if read_sizes is None else read_sizes(leaves, outputs)
        # Torch calls a new tensor coalesced if it has fewer than two entries.
        trivial = not kind.coalesced and arrays[0].shape[1] < 2
        return form.build(in_order if trivial else kind, sizes, arrays)

    return build


def _view(
    base: torch.Tensor, dtype: torch.dtype, sizes: list[int], strides: list[int], start: int
) -> torch.Tensor:
    """`start` counts bytes from the first element of `base`."""
    offset, rest = divmod(int(base.storage_offset()) * base.itemsize + start, dtype.itemsize)
    if rest:
        raise Error(f"an argument's storage offset does not allow a view of it as {dtype}")
    if base.requires_grad and torch.is_grad_enabled():
        base = base.detach()  # a graph whose results need gradients does not get here
    memory = base if base.dtype == dtype else base.as_strided([0], [1], 0).view(dtype)
    return memory.as_strided(sizes, strides, offset)
