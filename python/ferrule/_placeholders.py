"""CPU tensors that have a layout and no contents. They stand for meta, fake and packed weights."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._sparse.form import Form, arrays_of, build, is_sparse
from ferrule._trace import substitute

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on
_CPU = torch.device("cpu")


def has_no_data(tensor: object) -> bool:
    """Whether this is a dense meta tensor, or a fake one for the CPU."""
    return (
        isinstance(tensor, torch.Tensor)
        and (tensor.is_meta or (isinstance(tensor, _compat.FakeTensor) and tensor.is_cpu))
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between a tensor's first and its last, both included."""
    steps = zip(sizes, strides, strict=True)
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in steps)


def placeholder(
    dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int], offset: int = 0
) -> torch.Tensor:
    """It occupies addresses, and no memory until it is written."""
    count = max(offset + span(sizes, strides), 1)
    pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    with _compat.without_modes(), torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=dtype).as_strided(sizes, strides, offset).detach()


def like(tensor: torch.Tensor) -> torch.Tensor:
    return placeholder(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def imitation(leaf: Any) -> Callable[[], Any]:
    """Makes leaves that trace as this one does, without keeping its memory alive."""
    if not isinstance(leaf, torch.Tensor):
        return lambda: leaf
    if is_sparse(leaf):
        form, shape, arrays = Form.of(leaf), leaf.shape, list(map(imitation, arrays_of(leaf)))
        return lambda: build(form, shape, [make() for make in arrays])
    layout = leaf.dtype, leaf.shape, leaf.stride(), int(leaf.storage_offset())
    number = leaf.item() if leaf.dim() == 0 else None  # capture may read it
    return lambda: placeholder(*layout) if number is None else placeholder(*layout).fill_(number)


class MetaAsCpu(torch.overrides.TorchFunctionMode):
    """A model that was built or exported on the meta device names it where it means its own."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")) == "meta":
            kwargs["device"] = _CPU
        if any(isinstance(item, torch.device) for item in args):
            args, _ = substitute(torch.device, lambda x: _CPU if x.type == "meta" else x, args, {})
        return function(*args, **kwargs)
