"""Ferrule compiles PyTorch models to tuned native code."""

import importlib
from typing import TYPE_CHECKING, Any

from ferrule._errors import Error, UnsupportedError

if TYPE_CHECKING:
    from ferrule._explain import explain
    from ferrule._kernel.kernel import Kernel, kernel
    from ferrule._lowering import register_lowering
    from ferrule._module import Module, optimize
    from ferrule._verify import verify

__all__ = [
    "Error",
    "Kernel",
    "Module",
    "UnsupportedError",
    "explain",
    "kernel",
    "optimize",
    "register_lowering",
    "verify",
]

# Imported on first use, because they import torch.
_LAZY = {
    "Kernel": "ferrule._kernel.kernel",
    "Module": "ferrule._module",
    "explain": "ferrule._explain",
    "kernel": "ferrule._kernel.kernel",
    "optimize": "ferrule._module",
    "register_lowering": "ferrule._lowering",
    "verify": "ferrule._verify",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
