"""Splits a call into its form, which programs are compiled for, and the leaves that they take.

Unlike `_tree`, it opens every object by its attributes and remembers the objects, so that what a
model does to its cache can be done to the caller's. It runs for each token, so it is flat.
"""

import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, cast

import torch

from ferrule import _tree

_Tensor = torch.Tensor
_TENSOR, _NUMBER, _CONSTANT, _FLOAT, _SEQUENCE, _MAPPING, _OBJECT, _OPAQUE = range(8)
_CONSTANTS = (
    *(int, str, bytes, type(None), enum.Enum, type, types.BuiltinFunctionType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_BY_VALUE = {bool, str, type(None), torch.dtype, torch.device}
# A counter's leaf is larger by this much, since a leaf of 1 would need a program of its own.
COUNTER_SHIFT = 1
# The type of each container on the way to a leaf, and the key in it.
Path = tuple[tuple[type, Any], ...]


class Call:
    __slots__ = ("_counters", "form", "leaves", "objects", "opaque")

    def __init__(self, values: Iterable[Any], counters: Container[str] = ()) -> None:
        """An integer is compiled in, unless it is an attribute that `counters` names. One that is
        an argument itself always is, since models choose their code by its type."""
        self._counters = counters
        self.form: list[Any] = []
        self.leaves: list[Any] = []  # tensors and counters
        self.objects: list[Any] = []  # the containers that can be changed
        self.opaque: list[type] = []
        self._add(((None, value) for value in values), names_count=False)

    def integers(self) -> list[tuple[str, int]]:
        """The attributes that could become counters."""
        objects = (x for x in self.objects if _category(cast(type, type(x))) == _OBJECT)
        return [
            (name, value)
            for x in objects
            for name, value in vars(x).items()
            if type(value) is int and value > 0 and name not in self._counters
        ]

    def _add(self, items: Iterable[tuple[Any, Any]], *, names_count: bool = True) -> None:
        form = self.form
        for name, value in items:
            kind: Any = type(value)
            if kind in _BY_VALUE:
                form += (_CONSTANT, kind, value)
            elif kind is _Tensor or (category := _category(kind)) == _TENSOR:
                form += (_TENSOR, value.dtype, value.ndim)
                self.leaves.append(value)
            elif category in (_OBJECT, _MAPPING):
                entries = value.__dict__ if category == _OBJECT else value
                form += (category, kind, tuple(entries))
                self.objects.append(value)
                self._add(entries.items() if names_count else enumerate(entries.values()))
            elif category == _SEQUENCE:
                form += (_SEQUENCE, kind, len(value))
                if kind is list:
                    self.objects.append(value)
                self._add(enumerate(value))
            elif kind is int and value > 0 and name in self._counters:
                form += (_NUMBER, None, None)
                self.leaves.append(value + COUNTER_SHIFT)
            elif category == _OPAQUE:
                self.opaque.append(kind)
            else:
                form += (category, kind, value.hex() if category == _FLOAT else value)


def rebuild(form: Sequence[Any], leaf: Callable[[Path], Any]) -> tuple[list[Any], list[Any]]:
    """The values of a Call, around other leaves, and their `objects`."""
    tokens: Iterator[tuple[Any, ...]] = zip(*[iter(form)] * 3, strict=True)
    objects: list[Any] = []

    def build(token: tuple[Any, ...], path: Path) -> Any:
        category, kind, detail = token
        if category in (_TENSOR, _NUMBER):
            return leaf(path) if category == _TENSOR else leaf(path) - COUNTER_SHIFT
        if category in (_CONSTANT, _FLOAT):
            return detail if category == _CONSTANT else kind.fromhex(detail)
        place = len(objects)
        is_object = not issubclass(kind, tuple)
        objects.extend([None] * is_object)
        keys = range(detail) if category == _SEQUENCE else detail
        value = constructor(kind, keys)([build(next(tokens), (*path, (kind, k))) for k in keys])
        if is_object:
            objects[place] = value
        return value

    return [build(token, ()) for token in tokens], objects


def contents(value: Any) -> dict[Any, Any] | None:
    """A container's children by key, or None for anything else."""
    kind: Any = type(value)
    category = _category(kind)
    if category == _SEQUENCE:
        return dict(enumerate(value))
    if category in (_MAPPING, _OBJECT):
        return dict(holder(value).items())
    return None


def holder(value: Any) -> Any:
    """What takes an assignment to one of the container's keys."""
    return value if isinstance(value, dict | list) else value.__dict__


def constructor(kind: Any, keys: Sequence[Any]) -> Callable[[list[Any]], Any]:
    category = _category(kind)
    if category == _SEQUENCE:
        return getattr(kind, "_make", kind)  # type: ignore[no-any-return]
    if category == _MAPPING and dataclasses.is_dataclass(kind):
        return lambda children: kind(**dict(zip(keys, children, strict=True)))  # type: ignore[operator]
    if category == _MAPPING:
        return lambda children: kind(zip(keys, children, strict=True))

    def construct(children: list[Any]) -> Any:
        instance = kind.__new__(kind)
        vars(instance).update(zip(keys, children, strict=True))
        return instance

    return construct


@functools.cache
def _category(kind: Any) -> int:
    if issubclass(kind, _Tensor):
        return _TENSOR
    if issubclass(kind, _CONSTANTS):
        return _CONSTANT
    if issubclass(kind, float):
        return _FLOAT
    if kind in (tuple, list, torch.Size) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return _SEQUENCE
    is_record = issubclass(kind, dict) and dataclasses.is_dataclass(kind)
    if is_record or kind in (dict, collections.OrderedDict):
        return _MAPPING
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    is_symbol = issubclass(kind, torch.SymInt | torch.SymFloat | torch.SymBool)
    return (
        _OBJECT if _tree.keeps_only_attributes(kind) and not (is_callable or is_symbol) else _OPAQUE
    )
