"""The layouts of the tensors that the forward saves for the backward.

Convolutions work channels-last. Nobody else sees the saved tensors, so they stay that way. Inside
a program a change of layout costs nothing; only that of its inputs and results is real.
"""

from typing import Any

import torch

from ferrule import _compat
from ferrule._compat_operators import aten


def channel_axes(graph: torch.fx.Graph) -> dict[torch.fx.Node, int]:
    """For each dense tensor that follows from a convolution, the axis of its channels."""
    axes: dict[torch.fx.Node, int] = {}
    for node in graph.nodes:
        rank = _rank(node)
        known = [axes[x] for x in node.all_input_nodes if x in axes and _rank(x) == rank]
        if node.target is aten.convolution.default:
            axes[node] = 1
        elif known and node.target is aten.permute.default:
            axes[node] = [axis % rank for axis in node.args[1]].index(known[0])
        elif known and (node.target is aten.detach.default or not _is_view(node)):
            axes[node] = known[0]
    return {node: axis for node, axis in axes.items() if _is_dense(_compat.example_value(node))}


def with_innermost(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor.movedim(axis, -1).contiguous().movedim(-1, axis)


def as_traced(tensor: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """Dense, with its axes in the order that they have in the example's memory."""
    order = _memory_order(example)
    if order == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute(list(map(order.index, range(len(order)))))


def _memory_order(example: torch.Tensor) -> list[int]:
    strides = [_compat.hint(stride) for stride in example.stride()]
    return sorted(range(example.dim()), key=lambda axis: -strides[axis])


def _is_dense(example: Any) -> bool:
    if not isinstance(example, torch.Tensor):
        return False
    extent = 1
    for axis in reversed(_memory_order(example)):
        size = _compat.hint(example.shape[axis])
        if size != 1 and _compat.hint(example.stride(axis)) != extent:
            return False
        extent *= size
    return True


def _is_view(node: torch.fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _rank(node: torch.fx.Node) -> int:
    """That of the first result, or -1 if it is no tensor."""
    example = _compat.example_value(node)
    first = example[0] if isinstance(example, list | tuple) and example else example
    return first.dim() if isinstance(first, torch.Tensor) else -1
