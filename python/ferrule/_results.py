"""Decides which tensors a program returns, and rebuilds eager's results from them.

A program returns only fresh, dense tensors. A result that shares memory with an argument or with
another result, or that has gaps, is made afterwards as a view.
"""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy

from ferrule import _compat, _complex, _tree
from ferrule._assembly import Argument, Assembly, Constant, Dense, Number, Part, Sparse
from ferrule._compat_measured import symbols_in
from ferrule._errors import Cause, refusal
from ferrule._inputs import Inputs, known_sizes
from ferrule._sparse.boundary import Stored
from ferrule._trace import Value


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

    def assembly(self, inputs: Inputs, positions: Mapping[Value, int]) -> Assembly:
        """`positions` gives the place of each of the program's inputs."""
        for symbol, value in self._measured.items():
            inputs.find_measured(symbol, list(self.outputs).index(value))
        by_id = {id(leaf): leaf for leaf in self._leaves}
        places = {key: place for place, key in enumerate(by_id)}
        parts = tuple(self._part(leaf, inputs, positions) for leaf in by_id.values())
        order = tuple(places[id(leaf)] for leaf in self._leaves)
        held = [(list(self.outputs).index(x), x.dtype) for x in self._measured.values()]
        floats = tuple(pair for pair in held if pair[1].is_floating_point)
        return Assembly(self._tree, parts, order, len(self.outputs), floats)

    def _part(self, leaf: Any, inputs: Inputs, positions: Mapping[Value, int]) -> Part:
        if isinstance(leaf, Stored):
            if leaf.argument is not None:
                return Argument(leaf.argument)
            arrays = tuple(self._dense(array, inputs, positions) for array in leaf.arrays)
            return Sparse(leaf.form, inputs.formula(leaf.sizes), arrays)
        if isinstance(leaf, _compat.SYMBOLIC):
            return Number(_compat.python_type(leaf).__name__, inputs.formula([leaf]))
        return self._dense(leaf, inputs, positions) if isinstance(leaf, Value) else Constant(leaf)

    def _dense(self, leaf: Value, inputs: Inputs, positions: Mapping[Value, int]) -> Dense:
        owner = self._owners[leaf]
        fresh = owner in self.outputs
        place = list(self.outputs).index(owner) if fresh else positions[owner]
        if leaf is owner:
            return Dense(fresh, place, leaf.dtype, known_sizes(leaf.sizes))
        in_parts = _complex.needs_rebuilding(leaf, owner)
        start = _complex.offset_in_parts if in_parts else lambda x: x.offset * x.dtype.itemsize
        view = inputs.formula([*leaf.sizes, *leaf.strides, start(leaf) - start(owner)])
        sizes = known_sizes(leaf.sizes)
        return Dense(fresh, place, leaf.dtype, sizes, view, in_parts, leaf.conjugated, leaf.negated)


def _pieces(leaf: Any) -> Sequence[Any]:
    """The dense tensors and numbers that a result is built from."""
    if not isinstance(leaf, Stored):
        return [leaf]
    return [*leaf.sizes, *leaf.arrays] if leaf.argument is None else []
