"""Makes a backward pass through a kernel fail, rather than silently miss a gradient.

The failure is an operator, so torch.compile can trace the backward and only running it raises.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from ferrule import _tree
from ferrule._errors import Error


@torch.library.custom_op(
    "ferrule::missing_gradient",
    mutates_args=(),
    schema="(Tensor gradient, SymInt[] sizes, ScalarType dtype) -> Tensor",
)
def _missing_gradient(gradient: torch.Tensor, sizes: list[int], dtype: torch.dtype) -> NoReturn:
    raise Error(
        "a ferrule.kernel has no gradients; detach() what it writes and returns, or call it "
        "from a torch.autograd.Function that defines them"
    )


@_missing_gradient.register_fake
def _(gradient: torch.Tensor, sizes: list[int], dtype: torch.dtype) -> torch.Tensor:
    return gradient.new_empty(sizes, dtype=dtype)


def tracked(leaves: Sequence[Any]) -> list[torch.Tensor]:
    """The arguments that autograd follows through this call."""
    if not torch.is_grad_enabled():
        return []
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def mark_written(tensors: Sequence[Any], sources: Sequence[torch.Tensor]) -> None:
    """Call it before the write, since autograd refuses that to a leaf which requires grad."""
    for tensor in filter(_has_gradient, tensors):
        _Barrier.apply(tensor, *(source for source in sources if source is not tensor))


def mark_results(result: Any, leaves: Sequence[Any], sources: Sequence[torch.Tensor]) -> Any:
    def mark(part: Any) -> Any:
        if not _has_gradient(part) or any(part is leaf for leaf in leaves):
            return part
        return _Barrier.apply(part.detach(), *sources)

    parts: list[Any] = []
    tree = _tree.flatten(result, parts)
    return _tree.builder(tree)(map(mark, parts))


def _has_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.types = [(tensor.shape, tensor.dtype) for tensor in tensors]
        ctx.mark_dirty(tensors[0])
        return tensors[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            _missing_gradient(gradients[0], sizes, dtype) if needed else None
            for needed, (sizes, dtype) in zip(ctx.needs_input_grad, ctx.types, strict=True)
        )
