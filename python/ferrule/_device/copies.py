"""Copies to the device, from it and within it. Plain ones need no program."""

from collections.abc import Callable
from typing import Any

import torch

from ferrule import _compat_backend
from ferrule._device import memory
from ferrule._device.memory import DOWNLOAD, UPLOAD, WITHIN, span, transfer


def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, gaps and repeats included."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    transfer(DOWNLOAD, copy.data_ptr(), tensor.data_ptr(), _bytes(tensor))
    return _compat_backend.with_flags(copy, tensor.is_conj(), tensor.is_neg())


def to_device(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    copy = memory.empty(tensor.dtype, tensor.shape, tensor.stride())
    transfer(UPLOAD, copy.data_ptr(), tensor.data_ptr(), _bytes(tensor))
    return copy


def write_back(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    """`copy` came from `to_cpu`, and may have been resized since."""
    if copy.shape != tensor.shape:
        memory.lay_out(tensor, copy.shape, copy.stride())
    if copy.stride() != tensor.stride() or _bytes(tensor) > tensor.nbytes:
        tensor.copy_(copy)  # the gaps may belong to another argument
    else:
        transfer(UPLOAD, tensor.data_ptr(), copy.data_ptr(), _bytes(tensor))


def is_plain(to: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether copying the bytes copies the tensor."""
    return (
        to.dtype == source.dtype
        and to.shape == source.shape
        and (to.is_conj(), to.is_neg()) == (source.is_conj(), source.is_neg())
        and (
            (to.is_contiguous() and source.is_contiguous())
            or (to.stride() == source.stride() and _is_dense(to))
        )
    )


def copy(to: torch.Tensor, source: torch.Tensor, compiled: Callable[..., Any]) -> torch.Tensor:
    """`compiled` is `copy_` for two tensors on the device that have no lazy flags."""
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if not _compat_backend.is_ours(to):
        if not (to.is_cpu and is_plain(to, source)):
            return to.copy_(to_cpu(source))
        transfer(DOWNLOAD, to.data_ptr(), source.data_ptr(), to.nbytes)
    elif not _compat_backend.is_ours(source):
        _upload(to, source.cpu(), compiled)
    elif is_plain(to, source) and abs(to.data_ptr() - source.data_ptr()) >= to.nbytes:
        transfer(WITHIN, to.data_ptr(), source.data_ptr(), to.nbytes)
    elif not (to.is_conj() or to.is_neg() or source.is_conj() or source.is_neg()):
        compiled(to, source)
    else:
        plain = _without_flags(to)
        copy(plain, _without_flags(source), compiled)
        if to.is_conj() != source.is_conj() and plain.is_complex():
            torch.view_as_real(plain)[..., 1].neg_()
        if to.is_neg() != source.is_neg():
            plain.neg_()
    return to


def _upload(to: torch.Tensor, source: torch.Tensor, compiled: Callable[..., Any]) -> None:
    if not is_plain(to, source):
        staged = torch.empty_like(to, device="cpu")
        source = _compat_backend.with_flags(staged, to.is_conj(), to.is_neg()).copy_(source)
    if is_plain(to, source):
        transfer(UPLOAD, to.data_ptr(), source.data_ptr(), to.nbytes)
    else:
        copy(to, to_device(source), compiled)


def _without_flags(tensor: torch.Tensor) -> torch.Tensor:
    return _compat_backend.with_flags(
        tensor.as_strided(tensor.shape, tensor.stride()), False, False
    )


def _bytes(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride()) * tensor.itemsize


def _is_dense(tensor: torch.Tensor) -> bool:
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def _convert(tensor: torch.Tensor, *, non_blocking: bool = False, **options: Any) -> Any:
    """Torch's own, which would ask for pinned memory if it were not to block."""
    return _compat_backend.on_metadata("_to_copy")(tensor, **options)


def _clone(tensor: torch.Tensor, *, memory_format: Any = None) -> Any:
    """Torch's own would come back to Python twice."""
    keeps_strides = memory_format is None or memory_format is torch.preserve_format
    if not (keeps_strides and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return _compat_backend.on_metadata("clone")(tensor, memory_format=memory_format)
    copy = memory.empty(tensor.dtype, tensor.shape, tensor.stride())
    transfer(WITHIN, copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy


KERNELS: dict[str, Callable[..., Any]] = {
    "clone": _clone,
    "_to_copy": _convert,
    "_local_scalar_dense": lambda tensor: to_cpu(tensor).item(),
    "_copy_from": lambda source, to, non_blocking=False: to.copy_(source),
}
