"""Makes a backward pass through an accelerated model fail, rather than miss its gradients."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from ferrule._errors import Error


def marker(tensors: Iterable[Any]) -> Callable[[Any], Any] | None:
    """A function that marks a result, or None if none of these needs a gradient."""
    source = next((x for x in tensors if isinstance(x, torch.Tensor) and x.requires_grad), None)
    if source is None:
        return None

    def mark(result: Any) -> Any:
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        return _Barrier.apply(result.detach(), source) if is_float else result

    return mark


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise Error(
            "ferrule.accelerate is for inference, and its results have no gradients; "
            "call ferrule.decelerate(model), or pass fallback=True to run such calls in PyTorch"
        )
