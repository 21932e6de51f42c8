"""`enable_device`: registers the device and its kernels with torch."""

import sys
import threading

import torch

from ferrule import _compat_backend
from ferrule._device import copies, memory, module, operators, recurrent, storages
from ferrule._errors import Error
from ferrule._target import DEVICE_NAME, Target

_LOCK = threading.Lock()
_LIBRARIES: list[torch.library.Library] = []  # whose kernels last as long as they do


def enable_device() -> None:
    """Experimental. After it, `tensor.to("ferrule")` and `model.to("ferrule")` run eager PyTorch
    on the OpenCL device: the first, or the one whose number is in FERRULE_DEVICE.

    It cannot be undone, and a second call does nothing.
    """
    with _LOCK:
        if _LIBRARIES:
            return
        if (problem := _compat_backend.obstacle()) is not None:
            raise Error(f"enable_device {problem}")
        Target.of("opencl")
        _compat_backend.register(DEVICE_NAME, module)
        sys.modules.setdefault(f"torch.{DEVICE_NAME}", module)
        _LIBRARIES.extend(operators.register({**memory.KERNELS, **copies.KERNELS}))
        _LIBRARIES.append(_compat_backend.compose(recurrent.KERNELS))
        _LIBRARIES.append(_compat_backend.pin_by_copying())
        storages.repair()
        _compat_backend.repair_generators(DEVICE_NAME)
        _compat_backend.repair_accelerator(module)
        _compat_backend.repair_autograd(memory.empty(torch.float32, (), ()))
