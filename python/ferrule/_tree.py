"""Takes nested arguments and results apart into leaves, and puts them together again.

Unlike torch's pytrees it also opens plain Python objects, such as Hugging Face's caches, and it
names each leaf as the user would write it.
"""

import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _compat

_ATOMS = (torch.Tensor, int, float, str, type(None), enum.Enum, *_compat.SYMBOLIC)
_CONSTANTS = (
    *(complex, bytes, range, slice, type, types.EllipsisType, types.BuiltinFunctionType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_DEPTH_LIMIT = 64


class Tree(NamedTuple):
    """A container without its leaves. A leaf is None."""

    kind: type
    keys: Any  # names for a mapping or an object, else what its unflatten function needs
    children: tuple["Tree | None", ...]


class TooDeepError(Exception):
    """The value contains itself, or is nested unreasonably deeply."""


def has_only_attributes(value: object) -> bool:
    """Whether the object's `__dict__` is all of its state."""
    return hasattr(value, "__dict__") and keeps_only_attributes(type(value))


def keeps_only_attributes(kind: Any) -> bool:
    return (
        kind.__dictoffset__ != 0
        and (kind.__new__ is object.__new__ or kind is types.SimpleNamespace)
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )


def is_simple(leaf: object) -> bool:
    """Whether a leaf is a tensor or an immutable value, which hides no tensor or state."""
    return isinstance(leaf, _ATOMS + _CONSTANTS)


def cache_advice(value: object) -> str:
    return "; pass use_cache=False" if "Cache" in type(value).__name__ else ""


def open_container(value: Any) -> tuple[Any, Sequence[Any]] | None:
    """The `keys` of the value's Tree and its children, or None for a leaf."""
    kind = type(value)
    if kind in (tuple, list, torch.Size) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return None, value
    if isinstance(value, _ATOMS):
        return None
    if kind is dict or (isinstance(value, dict) and dataclasses.is_dataclass(value)):
        return tuple(value), tuple(value.values())
    if (functions := _compat.container_functions(kind)) is not None:
        children, context = functions[0](value)
        return context, children
    if has_only_attributes(value) and not callable(value):
        return tuple(vars(value)), tuple(vars(value).values())
    return None


def flatten(value: Any, leaves: list[Any], depth: int = 0) -> Tree | None:
    """Appends the value's leaves and returns its structure."""
    opened = None if isinstance(value, torch.Tensor) else open_container(value)
    if opened is None:
        leaves.append(value)
        return None
    if depth > _DEPTH_LIMIT:
        raise TooDeepError
    keys, children = opened
    return Tree(type(value), keys, tuple([flatten(child, leaves, depth + 1) for child in children]))


def _constructor(tree: Tree) -> Callable[[list[Any]], Any]:
    kind: Any = tree.kind
    keys = tree.keys
    if kind in (tuple, list, torch.Size):
        return kind  # type: ignore[no-any-return]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return getattr(kind, "_make", kind)  # type: ignore[no-any-return]
    if kind is dict:
        return lambda children: dict(zip(keys, children, strict=True))
    if issubclass(tree.kind, dict) and dataclasses.is_dataclass(tree.kind):
        return lambda children: kind(**dict(zip(keys, children, strict=True)))
    if (functions := _compat.container_functions(kind)) is not None:
        return lambda children: functions[1](children, keys)

    def construct(children: list[Any]) -> Any:
        instance = kind.__new__(kind)
        vars(instance).update(zip(keys, children, strict=True))
        return instance

    return construct


def builder(tree: Tree | None) -> Callable[[Iterator[Any]], Any]:
    """The inverse of `flatten`, prepared once because it runs at every call."""
    if tree is None:
        return next
    construct = _constructor(tree)
    parts = [builder(child) for child in tree.children]
    return lambda leaves: construct([part(leaves) for part in parts])


def child_keys(tree: Tree) -> Sequence[Any]:
    """The key, attribute name or position of each child."""
    named = isinstance(tree.keys, tuple | list) and len(tree.keys) == len(tree.children)
    return tree.keys if named else range(len(tree.children))


def paths(tree: Tree | None, name: str) -> list[str]:
    """An expression for each leaf, such as `batch['ids']`."""
    if tree is None:
        return [name]
    found = []
    for key, child in zip(child_keys(tree), tree.children, strict=True):
        attribute = isinstance(key, str) and not issubclass(tree.kind, dict)
        found += paths(child, f"{name}.{key}" if attribute else f"{name}[{key!r}]")
    return found


def describe(tree: Tree | None) -> str:
    if tree is None:
        return "a single value"
    keys = child_keys(tree)
    contents = f"length {len(keys)}" if isinstance(keys, range) else f"keys {list(keys)}"
    return f"a {tree.kind.__name__} with {contents}"
