"""A capture's arguments as symbols, and everything that the capture assumes about them.

The program checks the sizes, strides and guards that graph text can state. The rest is checked
by a Python function, which most captures do not need.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ferrule import _compat
from ferrule._compat import Size
from ferrule._compat_measured import symbols_in
from ferrule._contract import Contract, same_value, sizes_of
from ferrule._errors import Cause, refusal
from ferrule._graph_text import Graph, Printer
from ferrule._sizes import InexpressibleError, guard_text
from ferrule._trace import Value

Reader = Callable[[Sequence[Any]], Any]


@dataclass
class _Symbol:
    number: Any
    leaf: int
    label: str
    code: str  # reads it from `leaves`


class Inputs:
    def __init__(self, fakes: _compat.Fakes, contract: Contract, leaves: Sequence[Any]) -> None:
        self._fakes = fakes
        self._contract = contract
        self._leaves = leaves
        self._symbols: dict[sympy.Symbol, _Symbol] = {}
        self._measured: dict[sympy.Symbol, str] = {}  # the code that reads each
        self._floats: dict[int, torch.SymFloat] = {}
        self._python_guards: list[Any] = []
        self._pinned_offsets: set[int] = set()
        self._dynamic = any(map(any, contract.dims))
        self.sizes = [self._sizes(index) for index in range(len(leaves))]
        contract.check_sizes(self.sizes)
        # For a tensor, its value. For an int that varies, a tensor of that length to carry it.
        self.values: dict[int, Value] = {}
        for index, (leaf, sizes) in enumerate(zip(leaves, self.sizes, strict=True)):
            if isinstance(leaf, torch.Tensor):
                self.values[index] = Value(
                    leaf.dtype, sizes, self._strides(index), leaf.storage_offset()
                )
            elif sizes and isinstance(sizes[0], torch.SymInt):
                self.values[index] = Value(torch.bool, sizes, [0])

    def pin_offset(self, index: int) -> None:
        self._pinned_offsets.add(index)

    def scalar(self, index: int) -> torch.SymFloat | None:
        """Dynamo passes a float that varies as a float64 tensor of rank 0."""
        leaf = self._leaves[index]
        if leaf.dim() != 0 or leaf.dtype != torch.float64:
            return None
        if index not in self._floats:
            number = self._floats[index] = self._fakes.real(leaf.item())
            self._add(number, index, self._contract.names[index], f"leaves[{index}].item()")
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
        pairs = zip(self.values, inputs, strict=False)
        return {index: x if self._contract.is_tensor(index) else len(x) for index, x in pairs}

    def fixed_axes(self) -> list[tuple[int, int, tuple[str, int]]]:
        """Each size that started as a symbol and became a constant, and where it did."""
        origins = {id(symbol.number): name for name, symbol in self._symbols.items()}
        return [
            (index, axis, self._fakes.fixed_at(origins[id(size)]))
            for index, sizes in enumerate(self.sizes)
            for axis, size in enumerate(sizes)
            if isinstance(size, torch.SymInt) and _compat.expression(size).is_number
        ]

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
        printer = Printer(names)
        for name in remaining:
            symbol = self._symbols[name]
            bounds = self._fakes.bounds(name)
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

    def find_measured(self, symbol: sympy.Symbol, position: int) -> None:
        """Readers get this symbol from a tensor that the caller adds to the leaves."""
        self._measured[symbol] = f"leaves[{position}].item()"

    def reader(self, numbers: Sequence[Any]) -> Reader:
        """A function that computes these numbers from the leaves of a call."""
        return self._function([_compat.expression(number) for number in numbers], "[{}]", ", ")

    def python_check(self) -> Reader | None:
        """Checks what the program cannot. Call it after `text`."""
        checks: list[Reader] = []
        for index, leaf in enumerate(self._leaves):
            if index not in self.values:
                checks.append(_pin(index, lambda value: value, leaf))
            elif index in self._pinned_offsets:
                checks.append(_pin(index, torch.Tensor.storage_offset, leaf))
        # A guard on a float is replaced by its exact value, which no printing can blur.
        guarded = {name for guard in self._python_guards for name in guard.free_symbols}
        floats = {name: self._symbols[name] for name in guarded if not name.is_integer}
        for symbol in floats.values():
            checks.append(_pin(symbol.leaf, torch.Tensor.item, self._leaves[symbol.leaf]))
        guards = [guard for guard in self._python_guards if guard.free_symbols - floats.keys()]
        if guards:
            checks.append(self._function(guards, "{}", " and "))
        if not checks:
            return None

        def check(leaves: Sequence[Any]) -> bool:
            try:
                return all(part(leaves) for part in checks)
            except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError):
                return False  # an argument of the wrong kind, which the contract reports

        return check

    def _function(self, exprs: Sequence[Any], template: str, separator: str) -> Reader:
        names = {name for expr in exprs for name in getattr(expr, "free_symbols", ())}
        parameters = ", ".join(map(str, names))
        arguments = ", ".join(
            self._measured.get(name) or self._symbols[name].code for name in names
        )
        body = template.format(separator.join(f"({_compat.python_source(x)})" for x in exprs))
        # Only symbols, positions and numbers reach this source; no text of the user's does.
        source = f"lambda leaves: (lambda {parameters}: {body})({arguments})"
        return eval(source, _compat.python_namespace())  # type: ignore[no-any-return]

    def _add(self, number: Any, leaf: int, label: str, code: str) -> Any:
        self._symbols[_compat.expression(number)] = _Symbol(number, leaf, label, code)
        return number

    def _sizes(self, index: int) -> list[Size]:
        """Sizes 0 and 1 stay constants: torch's rules for them differ and leave no guard."""
        sizes: list[Size] = list(sizes_of(self._leaves[index]))
        for axis, dim in enumerate(self._contract.dims[index]):
            if dim is not None and sizes[axis] > 1:
                code = f"leaves[{index}]" + f".shape[{axis}]" * self._contract.is_tensor(index)
                symbol = self._fakes.integer(int(sizes[axis]))
                sizes[axis] = self._add(symbol, index, self._contract.label(index, axis), code)
        return sizes

    def _strides(self, index: int) -> list[Size]:
        """Each stride as the extent of the axes inside it where it is that, else as a symbol."""
        leaf, sizes = self._leaves[index], self.sizes[index]
        strides: list[Size] = list(leaf.stride())
        if not self._dynamic:
            return strides
        extents: dict[int, Size] = {1: 1}
        for axis in sorted(range(leaf.dim()), key=lambda axis: (leaf.stride(axis), -axis)):
            stride = leaf.stride(axis)
            if stride in extents:
                strides[axis] = extents[stride]
            elif stride > 1 and leaf.shape[axis] > 1 and leaf.numel() > 0:
                label = f"{self._contract.names[index]}.stride({axis})"
                code = f"leaves[{index}].stride({axis})"
                strides[axis] = self._add(self._fakes.integer(stride), index, label, code)
            if stride > 0 and leaf.shape[axis] > 1:
                extents[stride * leaf.shape[axis]] = strides[axis] * sizes[axis]
        return strides


def _pin(index: int, read: Callable[[Any], Any], example: Any) -> Reader:
    expected = read(example)
    return lambda leaves: same_value(read(leaves[index]), expected)


def _wording(condition: Any, labels: dict[str, str]) -> str:
    text = _compat.python_source(condition)
    return re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), text)
