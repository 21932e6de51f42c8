"""Finds operators by name, and tolerates those that the installed torch lacks.

An old torch lacks some, and a later one may remove some. A table may be keyed by a missing one,
since no call ever matches it. Only a model that needs it is refused.
"""

import functools
from typing import Any, NoReturn

import torch

from ferrule._errors import Cause, refusal

_OPERATORS = torch.ops


class _Missing:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        reason = f"Ferrule needs {self._name} here, and torch {torch.__version__} lacks it"
        raise refusal([Cause(reason=reason)])

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()


def existing(name: str) -> Any:
    """For a name such as "aten.add.Tensor" or "aten.add". None if there is no such operator."""
    try:
        return functools.reduce(getattr, name.split("."), _OPERATORS)
    except AttributeError:
        return None


def named(name: str) -> Any:
    """As `existing`, but a missing operator is an object whose every use raises a refusal."""
    return existing(name) or _Missing(name)


def spellings(name: str) -> set[Any]:
    """The function, the method and the overload by which Python can call an ATen operator."""
    found = [getattr(owner, name, None) for owner in (torch, torch.Tensor)]
    return set(filter(None, [*found, existing(f"aten.{name}.default")]))


class _Path:
    """Stands for a namespace or a packet of `torch.ops`, and gives its overloads by `named`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{self._path}.{name}"
        found = named(path) if "." in self._path else _Path(path)
        setattr(self, name, found)
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return named(self._path)(*args, **kwargs)

    def __hash__(self) -> NoReturn:
        raise TypeError(f"{self._path} is not torch's own packet; compare names instead")


aten: Any = _Path("aten")
