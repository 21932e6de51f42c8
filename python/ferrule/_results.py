"""Decides which tensors a program returns, and rebuilds eager's results from them.

A program returns only fresh, dense tensors. A result that shares memory with an argument or with
another result, or that has gaps, is made afterwards as a view.
"""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy
import torch

from ferrule import _compat, _complex, _tree
from ferrule._compat_measured import symbols_in
from ferrule._errors import Cause, Error, refusal
from ferrule._inputs import Inputs
from ferrule._sparse import form
from ferrule._sparse.boundary import Stored
from ferrule._trace import Value

# Takes the program's outputs, its inputs and the leaves of the call.
Part = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Any]


class Results:
    def __init__(
        self,
        tree: _tree.Tree | None,
        leaves: Sequence[Any],
        shared: Collection[Value],
        private: Collection[Value],
    ) -> None:
        """The caller sees the memory of `shared` roots. That of `private` ones must not escape."""
        self._tree = tree
        self._leaves = leaves
        self.sparse = [leaf for leaf in leaves if isinstance(leaf, Stored)]
        self._owners: dict[Value, Value] = {}  # the input or output that each result is a view of
        self.outputs: dict[Value, list[_compat.Size]] = {}  # with their strides
        self._pieces = [piece for leaf in leaves for piece in _pieces(leaf)]
        values = dict.fromkeys(piece for piece in self._pieces if isinstance(piece, Value))
        users = collections.Counter(value.root for value in values)
        for value in values:
            root = value.root
            if root not in shared:
                alone = users[root] == 1 and value.memory_order() is not None
                if alone or root in private or root.memory_order() is None:
                    root = value
                self.outputs[root] = root.dense_strides()
            if value.is_lazy and root is not value and not _complex.needs_rebuilding(value, root):
                raise refusal([Cause(reason="a result is a conjugated view of another dtype")])
            self._owners[value] = root
        self._measured: dict[sympy.Symbol, Value] = {}

    def add_measured(self, holder: Callable[[sympy.Symbol], Value]) -> None:
        """Adds an output for each measured symbol that is needed to build the results."""
        numbers = [piece for piece in self._pieces if not isinstance(piece, Value)]
        for value, owner in self._owners.items():
            numbers += [] if value is owner else [*value.sizes, *value.strides, value.offset]
        for symbol in sorted({name for x in numbers for name in symbols_in(x)}, key=str):
            self._measured[symbol] = holder(symbol)
            self.outputs[self._measured[symbol]] = []

    def builder(self, inputs: Inputs, positions: Mapping[Value, int]) -> Part:
        """`positions` gives the place of each of the program's inputs."""
        for symbol, value in self._measured.items():
            inputs.find_measured(symbol, list(self.outputs).index(value) - len(self.outputs))
        distinct = list(dict.fromkeys(map(id, self._leaves)))
        by_id = {id(leaf): leaf for leaf in self._leaves}
        parts = [self._part(by_id[key], inputs, positions) for key in distinct]
        places = [distinct.index(id(leaf)) for leaf in self._leaves]
        assemble = _tree.builder(self._tree)
        if list(map(id, self._leaves)) == list(map(id, self.outputs)):
            return lambda outputs, tensors, leaves: assemble(iter(outputs))
        if self._tree is None and not self._measured:
            return parts[0]

        def build(outputs: Sequence[Any], tensors: Sequence[Any], leaves: Sequence[Any]) -> Any:
            leaves = [*leaves, *outputs] if self._measured else leaves
            made = [part(outputs, tensors, leaves) for part in parts]
            return assemble(map(made.__getitem__, places))

        return build

    def _part(self, leaf: Any, inputs: Inputs, positions: Mapping[Value, int]) -> Part:
        if isinstance(leaf, Stored):
            return self._sparse(leaf, inputs, positions)
        if isinstance(leaf, _compat.SYMBOLIC):
            number = inputs.reader([leaf])
            kind = _compat.python_type(leaf)
            return lambda outputs, tensors, leaves: kind(number(leaves)[0])
        if not isinstance(leaf, Value):
            return lambda outputs, tensors, leaves: leaf
        owner = self._owners[leaf]
        fresh = owner in self.outputs
        place = list(self.outputs).index(owner) if fresh else positions[owner]
        if leaf is owner:
            return lambda outputs, tensors, leaves: (outputs if fresh else tensors)[place]
        rank = len(leaf.sizes)
        in_parts = _complex.needs_rebuilding(leaf, owner)
        start = _complex.offset_in_parts if in_parts else lambda x: x.offset * x.dtype.itemsize
        layout = inputs.reader([*leaf.sizes, *leaf.strides, start(leaf) - start(owner)])

        def view(outputs: Sequence[Any], tensors: Sequence[Any], leaves: Sequence[Any]) -> Any:
            base = (outputs if fresh else tensors)[place]
            numbers = layout(leaves)
            if in_parts:
                return _complex.rebuild(leaf, base, numbers[:rank], numbers[rank:-1], numbers[-1])
            return _view(base, leaf.dtype, numbers[:rank], numbers[rank:-1], numbers[-1])

        return view

    def _sparse(self, result: Stored, inputs: Inputs, positions: Mapping[Value, int]) -> Part:
        if (index := result.argument) is not None:
            return lambda outputs, tensors, leaves: leaves[index]
        parts = [self._part(array, inputs, positions) for array in result.arrays]
        is_all = list(result.arrays) == list(self.outputs)
        read_sizes = inputs.reader(result.sizes) if result.varies else None
        kind, fixed = result.form, result.sizes
        in_order = kind._replace(coalesced=True)

        def build(outputs: Sequence[Any], tensors: Sequence[Any], leaves: Sequence[Any]) -> Any:
            arrays = outputs if is_all else [part(outputs, tensors, leaves) for part in parts]
            sizes: Any = fixed if read_sizes is None else read_sizes(leaves)
            # Torch calls a new tensor coalesced if it has fewer than two entries.
            trivial = not kind.coalesced and arrays[0].shape[1] < 2
            return form.build(in_order if trivial else kind, sizes, arrays)

        return build


def _pieces(leaf: Any) -> Sequence[Any]:
    """The dense tensors and numbers that a result is built from."""
    if not isinstance(leaf, Stored):
        return [leaf]
    return [*leaf.sizes, *leaf.arrays] if leaf.argument is None else []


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
