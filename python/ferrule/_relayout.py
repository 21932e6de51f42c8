"""Operators that change a tensor's shape or memory in place.

A value never changes, so the tensor comes to stand for another value. The caller must not see
that happen, so these apply only to tensors that the model made.
"""

import math
from typing import TYPE_CHECKING, Any

import torch

from ferrule._compat import Operator
from ferrule._compat_operators import aten
from ferrule._trace import Value

if TYPE_CHECKING:
    from ferrule._record import Recorder


def change_layout(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    tensor, name = args[0], operator.overloadpacket.__name__
    like = _resized_like(recorder, args, kwargs) if name in ("resize_", "resize_as_") else None
    if like is tensor:
        return tensor
    if not recorder.is_temporary(tensor):
        recorder.refuse(operator, "it changes the shape of an argument or a weight in place")
    if like is not None:
        result = _resize(recorder, operator, tensor, like)
    elif name in ("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"):
        result = recorder.expand(None, getattr(aten, name.removesuffix("_")), args, kwargs)
    elif operator is aten.set_.source_Tensor and tensor.dtype == args[1].dtype:
        result = recorder.expand(None, aten.alias.default, [args[1]], {})
    elif operator is aten.set_.default:
        result = recorder.expand(None, tensor.new_empty, [0], {})
    else:
        recorder.refuse(operator, "it changes which memory a tensor uses")
    value = recorder.value(result)
    recorder.infer(aten.set_.source_Tensor, [tensor, result], {})
    return recorder.bind(tensor, value)


def _resized_like(recorder: "Recorder", args: list[Any], kwargs: Any) -> Any:
    """A tensor with the sizes and strides that resizing gives; the operand if nothing changes."""
    tensor, target = args
    layout = kwargs.get("memory_format")
    is_tensor = isinstance(target, torch.Tensor)
    sizes = list(target.shape if is_tensor else target)
    if layout is None and list(tensor.shape) == sizes:
        return tensor
    if is_tensor and layout is torch.preserve_format:
        return recorder.infer(aten.empty_like.default, [target], {})
    return recorder.infer(aten.empty.memory_format, [sizes], {"memory_format": layout})


def _resize(
    recorder: "Recorder", operator: Operator, tensor: torch.Tensor, like: torch.Tensor
) -> Any:
    """Resizing reads the same memory anew, and lengthens it if it is too short."""
    value = recorder.value(tensor)
    held = math.prod(value.root.sizes)
    missing = value.offset - value.root.offset + like.numel() - held
    if missing <= 0:
        return recorder.expand(None, tensor.as_strided, [like.shape, like.stride()], {})
    if value is not value.root or (held != 0 and _has_views(recorder, value)):
        recorder.refuse(operator, "it enlarges memory that other tensors share; resize a clone")

    def lengthen() -> torch.Tensor:
        memory = torch.cat([tensor.as_strided([held], [1]), tensor.new_empty(missing)])
        return memory.as_strided(like.shape, like.stride()).clone()

    if held == 0:
        return recorder.expand(None, tensor.new_empty_strided, [like.shape, like.stride()], {})
    return recorder.expand(None, lengthen, [], {})


def _has_views(recorder: "Recorder", root: Value) -> bool:
    results = (value for call in recorder.calls for value in call.results)
    return any(value and value is not root and value.root is root for value in results)
