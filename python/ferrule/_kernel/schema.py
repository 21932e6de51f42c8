"""A kernel's example call as a torch.library schema."""

import inspect
import keyword
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _tree

_TYPES = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    type(None): "Tensor?",
}
_LISTABLE = ("Tensor", "bool", "SymInt", "float")


class InexpressibleError(Exception):
    """The text says what no schema can say, and what to do instead."""


class Parameter(NamedTuple):
    name: str
    type: str
    default: str | None  # as a schema spells it
    length: int | None  # of a list


def parameters(
    function: Callable[..., Any],
    trees: Mapping[str, _tree.Tree | None],
    leaves: Sequence[Any],
    written: Collection[int],
) -> list[Parameter]:
    defaults = _defaults(function)
    found: list[Parameter] = []
    start = 0
    for name, tree in trees.items():
        end = start + len(_tree.paths(tree, name))
        kind = _type(name, tree, leaves[start:end])
        if kind == "Tensor" and defaults.get(name, ...) is None:
            kind = "Tensor?"
        if any(index in written for index in range(start, end)):
            kind = kind.replace("Tensor", f"Tensor(a{len(found)}!)")
        default = _literal(defaults[name], kind) if name in defaults else None
        found.append(Parameter(_name(name), kind, default, None if tree is None else end - start))
        start = end
    if not any(isinstance(leaf, torch.Tensor) for leaf in leaves):
        raise InexpressibleError("it takes no tensor, and PyTorch picks a kernel by its tensors")
    # In a schema, as in Python, only the last parameters have defaults.
    required = max((i + 1 for i, item in enumerate(found) if item.default is None), default=0)
    return [item._replace(default=None) if i < required else item for i, item in enumerate(found)]


def text(found: Sequence[Parameter], returns: str) -> str:
    items = (f"{p.type} {p.name}{'' if p.default is None else f'={p.default}'}" for p in found)
    return f"({', '.join(items)}) -> {returns}"


def _name(name: str) -> str:
    """One of `*args` is called `args[0]`."""
    spelled = re.sub(r"\[(\d+)\]$", r"_\1", name)
    if not re.fullmatch(r"[A-Za-z]\w*", spelled, re.ASCII) or keyword.iskeyword(spelled):
        raise InexpressibleError(
            f"the name of argument '{name}' must start with a letter and be ASCII; rename it"
        )
    return spelled


def _type(name: str, tree: _tree.Tree | None, leaves: Sequence[Any]) -> str:
    kinds = {"Tensor" if isinstance(x, torch.Tensor) else _TYPES.get(type(x), "") for x in leaves}
    if tree is None:
        if kind := kinds.pop():
            return kind
        raise InexpressibleError(
            f"argument '{name}' is a {type(leaves[0]).__name__}, which a schema has no type for; "
            "close over it instead"
        )
    is_flat = tree.kind in (list, tuple, torch.Size) and not any(tree.children)
    if is_flat and len(kinds) == 1 and (kind := kinds.pop()) in _LISTABLE:
        return f"{kind}[]"
    raise InexpressibleError(
        f"argument '{name}' is {_tree.describe(tree)}, and a schema has only flat lists of "
        "tensors, ints, floats or bools; pass its items as separate arguments"
    )


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        items = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {item.name: item.default for item in items if item.default is not item.empty}


def _literal(value: Any, kind: str) -> str | None:
    if value is None:
        return "None" if kind.endswith("?") else None
    is_number = type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
    return repr(value) if is_number and _TYPES[type(value)] == kind else None
