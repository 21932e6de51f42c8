"""What capture must know about complex tensors: their real views, lazy bits, and `istft`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ferrule import _compat
from ferrule._compat_operators import aten
from ferrule._trace import Value

if TYPE_CHECKING:
    from ferrule._assembly import Dense


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy with its strides if it is lazily conjugated or negated."""
    if not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    memory = tensor.as_strided([span], [1]).resolve_conj().resolve_neg()
    return memory.as_strided(tensor.shape, tensor.stride())


def needs_rebuilding(view: Value, owner: Value) -> bool:
    """Whether `as_strided` alone cannot make the view from its owner, but `rebuild` can."""
    same_parts = view.dtype.to_real() == owner.dtype.to_real()
    return same_parts and (view.dtype != owner.dtype or view.is_lazy)


def offset_in_parts(value: Value) -> _compat.Size:
    return value.offset * (2 if value.dtype.is_complex else 1)


def rebuild(
    view: "Dense", owner: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    """`offset` counts real numbers from the owner's first."""
    if owner.is_complex():
        owner = torch.view_as_real(resolved(owner))
    offset += int(owner.storage_offset())
    if view.dtype.is_complex:
        pairs = owner.as_strided([*sizes, 2], [*(2 * stride for stride in strides), 1], offset)
        result = torch.view_as_complex(pairs)
    else:
        result = owner.as_strided(sizes, strides, offset)
    result = result.conj() if view.conjugated else result
    return aten._neg_view.default(result) if view.negated else result


def istft(*args: Any) -> Any:
    """Eager's definition reads a value in Python, and its twin omits that check."""
    result = _compat.run_composite(aten.istft.default, True, *args)
    padded: list[Any] = [*args, None, None, None, None]
    spectrum, size, hop, width, window, center = padded[:6]
    hop = size // 4 if hop is None else hop
    if window is None:
        window = torch.ones(size if width is None else width)
    before = (size - len(window)) // 2
    energy = torch.constant_pad_nd((window * window).abs(), [before, size - len(window) - before])
    frames = spectrum.shape[-1]
    total = [size + hop * (frames - 1)]
    envelope = aten.unfold_backward.default(energy.expand(frames, size), total, 0, size, hop)
    start = size // 2 if center is not False else 0
    covered = envelope[start : start + result.shape[-1]] >= 1e-11
    aten._assert_async.msg(covered.all(), "the windows of istft leave gaps")
    return result
