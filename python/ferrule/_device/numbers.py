"""Python numbers that change at every call, as an optimizer's step size does.

They reach a kernel as its arguments, so they cost neither a compile nor a copy to the device. A
program passes only sizes that way, so each 32 bits of a number travel as one size.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

# Sizes of 0 and 1 would each need a program of their own.
_SHIFT = 2
_FORMATS = {
    dtype: (struct.Struct(own).pack, struct.Struct(words).unpack)
    for dtype, own, words in [
        (torch.float32, "f", "I"),
        (torch.float64, "d", "II"),
        (torch.int64, "q", "II"),
    ]
}
# The methods that take a tensor of rank 0 wherever they take a number, but for their scale.
_PLAIN = {"mul", "div", "lt", "le", "gt", "ge", "eq", "ne", "fill", "lerp", "clamp"}
_PLAIN |= {"clamp_min", "clamp_max"}
_SCALED: dict[str, Callable[..., Any]] = {
    "add": lambda other, alpha=None: other if alpha is None else alpha * other,
    "sub": lambda other, alpha=None: -other if alpha is None else -alpha * other,
    "addcmul": lambda left, right, value=None: (left if value is None else value * left) * right,
    "addcdiv": lambda left, right, value=None: (left if value is None else value * left) / right,
}


class Number(NamedTuple):
    """Stands in the arguments for a number of this dtype."""

    dtype: torch.dtype

    def tensor(self, words: list[Any]) -> torch.Tensor:
        """Takes its sizes from the front of the list."""
        low = torch.scalar_tensor(words.pop(0) - _SHIFT, dtype=torch.int64)
        if self.dtype == torch.float32:
            return low.to(torch.int32).view(self.dtype)
        high = torch.scalar_tensor(words.pop(0) - _SHIFT, dtype=torch.int64)
        return (high << 32 | low).view(self.dtype)


_NUMBERS = {dtype: Number(dtype) for dtype in _FORMATS}


def with_tensors(operator: Any) -> Callable[..., Any] | None:
    """The operator as a function that takes tensors for its numbers, if there is one."""
    name = operator.overloadpacket.__name__
    plain = name.removesuffix("_")
    if operator.__name__.partition(".")[2] not in ("Tensor", "Scalar", "default"):
        return None
    if plain in _SCALED:
        add = torch.Tensor.add if name == plain else torch.Tensor.add_
        return lambda x, *args, **kwargs: add(x, _SCALED[plain](*args, **kwargs))
    return getattr(torch.Tensor, name, None) if plain in _PLAIN else None


def carry(values: Sequence[Any]) -> tuple[Sequence[Any], list[int]]:
    """Replaces the numbers, if that cannot change the dtype of the result."""
    dtype = getattr(values[0], "dtype", None)
    if dtype not in _FORMATS:
        return values, []
    pack, unpack = _FORMATS[dtype]
    replaced, words = [values[0]], []
    for value in values[1:]:
        if (kind := type(value)) is float or kind is int:
            try:
                words += [word + _SHIFT for word in unpack(pack(value))]
            except (struct.error, OverflowError):
                return values, []
            value = _NUMBERS[dtype]
        elif value is not None and getattr(value, "dtype", None) is not dtype:
            return values, []
        replaced.append(value)
    return replaced, words
