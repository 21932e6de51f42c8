"""A private copy of a model, so that later captures see it as `optimize` did.

`copy.deepcopy` will not do: it fails on a module with one uncopyable attribute, does not enter
closures, and would copy each tensor a second time.
"""

import contextlib
import copy
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ferrule import _compat
from ferrule._exposed import Exposing
from ferrule._tree import has_only_attributes

_CONTAINERS = (list, dict, set)


class Snapshot:
    def __init__(self, model: Any, keep: Callable[[torch.Tensor, str], torch.Tensor]) -> None:
        """`keep` takes each tensor with its name, and returns what the copy holds instead."""
        self._keep = keep
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []
        # The mutable state of the copy, each with a name for messages.
        self.state: list[tuple[str, Any]] = []
        self.model = self._visit(model, "", outermost=True)
        del self._copies, self._originals

    def _visit(self, value: Any, name: str, outermost: bool = False) -> Any:
        if value is None or isinstance(value, int | float | str | type | types.ModuleType):
            return value
        if id(value) not in self._copies:
            self._remember(value, self._copy(value, name, outermost))
        return self._copies[id(value)]

    def _remember(self, original: Any, duplicate: Any) -> Any:
        self._originals.append(original)
        self._copies[id(original)] = duplicate
        return duplicate

    def _copy(self, value: Any, name: str, outermost: bool) -> Any:
        if isinstance(value, torch.Tensor):
            return self._keep(value, name or "tensor")
        if isinstance(value, torch.nn.Module):
            return self._module(value, name)
        if type(value) is tuple:
            return tuple(self._visit(item, f"{name}[{i}]") for i, item in enumerate(value))
        if isinstance(value, _CONTAINERS) and type(value).__module__ in ("builtins", "collections"):
            return self._container(value, name)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._visit(value.__self__, name))
        if type(value) is functools.partial:
            parts = (value.func, value.args, value.keywords)
            function, args, keywords = (self._visit(part, name, outermost) for part in parts)
            return functools.partial(function, *args, **keywords)
        if isinstance(value, types.FunctionType):
            return self._function(value, outermost) if outermost or value.__closure__ else value
        if is_record(value):
            return self._record(value, name)
        return value

    def _container(self, value: Any, name: str) -> Any:
        duplicate = self._remember(value, value.copy())
        if value:
            duplicate.clear()
        if isinstance(value, set):
            duplicate.update(self._visit(item, name) for item in value)
            return duplicate
        if isinstance(value, dict):
            for key, item in value.items():
                duplicate[self._visit(key, name)] = self._visit(item, _join(name, key))
        else:
            duplicate.extend(self._visit(item, f"{name}[{i}]") for i, item in enumerate(value))
        self.state.append((name, duplicate))
        return duplicate

    def _record(self, value: Any, name: str) -> Any:
        """An object that is compared by identity may be a marker, which a copy would not equal."""
        kind: Any = type(value)
        if kind.__eq__ is object.__eq__ and not _holds_tensors(value, set()):
            self.state.append((name, vars(value)))
            return value
        return self._object(value, kind.__new__(kind), name)

    def _module(self, module: torch.nn.Module, name: str) -> Any:
        if isinstance(module, torch.jit.ScriptModule):
            return module
        if isinstance(module, Exposing):  # compiled already; only it knows where its weights are
            return copy.deepcopy(module)
        return self._object(module, object.__new__(type(module)), name)

    def _object(self, value: Any, duplicate: Any, name: str) -> Any:
        self._remember(value, duplicate)
        attributes = vars(duplicate)
        for key, item in vars(value).items():
            path = name if key in _compat.MODULE_TABLES else _join(name, key)
            attributes[key] = self._visit(item, path)
        self.state.append((name, attributes))
        return duplicate

    def _function(self, function: types.FunctionType, with_globals: bool) -> types.FunctionType:
        """Copies the closure and, for the function being compiled, the globals that it names."""
        code = function.__code__
        namespace = dict(function.__globals__) if with_globals else function.__globals__
        cells = tuple(self._cell(cell) for cell in function.__closure__ or ())
        duplicate = types.FunctionType(code, namespace, function.__name__, None, cells)
        self._remember(function, duplicate)
        vars(duplicate).update(vars(function))
        duplicate.__defaults__ = self._visit(function.__defaults__, "default")
        duplicate.__kwdefaults__ = self._visit(function.__kwdefaults__, "default")
        for name, cell, new in zip(
            code.co_freevars, function.__closure__ or (), cells, strict=True
        ):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                new.cell_contents = self._visit(cell.cell_contents, name)
            self.state.append((name, new))
        if with_globals:
            for name in sorted(namespace.keys() & set(_names(code))):
                namespace[name] = self._visit(namespace[name], name)
            self.state.append(("", namespace))
        return duplicate

    def _cell(self, cell: types.CellType) -> Any:
        return self._copies.get(id(cell)) or self._remember(cell, types.CellType())


def is_record(value: object) -> bool:
    """Whether this is an ordinary object, such as a configuration, rather than machinery."""
    kind: Any = type(value)
    library = kind.__module__.partition(".")[0]
    machinery = library == "torch" or library in sys.stdlib_module_names or hasattr(kind, "__del__")
    return kind is types.SimpleNamespace or (has_only_attributes(value) and not machinery)


def _holds_tensors(value: Any, seen: set[int]) -> bool:
    if isinstance(value, torch.Tensor | torch.nn.Module):
        return True
    if id(value) in seen:
        return False
    seen.add(id(value))
    if is_record(value):
        value = vars(value)
    parts = value.values() if isinstance(value, dict) else value
    return isinstance(value, dict | list | tuple) and any(_holds_tensors(x, seen) for x in parts)


def _join(name: str, key: object) -> str:
    label = str(key) if isinstance(key, str | int) else type(key).__name__
    return f"{name}.{label}" if name else label


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
