"""The device's tensors. Each has a real storage, whose address only the runtime can resolve."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule import _compat_backend, _native
from ferrule._compat_backend import from_capsule, on_metadata
from ferrule._errors import Error

UPLOAD, DOWNLOAD, WITHIN = range(3)
_NAMES = {
    getattr(torch, name): name
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
}
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")


def span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between the first and the last, both included."""
    return 0 if 0 in sizes else 1 + sum(map(int.__mul__, sizes, strides)) - sum(strides)


def empty(dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    try:
        if (name := _NAMES.get(dtype)) is not None:
            return from_capsule(_native.device_capsule(name, sizes, strides))
    except MemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    except _native.Error as error:
        raise Error(str(error)) from None
    memory = new_storage(span(sizes, strides) * dtype.itemsize)
    return _point(_compat_backend.tensor_without_memory(dtype), memory, 0, sizes, strides)


def new_storage(size: int) -> torch.UntypedStorage:
    return empty(torch.uint8, (size,), (1,)).untyped_storage()


def transfer(direction: int, to: int, source: int, size: int) -> None:
    try:
        _native.transfer(direction, to, source, size)
    except _native.Error as error:
        raise Error(str(error)) from None


def check_device(device: Any) -> None:
    if device is not None and torch.device(device).index not in (None, 0):
        raise Error(f"there is no {device}; choose the OpenCL device with FERRULE_DEVICE")


def resize_storage(storage: torch.UntypedStorage, size: int) -> None:
    """Every tensor on the storage moves with it."""
    if size != storage.nbytes():
        other = new_storage(size)
        transfer(WITHIN, other.data_ptr(), storage.data_ptr(), min(size, storage.nbytes()))
        _compat_backend.exchange_memory(storage, other, new_storage)


def _point(
    tensor: torch.Tensor, storage: Any, offset: int, sizes: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    on_metadata("set_.source_Storage_storage_offset")(tensor, storage, offset, sizes, strides)
    return tensor


def _dense_strides(sizes: Sequence[int], memory_format: Any = None) -> Sequence[int]:
    if memory_format not in (None, torch.contiguous_format) or min(sizes, default=0) < 0:
        return torch.empty(sizes, device="meta", memory_format=memory_format).stride()
    strides, step = [], 1
    for size in reversed(sizes):
        strides.append(step)
        step *= size or 1
    return strides[::-1]


def _empty_strided(
    sizes: Sequence[int], strides: Sequence[int], dtype: Any = None, device: Any = None, **rest: Any
) -> torch.Tensor:
    if rest.get("pin_memory"):
        raise Error("only a tensor on the cpu can be pinned")
    if device is not None and device.index:
        check_device(device)
    return empty(dtype or torch.get_default_dtype(), sizes, strides)


def _empty(sizes: Sequence[int], memory_format: Any = None, **options: Any) -> torch.Tensor:
    return _empty_strided(sizes, _dense_strides(sizes, memory_format), **options)


def _set(
    tensor: torch.Tensor,
    storage: Any,
    offset: int,
    sizes: Sequence[int],
    strides: Sequence[int] = (),
) -> torch.Tensor:
    strides = strides or _dense_strides(sizes)
    if storage.device != tensor.device:
        raise Error(f"a tensor on {tensor.device} cannot use a storage on {storage.device}")
    needed = (offset + span(sizes, strides)) * tensor.itemsize
    if 0 not in sizes and needed > storage.nbytes():
        resize_storage(storage, needed)
    return _point(tensor, storage, offset, sizes, strides)


def _set_to_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    offset = int(source.storage_offset())
    return _set(tensor, source.untyped_storage(), offset, source.shape, source.stride())


def _set_to_storage(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def resize(tensor: torch.Tensor, sizes: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    if memory_format is None and tensor.shape == tuple(sizes):
        return tensor
    return lay_out(tensor, sizes, _dense_strides(sizes, memory_format))


def lay_out(tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """In place. The storage grows if it must."""
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
    if not (storage.nbytes() or _compat_backend.CAN_EXCHANGE_MEMORY):  # as in factories and out=
        storage = new_storage((offset + span(sizes, strides)) * tensor.itemsize)
    return _set(tensor, storage, offset, sizes, strides)


KERNELS: dict[str, Callable[..., Any]] = {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "resize_": resize,
    "set_": lambda tensor: _set_to_storage(tensor, new_storage(0)),
    "set_.source_Storage": _set_to_storage,
    "set_.source_Storage_storage_offset": _set,
    "set_.source_Tensor": _set_to_tensor,
    "record_stream": lambda tensor, stream: None,
    **{name: on_metadata(name) for name in (*_VIEWS, "is_set_to")},
}
