"""Runs an operator on copies in main memory: for lack of a lowering, or for eager's error."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _compat_backend
from ferrule._device import copies
from ferrule._errors import Error
from ferrule._target import DEVICE_NAME
from ferrule._trace import arguments_by_name, find, substitute, written_arguments

_CPU = torch.device("cpu")


def run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    moved: dict[int, torch.Tensor] = {}

    def down(value: Any) -> Any:
        if isinstance(value, torch.device):
            return _CPU if value.type == DEVICE_NAME else value
        if not _compat_backend.is_ours(value):
            return value
        if id(value) not in moved:
            moved[id(value)] = copies.to_cpu(value)
        return moved[id(value)]

    own_args, own_kwargs = substitute((torch.Tensor, torch.device), down, args, kwargs)
    result = operator(*own_args, **own_kwargs)
    originals = {}
    for tensor in _written(operator, args, kwargs):
        if id(tensor) in moved:
            copies.write_back(tensor, moved[id(tensor)])
            originals[id(moved[id(tensor)])] = tensor

    def up(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(up, value))
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise Error(f"{operator} makes a tensor that is not dense, which the device lacks")
        return originals[id(value)] if id(value) in originals else copies.to_device(value)

    return up(result)


def check(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raises what eager would for these dtypes and numbers, which a program may let pass."""

    def one_element(tensor: torch.Tensor) -> torch.Tensor:
        return torch.ones([1] * tensor.dim(), dtype=tensor.dtype, device=_CPU)

    is_elementwise = torch.Tag.pointwise in operator.tags or str(operator) == "aten.fill_.Scalar"
    if is_elementwise and torch.Tag.nondeterministic_seeded not in operator.tags:
        own_args, own_kwargs = substitute(torch.Tensor, one_element, args, kwargs)
        with contextlib.suppress(NotImplementedError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            operator(*own_args, **own_kwargs)


def _written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    # Several schemas do not say that they update the running statistics.
    named = arguments_by_name(operator, args, kwargs).items()
    hidden = [value for name, value in named if name.startswith("running_")]
    return find(torch.Tensor, [*written_arguments(operator, args, kwargs), *hidden])
