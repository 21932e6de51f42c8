"""Ferrule compiles PyTorch models to tuned native code."""

import importlib
from typing import TYPE_CHECKING, Any

from ferrule._errors import Error, UnsupportedError
from ferrule._stored import registration as _registration

if TYPE_CHECKING:
    from ferrule._accelerate.patch import accelerate, decelerate
    from ferrule._device.enable import enable_device
    from ferrule._explain import explain
    from ferrule._kernel.kernel import Kernel, kernel
    from ferrule._lowering import register_lowering
    from ferrule._module import Module, optimize
    from ferrule._stored.arrays import SparseArrays
    from ferrule._stored.loaded import LoadedModel, load
    from ferrule._stored.reserved import write_weights
    from ferrule._tuning.tuner import Tuning
    from ferrule._verify import verify

__all__ = [
    "Error",
    "Kernel",
    "LoadedModel",
    "Module",
    "SparseArrays",
    "Tuning",
    "UnsupportedError",
    "accelerate",
    "decelerate",
    "enable_device",
    "explain",
    "kernel",
    "load",
    "optimize",
    "register_lowering",
    "verify",
    "write_weights",
]

# Imported on first use, because most import torch.
_LAZY = {
    "Kernel": "ferrule._kernel.kernel",
    "LoadedModel": "ferrule._stored.loaded",
    "Module": "ferrule._module",
    "SparseArrays": "ferrule._stored.arrays",
    "Tuning": "ferrule._tuning.tuner",
    "accelerate": "ferrule._accelerate.patch",
    "decelerate": "ferrule._accelerate.patch",
    "enable_device": "ferrule._device.enable",
    "explain": "ferrule._explain",
    "kernel": "ferrule._kernel.kernel",
    "load": "ferrule._stored.loaded",
    "optimize": "ferrule._module",
    "register_lowering": "ferrule._lowering",
    "verify": "ferrule._verify",
    "write_weights": "ferrule._stored.reserved",
}

_registration.register()


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
