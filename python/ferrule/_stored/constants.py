"""Python values as JSON. Decoding imports nothing that the data names, and calls nothing."""

import enum
import sys
import types
from dataclasses import dataclass
from typing import Any

from ferrule._errors import Error

_PLAIN = (type(None), bool, int, str)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
_TORCH_KINDS = ("dtype", "layout", "memory_format")


class UnstorableError(Error):
    """The message says what cannot be stored."""


@dataclass(frozen=True)
class Absent:
    """Stands for something whose module has not been imported."""

    module: str
    name: str


def encode(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is Absent:
        return {"name": [value.module, value.name]}
    if isinstance(value, enum.Enum):
        return _name(value, kind.__module__, f"{kind.__qualname__}.{value.name}")
    if isinstance(value, float):
        return {"float": value.hex()}
    if kind is complex:
        return {"complex": [value.real.hex(), value.imag.hex()]}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind in (tuple, list):
        return {kind.__name__: list(map(encode, value))}
    if kind in (range, slice):
        return {kind.__name__: list(map(encode, (value.start, value.stop, value.step)))}
    if value is Ellipsis:
        return _name(value, "builtins", "Ellipsis")
    if kind.__module__ == "torch" and kind.__name__ == "device":
        return {"device": str(value)}
    if kind.__module__ == "torch" and kind.__name__ in _TORCH_KINDS:
        return _name(value, "torch", str(value).removeprefix("torch."))
    if isinstance(value, _NAMED):
        is_function = kind is types.BuiltinFunctionType
        return _name(value, value.__module__, value.__name__ if is_function else value.__qualname__)
    raise UnstorableError(f"a value of type {kind.__name__} cannot be stored")


def decode(data: Any) -> Any:
    if type(data) in _PLAIN:
        return data
    ((tag, content),) = data.items()
    if tag == "float":
        return float.fromhex(content)
    if tag == "complex":
        return complex(*map(float.fromhex, content))
    if tag == "bytes":
        return bytes.fromhex(content)
    if tag in ("tuple", "list"):
        return (tuple if tag == "tuple" else list)(map(decode, content))
    if tag in ("range", "slice"):
        return (range if tag == "range" else slice)(*map(decode, content))
    if tag == "device":
        torch = sys.modules.get("torch")
        return Absent("torch", content) if torch is None else torch.device(content)
    if tag == "name":
        return find(*content)
    raise ValueError(f"{tag!r} is no kind of value")


def matches(data: Any, given: Any) -> bool:
    try:
        return repr(encode(given)) == repr(data)  # `==` would take True for 1
    except UnstorableError:
        return False


def check(name: str, data: Any, given: Any) -> None:
    """Raises Error unless an argument is the stored value."""
    if not matches(data, given):
        found = repr(given) if isinstance(given, (*_PLAIN, float)) else f"a {type(given).__name__}"
        raise Error(
            f"argument '{name}' must be {decode(data)!r}, as in the example, but got {found}; "
            "Python values are compiled in, so pass a tensor or optimize again"
        )


def find(module: str, name: str) -> Any:
    """What an imported module has under a dotted name, or else an Absent."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        if not isinstance(found, types.ModuleType | type):
            return Absent(module, name)
        table = found.__members__ if isinstance(found, enum.EnumMeta) else vars(found)
        if part not in table:
            return Absent(module, name)
        found = table[part]
    return found


def _name(value: Any, module: str, name: str) -> Any:
    if find(module, name) is not value:
        raise UnstorableError(f"{name} cannot be stored, since it is no global of {module}")
    return {"name": [module, name]}
