"""Torch has no allocator for a device that is registered from Python, and crashes where a storage
asks for one. Those methods get the device's own."""

from typing import Any

import torch

from ferrule._device import memory
from ferrule._errors import Error
from ferrule._target import DEVICE_NAME


def repair() -> None:
    kind: Any = torch.UntypedStorage
    construct, new, resize = kind.__new__, kind.new, kind.resize_

    def construct_anywhere(cls: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or isinstance(device, int) or torch.device(device).type != DEVICE_NAME:
            return construct(cls, *args, **kwargs)
        memory.check_device(device)
        if len(args) == 1 and isinstance(args[0], int):
            return memory.new_storage(args[0])
        contents = construct(kind, *args)
        return memory.new_storage(contents.nbytes()).copy_(contents)

    def new_anywhere(storage: Any) -> Any:
        return memory.new_storage(0) if _is_ours(storage) else new(storage)

    def resize_anywhere(storage: Any, size: int) -> Any:
        if not _is_ours(storage):
            return resize(storage, size)
        memory.resize_storage(storage, size)
        return storage

    kind.__new__, kind.new, kind.resize_ = construct_anywhere, new_anywhere, resize_anywhere
    for name in ("_share_fd_cpu_", "_share_filename_cpu_", "_byteswap"):
        setattr(kind, name, _only_elsewhere(getattr(kind, name)))


def _is_ours(storage: Any) -> bool:
    return bool(storage.device.type == DEVICE_NAME)


def _only_elsewhere(method: Any) -> Any:
    def guarded(storage: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(storage):
            raise Error("the memory of the device 'ferrule' cannot be shared; move it to the cpu")
        return method(storage, *args, **kwargs)

    return guarded
