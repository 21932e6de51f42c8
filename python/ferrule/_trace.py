"""What tracing produces: a list of operator calls on values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ferrule import _compat, _drift
from ferrule._compat import Operator, Size
from ferrule._compat_measured import holds, same_extent, symbols_in
from ferrule._source import Source


class Value:
    """A tensor with the layout that eager gives it. A view's `root` owns the memory."""

    __slots__ = ("conjugated", "dtype", "negated", "offset", "root", "sizes", "strides")

    def __init__(
        self,
        dtype: torch.dtype,
        sizes: Sequence[Size],
        strides: Sequence[Size],
        offset: Size = 0,
        root: "Value | None" = None,
    ) -> None:
        self.dtype = dtype
        self.sizes = tuple(sizes)
        self.strides = tuple(strides)
        self.offset = offset
        self.root: Value = root or self
        self.conjugated = self.negated = False  # a view that changes what it reads from its root

    @staticmethod
    def like(tensor: torch.Tensor, root: "Value | None" = None) -> "Value":
        value = Value(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), root)
        if root is not None:
            value.conjugated, value.negated = tensor.is_conj(), tensor.is_neg()
        return value

    @property
    def is_lazy(self) -> bool:
        return self.conjugated or self.negated

    def memory_order(self) -> list[int] | None:
        """The axes from outermost to innermost, or None if elements overlap or leave gaps."""
        axes = range(len(self.sizes))
        if any(holds(size == 0) for size in self.sizes):
            return list(axes)
        order = sorted(axes, key=lambda axis: -_compat.hint(self.strides[axis]))
        expected: Size = 1
        for axis in reversed(order):
            if holds(self.sizes[axis] == 1):
                continue
            if not same_extent(self.strides[axis], expected):
                return None
            expected = expected * self.sizes[axis]
        return order

    def may_repeat(self) -> bool:
        """Whether two elements might have one address, at the example's sizes."""
        reach = 0
        steps = zip(map(_compat.hint, self.strides), map(_compat.hint, self.sizes), strict=True)
        for stride, size in sorted(steps):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def dense_strides(self) -> list[Size]:
        """Eager's strides if they are dense, else contiguous ones."""
        order = self.memory_order()
        dense = dense_strides(self.sizes, order)
        if order is None:
            return dense
        triples = zip(self.sizes, self.strides, dense, strict=True)
        return [eager if _compat.hint(size) == 1 else stride for size, eager, stride in triples]


class SparseValue(Value):
    """It exists only between the sparse operators of graph text, which nothing else reads."""

    __slots__ = ("entries", "levels")

    def __init__(self, dtype: torch.dtype, sizes: Sequence[Size], levels: str, entries: Size):
        super().__init__(dtype, sizes, [0] * len(sizes))
        self.levels = levels
        self.entries = entries


class Draw(NamedTuple):
    """Where a random operator's numbers come from. Graph text adds these to its arguments."""

    seed: Value
    stream: int


@dataclass(slots=True)
class Call:
    operator: Operator
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[Value | None]
    source: Source
    on_copies: bool = False  # it writes to copies of its arguments, which are its last results
    measures: bool = (
        False  # it gives a symbol its value, so it is needed even if its results are not
    )
    draw: Draw | None = None
    finds: Any = None  # a symbol that it measures, for whose sake it is needed only if that is used

    def arguments(self) -> Iterator[tuple[_compat.Parameter, Any]]:
        yield from named_arguments(self.operator, self.args, self.kwargs)
        for name, value in zip(Draw._fields, self.draw or (), strict=False):
            yield _compat.Parameter(name, False, None, False, True), value

    def operands(self) -> list[Value]:
        return find(Value, [*self.args, *self.kwargs.values(), self.draw])

    def symbols(self) -> set[Any]:
        """The measured symbols that it mentions."""
        numbers = find(_compat.SYMBOLIC, [*self.args, *self.kwargs.values()])
        for value in filter(None, self.results):
            numbers += [*value.sizes, value.entries if isinstance(value, SparseValue) else 0]
        return {symbol for number in numbers for symbol in symbols_in(number)}

    def written(self) -> list[Value]:
        if self.on_copies or not _compat.is_mutating(self.operator):
            return []
        return find(Value, written_arguments(self.operator, self.args, self.kwargs))


def named_arguments(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[_compat.Parameter, Any]]:
    """Every parameter with its argument. One left out has its default, if Ferrule knows of it."""
    for position, parameter in enumerate(_compat.parameters(operator)):
        if position < len(args):
            yield parameter, args[position]
        elif parameter.name in kwargs or parameter.name not in _drift.added_arguments(operator):
            yield parameter, kwargs.get(parameter.name, parameter.default)


def arguments_by_name(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return {item.name: value for item, value in named_arguments(operator, args, kwargs)}


def objection(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Why the call cannot be compiled, if the cause is that torch has changed the operator."""
    drift = _drift.of(operator)
    return drift and drift.objection(arguments_by_name(operator, args, kwargs))


def written_arguments(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [value for item, value in named_arguments(operator, args, kwargs) if item.written]


def find(kind: Any, items: Iterable[Any]) -> list[Any]:
    """The instances of `kind` in nested lists and tuples."""
    found = []
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += find(kind, item)
    return found


def substitute(
    kind: Any, convert: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """An operator's arguments, with each instance of `kind` converted."""

    def visit(item: Any) -> Any:
        if isinstance(item, kind):
            return convert(item)
        return [visit(part) for part in item] if isinstance(item, list | tuple) else item

    return [visit(item) for item in args], {name: visit(item) for name, item in kwargs.items()}


def dense_strides(sizes: Sequence[Size], order: Sequence[int] | None = None) -> list[Size]:
    strides: list[Size] = [1] * len(sizes)
    step: Size = 1
    for axis in reversed(range(len(sizes)) if order is None else order):
        strides[axis] = step
        if _compat.hint(sizes[axis]) != 0:
            step = step * sizes[axis]
    return strides


def live_calls(calls: Sequence[Call], wanted: Iterable[Value]) -> list[Call]:
    """The calls of a functional trace that are checks or lead to `wanted`."""
    used = set(wanted)
    symbols: set[Any] = set()
    follows_symbols = any(call.finds is not None for call in calls)
    live = []
    for call in reversed(calls):
        needed = call.measures or not call.results or call.finds in symbols
        if needed or any(result in used for result in call.results):
            used.update(call.operands())
            symbols.update(call.symbols() if follows_symbols else ())
            live.append(call)
    return live[::-1]
