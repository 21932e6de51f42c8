"""Notices and undoes what a model assigns to Python state while it is traced.

A graph replays only tensor operators. An assignment matters if the next call would read it, and
that is found out by tracing a second time and comparing fingerprints.
"""

import contextlib
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import sympy

from ferrule import _compat, _effects
from ferrule._compat_measured import symbols_in
from ferrule._trace import Call, SparseValue, Value

_ABSENT = object()


class Change(NamedTuple):
    name: str
    before: Any
    after: Any

    def refusal(self) -> str:
        reason = (
            f"it assigns to '{self.name}', which changes what a later call does; "
            "keep such state in a buffer of fixed shape"
        )
        unset = self.before is None or self.before is _ABSENT
        return reason + ", or if it is a cache, call the model once to fill it" * unset


class _Unknown:
    """Stands for a number that differs at each call. It can be counted on, and nothing else."""

    def __add__(self, other: object) -> "_Unknown":
        return self if isinstance(other, int | float | _Unknown) else NotImplemented

    __radd__ = __sub__ = __add__

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("this number changes from call to call")

    def __bool__(self) -> NoReturn:
        raise TypeError("this number changes from call to call")


class Watcher:
    """Watches dictionaries, lists and closure cells, and restores them when the block ends."""

    def __init__(self, state: Sequence[tuple[str, Any]]) -> None:
        self._saved = [(name, holder, _contents(holder)) for name, holder in state]

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()

    def restore(self) -> None:
        for _, holder, before in self._changed():
            if isinstance(holder, dict):
                holder.clear()
                holder.update(before)
            elif isinstance(holder, list):
                holder[:] = before.values()
            elif before:
                holder.cell_contents = before[None]

    def changes(self) -> Iterator[Change]:
        return (change for _, _, change in self._assignments())

    def blur_counters(self) -> list[Change]:
        """Makes each number that has changed unreadable, and returns those changes."""
        counters = []
        for holder, key, change in list(self._assignments()):
            _, before, after = change
            if {type(before), type(after)} <= {int, float, bool} and before != after:
                counters.append(change)
                if isinstance(holder, types.CellType):
                    holder.cell_contents = _Unknown()
                else:
                    holder[key] = _Unknown()
        return counters

    def _assignments(self) -> Iterator[tuple[Any, Any, Change]]:
        for name, holder, before in self._changed():
            after = _contents(holder)
            for key in {**before, **after}:
                old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
                if old is not new:
                    path = ".".join(str(part) for part in (name, key) if part not in ("", None))
                    yield holder, key, Change(path, old, new)

    def _changed(self) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
        for name, holder, before in self._saved:
            if before or holder:
                now = _contents(holder)
                if len(now) != len(before) or any(
                    now.get(key, _ABSENT) is not value for key, value in before.items()
                ):
                    yield name, holder, before


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return {None: holder.cell_contents}
        return {}
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))


class Fingerprints:
    """Numbers values so that those computed in the same way from the same tensors are equal."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(
        self, calls: Iterable[Call], labels: Mapping[Value, Hashable], items: Iterable[Any]
    ) -> list[Hashable]:
        """The fingerprints of `items` after the calls. `labels` identifies the arguments."""
        own: dict[Value, Hashable] = dict(labels)
        last_write: dict[Value, Hashable] = {}
        measured: dict[sympy.Symbol, sympy.Symbol] = {}  # named after the call that measures each

        def visit(item: Any) -> Hashable:
            if isinstance(item, Value):
                return own.get(item, item), last_write.get(item.root)
            if isinstance(item, list | tuple):
                return tuple(map(visit, item))
            expr = _compat.expression(item)
            return repr(expr.xreplace(measured) if symbols_in(expr) else expr)

        for call in calls:
            arguments = [value for _, value in call.arguments()]
            sizes = [size for value in call.results if value for size in value.sizes]
            if call.operator is _effects.MEASURE:
                sizes = [arguments.pop()]
            # A sparse operator gives the type that its result declares.
            layouts = [(x.levels, x.sizes) for x in call.results if isinstance(x, SparseValue)]
            dtypes = [value.dtype for value in call.results if value]
            key = (call.operator, visit([arguments, layouts, dtypes]))
            number = self._numbers.setdefault(key, len(self._numbers))
            for symbol in {name for size in sizes for name in symbols_in(size)} - measured.keys():
                measured[symbol] = sympy.Symbol(f"measured{number}", integer=True)
            own.update((value, (number, i)) for i, value in enumerate(call.results) if value)
            last_write.update((value.root, number) for value in call.written())
        return [visit(item) for item in items]
