"""`torch.ferrule`: what torch and its users expect of a device's module."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ferrule import _native
from ferrule._device import memory


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def get_device_name(device: Any = None) -> str:
    return _native.device("opencl", -1)[0].partition("(")[2].removesuffix(")")


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    """There is only one to choose."""
    yield


def set_device(device: Any) -> None:
    memory.check_device(torch.device("ferrule", device) if isinstance(device, int) else device)


def synchronize(device: Any = None) -> None:
    """Waits for all the operators that have been started."""
    memory.transfer(memory.DOWNLOAD, 0, 0, 0)


def memory_allocated(device: Any = None) -> int:
    """The bytes that tensors and programs occupy."""
    held, spare = _native.device_memory(False)
    return held - spare


def memory_reserved(device: Any = None) -> int:
    """The same, with the memory that is kept for later tensors."""
    return _native.device_memory(False)[0]


def empty_cache() -> None:
    _native.device_memory(True)


# Each random operator draws its seed from the CPU's generator.
def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    torch.set_rng_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    """None, so `torch.autocast` warns and stays off."""
    return []


def _is_in_bad_fork() -> bool:
    return False
