"""Lets a symbolic number pass the model's `isinstance` tests as the plain number would."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ferrule import _source

_PLAIN: dict[Any, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@contextlib.contextmanager
def as_plain_types() -> Iterator[None]:
    """`isinstance` falls back on `__class__`. Torch's own code must go on seeing the real one."""
    fresh = [kind for kind in _PLAIN if "__getattribute__" not in vars(kind)]
    for kind in fresh:
        kind.__getattribute__ = _attribute
    try:
        yield
    finally:
        for kind in fresh:
            del kind.__getattribute__


def _attribute(number: Any, name: str) -> Any:
    if name == "__class__":
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__") == "abc" and frame.f_back is not None:
            frame = frame.f_back  # as for `numbers.Integral`
        if _source.is_models(frame):
            return next(plain for kind, plain in _PLAIN.items() if issubclass(type(number), kind))
    return object.__getattribute__(number, name)
