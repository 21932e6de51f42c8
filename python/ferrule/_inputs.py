"""A capture's arguments as symbols, and everything that the capture assumes about them.

The program checks the sizes, strides and guards that graph text can state. The rest becomes
checks in Python, which most captures do not need.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ferrule import _compat
from ferrule._checks import Check, SameFormat, SameOffset, SameValue
from ferrule._compat import Size
from ferrule._compat_measured import TYPICAL, symbols_in
from ferrule._contract import Contract, sizes_of
from ferrule._errors import Cause, refusal
from ferrule._formula import Fact, Formula, Reader
from ferrule._graph_text import Graph, Printer
from ferrule._layouts import Layout
from ferrule._sizes import InexpressibleError, guard_text
from ferrule._sparse.boundary import Stored
from ferrule._sparse.form import Form, array_names, arrays_of, is_sparse
from ferrule._trace import Value, dense_strides


@dataclass
class _Symbol:
    number: Any
    leaf: int
    label: str
    fact: Fact


class Inputs:
    def __init__(
        self, fakes: _compat.Fakes, contract: Contract, leaves: Sequence[Any], any_count: bool
    ) -> None:
        """With `any_count`, a sparse argument's number of entries is a symbol even at 0 and 1."""
        self._fakes = fakes
        self._contract = contract
        self.leaves = leaves
        self._symbols: dict[sympy.Symbol, _Symbol] = {}
        self._measured: dict[sympy.Symbol, Fact] = {}
        self._floats: dict[int, torch.SymFloat] = {}
        self._python_guards: list[Any] = []
        self._pinned_offsets: set[Value] = set()
        self._tensors: dict[Value, tuple[int, int | None]] = {}  # the leaf, and its array
        self._counts: dict[sympy.Symbol, int] = {}  # of entries, with the example's
        self.exposes_counts = False  # whether the model's own code has seen one
        self.precision: str | None = None  # that every text states
        self._pinned_floats: set[int] = set()
        self._dynamic = any(map(any, contract.dims))
        self.sizes = [self._sizes(index) for index in range(len(leaves))]
        contract.check_sizes(self.sizes)
        # For a tensor, its value. For an int that varies, a tensor of that length to carry it.
        self.values: dict[int, Value] = {}
        self.sparse: dict[int, Stored] = {}
        self.names: dict[Value, str] = {}  # of the program's first inputs, in order
        for index, (leaf, sizes) in enumerate(zip(leaves, self.sizes, strict=True)):
            if isinstance(leaf, torch.Tensor) and is_sparse(leaf):
                self._add_sparse(index, any_count)
            elif isinstance(leaf, torch.Tensor):
                self._add_dense(index)
            elif sizes and isinstance(sizes[0], torch.SymInt):
                self.values[index] = self._add_carrier(contract.names[index], sizes)

    def pin_offset(self, root: Value) -> None:
        if root in self._tensors:
            self._pinned_offsets.add(root)

    def tensors(self, leaves: Sequence[Any]) -> dict[Value, torch.Tensor]:
        """The program's inputs that are not carriers."""
        return {
            value: leaves[index] if array is None else arrays_of(leaves[index])[array]
            for value, (index, array) in self._tensors.items()
        }

    def taking_trivial(self, results: Sequence[Stored]) -> set[int]:
        """The uncoalesced arguments for which the flag changes nothing below two entries."""
        free = self._free_counts()
        counts = {_compat.expression(x.entries) for x in results if not x.form.coalesced}
        return {
            index
            for index, stored in self.sparse.items()
            if not stored.form.coalesced
            and (count := _compat.expression(stored.entries)) in free
            and counts <= {count}
        }

    def covers_example(self) -> bool:
        """False if a count of 0 or 1 has been traced as a symbol that cannot be so small."""
        free = self._free_counts()
        return all(count > 1 or name in free for name, count in self._counts.items())

    def scalar(self, index: int) -> torch.SymFloat | float | None:
        """Dynamo passes a float that varies as a float64 tensor of rank 0."""
        leaf = self.leaves[index]
        if leaf.dim() != 0 or leaf.dtype != torch.float64:
            return None
        with _compat.without_modes():
            example = leaf.item()
        if not math.isfinite(example):  # no guard could equate a symbol with it
            self._pinned_floats.add(index)
            return float(example)
        if index not in self._floats:
            number = self._floats[index] = self._fakes.real(example)
            self._add(number, index, self._contract.names[index], Fact("item", (index,)))
        return self._floats[index]

    def text(self, graph: Graph) -> str:
        """Fixes the symbols of each size that graph text cannot state, such as `int(1.7 * n)`."""
        fixed: set[sympy.Symbol] = set()
        while True:
            try:
                return self._new_printer().text(graph)
            except InexpressibleError as error:
                if any(map(symbols_in, error.symbols)):
                    reason = f"{error} depends on a tensor's values, and cannot be computed"
                    raise refusal([Cause(reason=reason)]) from None
                if error.symbols <= fixed:
                    raise refusal([Cause(reason=f"the size {error} cannot be expressed")]) from None
                for symbol in error.symbols:
                    number = self._symbols[symbol].number
                    _compat.python_type(number)(number)  # converting it adds the guard
                fixed |= error.symbols

    def leaves_from(self, inputs: Sequence[Any]) -> Any:
        """Enough of a call's leaves for a `reader`, from the inputs of its program."""
        given = dict(zip(self.names, inputs, strict=False))
        is_tensor = self._contract.is_tensor
        return {i: given[v] if is_tensor(i) else len(given[v]) for i, v in self.values.items()}

    def fixed_axes(self) -> list[tuple[int, int, tuple[str, int]]]:
        """Each size that started as a symbol and became a constant, and where it did."""
        origins = {id(symbol.number): name for name, symbol in self._symbols.items()}
        return [
            (index, axis, self._fakes.fixed_at(origins[id(size)]))
            for index, sizes in enumerate(self.sizes)
            for axis, size in enumerate(sizes)
            if isinstance(size, torch.SymInt) and _compat.expression(size).is_number
        ]

    def _free_counts(self) -> set[sympy.Symbol]:
        """Those that may be 0 or 1, because only Ferrule's own operators have met them."""
        if self.exposes_counts:
            return set()
        guarded = {name for guard in self._fakes.guards() for name in guard.free_symbols}
        unbounded = {name for name in self._counts if self._fakes.bounds(name) == (2, None)}
        return unbounded - guarded

    def _new_printer(self) -> Printer:
        """A printer that has declared the symbols which remain, and the guards on them."""
        self._fakes.unify()
        remaining = [
            name
            for name, symbol in self._symbols.items()
            if name.is_integer and _compat.expression(symbol.number) == name
        ]
        names = {name: f"s{position}" for position, name in enumerate(remaining)}
        measured = self._fakes.measured.integers
        names.update((name, f"u{position}") for position, name in enumerate(measured))
        printer = Printer(names, self.precision)
        free = self._free_counts()
        for name in remaining:
            symbol = self._symbols[name]
            bounds = (0, None) if name in free else self._fakes.bounds(name)
            printer.symbol(names[name], symbol.label, *bounds, _compat.hint(symbol.number))
        for name, declaration in measured.items():
            printer.measured(names[name], *declaration)
        labels = {str(name): self._symbols[name].label for name in remaining}
        self._python_guards = []
        for guard in dict.fromkeys(self._fakes.guards()):
            if any(not name.is_integer for name in guard.free_symbols):
                self._python_guards.append(guard)
            elif (condition := self._fakes.substitute(guard)) is not sympy.true:
                try:
                    printer.guard(guard_text(condition, names), _wording(condition, labels))
                except InexpressibleError:
                    self._python_guards.append(guard)
        return printer

    def find_measured(self, symbol: sympy.Symbol, place: int) -> None:
        """Formulas get this symbol from one of the program's outputs."""
        self._measured[symbol] = Fact("output", (place,))

    def formula(self, numbers: Sequence[Any]) -> Formula:
        facts = {name: symbol.fact for name, symbol in self._symbols.items()} | self._measured
        return Formula.of(list(map(_compat.expression, numbers)), facts)

    def reader(self, numbers: Sequence[Any]) -> Reader:
        """A function that computes these numbers from the leaves of a call."""
        return self.formula(numbers).reader()

    def all_sizes(self) -> Formula:
        """The sizes of every leaf, and then the number of entries of each sparse one."""
        counts = [stored.entries for stored in self.sparse.values()]
        return self.formula([*(size for sizes in self.sizes for size in sizes), *counts])

    def checks(self) -> tuple[Check, ...]:
        """What the program cannot check. Call it after `text`."""
        checks: list[Check] = [
            SameOffset(*place, int(root.offset))
            for root, place in self._tensors.items()
            if root in self._pinned_offsets
        ]
        for index, leaf in enumerate(self.leaves):
            if index not in self.values and index not in self.sparse:
                checks.append(SameValue(index, leaf))
            elif index in self.values and _has_ambiguous_format(leaf):
                channels_last = Layout.of(leaf).suggests_channels_last()
                checks.append(SameFormat(index, leaf.stride(), channels_last))
        # A guard on a float is replaced by its exact value, which no printing can blur.
        guarded = {name for guard in self._python_guards for name in guard.free_symbols}
        floats = {name: self._symbols[name] for name in guarded if not name.is_integer}
        for index in sorted(self._pinned_floats | {symbol.leaf for symbol in floats.values()}):
            checks.append(SameValue(index, self.leaves[index].item(), in_tensor=True))
        guards = [guard for guard in self._python_guards if guard.free_symbols - floats.keys()]
        return (*checks, self.formula(guards)) if guards else tuple(checks)

    def _add(self, number: Any, leaf: int, label: str, fact: Fact) -> Any:
        self._symbols[_compat.expression(number)] = _Symbol(number, leaf, label, fact)
        return number

    def _sizes(self, index: int) -> list[Size]:
        """Sizes 0 and 1 stay constants: torch's rules for them differ and leave no guard."""
        sizes: list[Size] = list(sizes_of(self.leaves[index]))
        for axis, dim in enumerate(self._contract.dims[index]):
            if dim is not None and sizes[axis] > 1:
                is_tensor = self._contract.is_tensor(index)
                fact = Fact("size", (index, axis)) if is_tensor else Fact("number", (index,))
                symbol = self._fakes.integer(int(sizes[axis]))
                sizes[axis] = self._add(symbol, index, self._contract.label(index, axis), fact)
        return sizes

    def _add_dense(self, index: int) -> None:
        leaf, sizes, name = self.leaves[index], self.sizes[index], self._contract.names[index]
        strides = leaf.stride()
        if self._dynamic:
            strides = self._strides(index, leaf, sizes, name, Fact("stride", (index,)))
        value = self.values[index] = Value(leaf.dtype, sizes, strides, leaf.storage_offset())
        self.names[value], self._tensors[value] = name, (index, None)

    def _add_carrier(self, name: str, sizes: Sequence[Size]) -> Value:
        carrier = Value(torch.bool, sizes, [0] * len(sizes))
        self.names[carrier] = name
        return carrier

    def _add_sparse(self, index: int, any_count: bool) -> None:
        leaf, sizes, name = self.leaves[index], self.sizes[index], self._contract.names[index]
        form = Form.of(leaf)
        for size, length in zip(sizes[form.batch :], form.block, strict=False):
            bool(size % length == 0)  # adds the guard
        wanted = form.array_sizes(sizes, self._count(index, any_count))
        labels = array_names(name, form.layout)
        arrays = tuple(
            self._add_array(index, *triple)
            for triple in zip(range(len(labels)), wanted, labels, strict=True)
        )
        self.sparse[index] = Stored(form, tuple(sizes), arrays, index)
        if self.sparse[index].varies:
            self._add_carrier(name, sizes)

    def _count(self, index: int, any_count: bool) -> Size:
        count = arrays_of(self.leaves[index])[-2].shape[-1]
        if count < 2 and not any_count:
            return count
        symbol = self._fakes.integer(count if count > 1 else TYPICAL)
        self._counts[_compat.expression(symbol)] = count
        self._add(symbol, index, f"{self._contract.names[index]}._nnz()", Fact("count", (index,)))
        return symbol

    def _add_array(self, index: int, place: int, sizes: list[Size], name: str) -> Value:
        array = arrays_of(self.leaves[index])[place]
        # The strides of an array with no entry or one say nothing about a longer one.
        if array.is_contiguous():
            strides = dense_strides(sizes)
        else:
            strides = self._strides(index, array, sizes, name, Fact("array stride", (index, place)))
        value = Value(array.dtype, sizes, strides, array.storage_offset())
        self.names[value], self._tensors[value] = name, (index, place)
        return value

    def _strides(
        self, index: int, leaf: torch.Tensor, sizes: Sequence[Size], name: str, fact: Fact
    ) -> list[Size]:
        """Each stride as the extent of the axes inside it where it is that, else as a symbol."""
        strides: list[Size] = list(leaf.stride())
        extents: dict[int, Size] = {1: 1}
        for axis in sorted(range(leaf.dim()), key=lambda axis: (leaf.stride(axis), -axis)):
            stride = leaf.stride(axis)
            if stride in extents:
                strides[axis] = extents[stride]
            elif stride > 1 and leaf.shape[axis] > 1 and leaf.numel() > 0:
                symbol, label = self._fakes.integer(stride), f"{name}.stride({axis})"
                own = fact._replace(place=(*fact.place, axis))
                strides[axis] = self._add(symbol, index, label, own)
            if stride > 0 and leaf.shape[axis] > 1:
                extents[stride * leaf.shape[axis]] = strides[axis] * sizes[axis]
        return strides


def known_sizes(sizes: Sequence[Size]) -> tuple[int | None, ...]:
    """None where one varies."""
    exprs = map(_compat.expression, sizes)
    return tuple(int(x) if isinstance(x, int | sympy.Integer) else None for x in exprs)


def _has_ambiguous_format(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dim() in (4, 5) and 1 in leaf.shape


def _wording(condition: Any, labels: dict[str, str]) -> str:
    text = _compat.python_source(condition)
    return re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), text)
