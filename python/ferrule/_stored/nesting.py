"""The containers of arguments and results, as JSON. A leaf is null.

A stored class is used only if its module is already imported and it is plain data. Otherwise a
stand-in takes its place, so a file can make nothing run by naming it.
"""

import collections
import dataclasses
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ferrule._errors import Error
from ferrule._stored import constants

if TYPE_CHECKING:
    from ferrule._tree import Tree

Constructor = Callable[[list[Any]], Any]
_MAPPINGS = {"dict": dict, "ordered": collections.OrderedDict}
# The classes that this process has itself stored.
_OWN: "weakref.WeakValueDictionary[tuple[str, str], type]" = weakref.WeakValueDictionary()


class Fields(dict[str, Any]):
    """Stands for a dataclass that is also a dict, as Hugging Face's results are."""

    unset: Sequence[str] = ()

    def __getattr__(self, name: str) -> Any:
        if name in self or name in self.unset:
            return self.get(name)
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def encode(tree: "Tree | None") -> Any:
    if tree is None:
        return None
    from ferrule import _compat

    kind, keys = tree.kind, tree.keys
    node: dict[str, Any] = {"class": [kind.__module__, kind.__qualname__]}
    fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ())
    if issubclass(kind, tuple) and (fields or hasattr(kind, "_fields")):
        form, keys = "named", fields
    elif keys is None and issubclass(kind, tuple | list):
        form, keys = "list" if kind is list else "tuple", ()
    elif kind in _MAPPINGS.values():
        form = "dict" if kind is dict else "ordered"
    elif issubclass(kind, dict) and dataclasses.is_dataclass(kind):
        form = "fields"
        node["unset"] = [item.name for item in dataclasses.fields(kind) if item.name not in keys]
    elif _compat.container_functions(kind) is not None:
        form, keys = "node", [keys]
    else:
        form = "object"
    _OWN[kind.__module__, kind.__qualname__] = kind
    children = list(map(encode, tree.children))
    return {"form": form, **node, "keys": list(map(constants.encode, keys)), "children": children}


def builder(node: Any, trusted: bool = False) -> Callable[[Sequence[Any]], Any]:
    """Nests a list of leaves. If `trusted`, an imported class is used whatever it is."""
    build = consumer(node, trusted)
    return lambda leaves: build(iter(leaves))


def consumer(node: Any, trusted: bool = False) -> Callable[[Iterator[Any]], Any]:
    if node is None:
        return next
    construct = _constructor(node, trusted)
    parts = [consumer(child, trusted) for child in node["children"]]
    return lambda leaves: construct([part(leaves) for part in parts])


def flatten_like(name: str, value: Any, node: Any, leaves: list[Any]) -> None:
    """Appends the leaves of an argument. Raises Error unless it is nested like the example."""
    if node is None:
        leaves.append(value)
        return
    form, (_, kind) = node["form"], node["class"]
    keys, children = _open(form, value) if type(value).__qualname__ == kind else (None, ())
    if (
        keys is None
        or len(children) != len(node["children"])
        or not constants.matches({"list": node["keys"]}, list(keys))
    ):
        has_keys = node["keys"] and form != "node"
        contents = f"keys {_keys(node)}" if has_keys else f"length {len(node['children'])}"
        raise Error(f"argument '{name}' must be a {kind} with {contents}, as in the example")
    labels = keys if len(keys) == len(children) else range(len(children))
    for label, part, child in zip(labels, children, node["children"], strict=True):
        flatten_like(name if child is None else f"{name}[{label!r}]", part, child, leaves)


def _open(form: str, value: Any) -> tuple[Sequence[Any] | None, Sequence[Any]]:
    if form == "named":
        return getattr(value, "_fields", None) or getattr(value, "__match_args__", ()), value
    if form in ("tuple", "list"):
        return (), value
    if form == "node":
        from ferrule import _tree

        opened = _tree.open_container(value)
        return (None, ()) if opened is None else ([opened[0]], opened[1])
    table = getattr(value, "__dict__", None) if form == "object" else value
    return ([*table], [*table.values()]) if isinstance(table, Mapping) else (None, ())


def _keys(node: Any) -> list[Any]:
    return list(map(constants.decode, node["keys"]))


def _constructor(node: Any, trusted: bool) -> Constructor:
    form, keys, (module, name) = node["form"], _keys(node), node["class"]
    own = _OWN.get((module, name))
    found = own or constants.find(module, name)
    kind: Any = found if isinstance(found, type) else type(None)
    if form == "list":
        return list
    if form == "tuple":
        return kind if (module, name) == ("torch", "Size") and kind is found else tuple
    if form in _MAPPINGS:
        return lambda children: _MAPPINGS[form](zip(keys, children, strict=True))
    if form == "named":
        return _named(kind, name, keys)
    if form == "fields":
        return _fields(kind, keys, node["unset"])
    if form == "node":
        return _registered(kind, f"{module}.{name}", keys[0])
    if form != "object":
        raise ValueError(f"{form!r} is no kind of container")
    is_data = dataclasses.is_dataclass(kind) and not hasattr(kind, "__del__")
    allowed = kind is found and (trusted or kind is own or is_data or _is_safe_global(kind))

    def construct(children: list[Any]) -> Any:
        instance = kind.__new__(kind) if allowed else types.SimpleNamespace()
        vars(instance).update(zip(keys, children, strict=True))
        return instance

    return construct


def _named(kind: Any, name: str, keys: list[str]) -> Constructor:
    fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ())
    if not issubclass(kind, tuple) or list(fields) != keys:
        define: Any = collections.namedtuple
        kind = define(name.rpartition(".")[2], keys, rename=True)
    return getattr(kind, "_make", kind)  # type: ignore[no-any-return]


def _fields(kind: Any, keys: list[str], unset: list[str]) -> Constructor:
    # Another version of the class's library may have other fields.
    if issubclass(kind, dict) and hasattr(kind, "__dataclass_fields__") and _takes(kind, keys):
        return lambda children: kind(**dict(zip(keys, children, strict=True)))

    def construct(children: list[Any]) -> Fields:
        fields = Fields(zip(keys, children, strict=True))
        fields.unset = unset
        return fields

    return construct


def _takes(kind: type, keys: list[str]) -> bool:
    try:
        inspect.signature(kind).bind(**dict.fromkeys(keys))
    except TypeError:
        return False
    return True


def _registered(kind: type, name: str, context: Any) -> Constructor:
    if "torch" in sys.modules:
        from ferrule import _compat

        if (functions := _compat.container_functions(kind)) is not None:
            return lambda children: functions[1](children, context)
    raise Error(f"the model returns a {name}; import torch and the module that registers it first")


def _is_safe_global(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any(kind is x for x in torch.serialization.get_safe_globals())
