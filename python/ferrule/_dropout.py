"""Dropout and its kin as eager defines them on the CPU: plain random operators and arithmetic."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ferrule import _compat, _random
from ferrule._compat import Operator
from ferrule._compat_operators import aten

if TYPE_CHECKING:
    from ferrule._record import Recorder


def _composite(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Never by the Python twin, which copies an operand that eager returns as it is."""
    return recorder.expand(None, _compat.run_composite, [operator, False, *args], kwargs)


def _attention(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Dropout needs the weights, which the fused kernel never forms."""
    if not _random.draws(operator, args, kwargs):
        return NotImplemented
    return _composite(recorder, operator, args, kwargs)


def _native_dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * kept).mul_(0.0 if p == 1 else 1 / (1 - p)), kept


def _rrelu(
    x: torch.Tensor,
    noise: torch.Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2).contiguous()
    slopes = torch.empty_like(x).uniform_(lower, upper, generator=generator)
    return (x * noise.copy_(torch.where(x <= 0, slopes, 1))).contiguous()


def _rrelu_in_place(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return x.copy_(_rrelu(x, *args, **kwargs))


def _rrelu_functional(x: torch.Tensor, noise: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    noise = noise.clone()
    return _rrelu(x, noise, *args, **kwargs), noise


RULES: dict[Operator, Callable[..., Any]] = {
    aten.dropout.default: _composite,
    aten.alpha_dropout.default: _composite,
    aten.scaled_dot_product_attention.default: _attention,
}
EQUIVALENTS: dict[Operator, Callable[..., Any]] = {
    aten.native_dropout.default: _native_dropout,
    aten.rrelu_with_noise.default: _rrelu,
    aten.rrelu_with_noise_.default: _rrelu_in_place,
    aten.rrelu_with_noise_functional.default: _rrelu_functional,
}
