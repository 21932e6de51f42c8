"""The float and the truth value that `item` gives during capture.

torch's own symbolic floats are simplified as real numbers, which is wrong for NaN, infinity and
rounding: `f != f` becomes false. So each operation on this one is done at once, on a tensor.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ferrule import _compat
from ferrule._compat_measured import assume

_NUMBERS = (int, float, *_compat.SYMBOLIC)


def _operand(number: Any) -> torch.Tensor:
    if isinstance(number, MeasuredFloat):
        return number.tensor
    return torch.scalar_tensor(number, dtype=torch.float64)


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    assume((b != 0).item(), "float division by zero")
    return a / b


def _binary(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: "MeasuredFloat", other: object) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        pair = (self.tensor, _operand(other))
        return function(*(pair[::-1] if reflected else pair)).item()

    return method


def _beside_tensor(name: str) -> Any:
    def method(self: torch.SymBool, other: object) -> Any:
        if isinstance(other, torch.Tensor):
            return getattr(torch.scalar_tensor(self, dtype=torch.bool), name)(other)
        plain = getattr(torch.SymBool, name, None)
        return NotImplemented if plain is None else plain(self, other)

    return method


class MeasuredBool(torch.SymBool):
    """Not every torch takes a symbolic truth value for a tensor's operand."""

    __add__, __radd__ = _beside_tensor("__add__"), _beside_tensor("__radd__")
    __mul__, __rmul__ = _beside_tensor("__mul__"), _beside_tensor("__rmul__")
    __and__, __rand__ = _beside_tensor("__and__"), _beside_tensor("__rand__")
    __or__, __ror__ = _beside_tensor("__or__"), _beside_tensor("__ror__")


class MeasuredFloat(torch.SymFloat):
    def __init__(self, number: Any, tensor: torch.Tensor) -> None:
        """`tensor` holds the number, as a float64 of rank 0."""
        super().__init__(_compat.node_of(number))
        self.tensor = tensor

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, reflected=True)
    __truediv__, __rtruediv__ = _binary(_divide), _binary(_divide, reflected=True)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return (-self.tensor).item()

    def __abs__(self) -> Any:
        return self.tensor.abs().item()

    def __pow__(self, exponent: Any) -> Any:
        if not isinstance(exponent, int | float):
            return super().__pow__(exponent)
        if exponent != int(exponent):
            assume((~(self.tensor < 0)).item(), "a fractional power of a negative number")
        if exponent < 0:
            assume((self.tensor != 0).item(), "a negative power of zero")
        return (self.tensor**exponent).item()
