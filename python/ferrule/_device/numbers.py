"""Python numbers that change at every call, as an optimizer's step size does.

They reach a kernel as its arguments, so they cost neither a compile nor a copy to the device. A
program passes only sizes that way, so each 32 bits of a number travel as one size.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule._trace import substitute

# Sizes of 0 and 1 would each need a program of their own.
_SHIFT = 2
_HALVES = (torch.float16, torch.bfloat16)  # their numbers travel as float32
_FORMATS = {
    dtype: (struct.Struct(own).pack, struct.Struct(words).unpack)
    for dtype, own, words in [
        *((dtype, "f", "I") for dtype in (*_HALVES, torch.float32)),
        (torch.float64, "d", "II"),
        (torch.int32, "i", "I"),
        (torch.int64, "q", "II"),
    ]
}
# These methods take a tensor of rank 0 wherever they take a number.
_SELECTIONS = {"lt", "le", "gt", "ge", "eq", "ne", "fill", "clamp", "clamp_min", "clamp_max"}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "mul": torch.mul,
    "div": torch.div,
    "lerp": torch.lerp,
    "add": lambda x, y, alpha=None: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=None: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=None: y - _scaled(x, alpha),
    "addcmul": lambda x, y, z, value=None: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=None: x + _scaled(y, value) / z,
}
# Eager rounds their numbers to a half type before it computes in float32.
_ROUND_FIRST = {"add", "sub", "rsub"}


def _scaled(tensor: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    return tensor if scale is None else scale * tensor


class Number(NamedTuple):
    """Stands in the arguments for a number of this dtype."""

    dtype: torch.dtype

    def tensor(self, words: list[Any]) -> torch.Tensor:
        """Takes its sizes from the front of the list."""
        low = torch.scalar_tensor(words.pop(0) - _SHIFT, dtype=torch.int64)
        if self.dtype.itemsize == 4:
            return low.to(torch.int32).view(self.dtype)
        high = torch.scalar_tensor(words.pop(0) - _SHIFT, dtype=torch.int64)
        return (high << 32 | low).view(self.dtype)


_NUMBERS = {dtype: Number(torch.float32 if dtype in _HALVES else dtype) for dtype in _FORMATS}


def with_tensors(operator: Any) -> Callable[..., Any] | None:
    """The operator as a function that takes tensors for its numbers, if there is one."""
    name = operator.overloadpacket.__name__
    plain = name.removesuffix("_")
    if operator.__name__.partition(".")[2] not in ("Tensor", "Scalar", "default"):
        return None
    if plain in _ARITHMETIC:
        return functools.partial(_compute, plain, name != plain)
    if plain not in _SELECTIONS or (method := getattr(torch.Tensor, name, None)) is None:
        return None
    return lambda x, *args, **kwargs: _call(method, lambda y: y.to(x.dtype), x, *args, **kwargs)


def _compute(name: str, in_place: bool, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    def widen(y: torch.Tensor) -> torch.Tensor:
        return (y.to(x.dtype) if name in _ROUND_FIRST else y).float()

    if x.dtype in _HALVES:
        result = _call(_ARITHMETIC[name], widen, x, *args, **kwargs).to(x.dtype)
    else:
        result = _ARITHMETIC[name](x, *args, **kwargs)
    return x.copy_(result) if in_place else result


def _call(function: Any, convert: Any, /, *args: Any, **kwargs: Any) -> Any:
    own_args, own_kwargs = substitute(torch.Tensor, convert, args, kwargs)
    return function(*own_args, **own_kwargs)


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
