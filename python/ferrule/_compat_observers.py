"""Notices what follows torch's operators as they run, and so would miss those of compiled code.

A tracer would record only the allocation of each result, and forward-mode AD would lose tangents.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from ferrule._errors import Error

_dual_level: Callable[[], Any] = functools.partial(vars(forward_ad).get, "_current_level", 0)
_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)
_function_modes = torch._C._len_torch_function_stack  # `make_fx` always enters one

# Quick tests, each with what it gives while there can be no observer.
IDLE: tuple[tuple[Callable[[], object], object], ...] = (
    (_dual_level, -1),
    (_is_jit_tracing, False),
    (_function_modes, 0),
)


def is_traced() -> bool:
    if _is_jit_tracing():
        return True
    proxies = _function_modes() and sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(proxies and proxies.get_proxy_mode() is not None)


def have_tangents(values: Iterable[object]) -> bool:
    return _dual_level() >= 0 and any(
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


def untraceable(subject: str) -> Error:
    return Error(f"{subject} cannot be traced; optimize, export or trace its model instead")


def without_tangents(subject: str) -> Error:
    return Error(
        f"an argument is a dual tensor, but {subject} computes no forward-mode gradients; "
        "call the original model, or pass the primal"
    )


def refuse(subject: str, arguments: Iterable[object]) -> None:
    """Raises if an observer would miss a call with these arguments."""
    if is_traced():
        raise untraceable(subject)
    if have_tangents(arguments):
        raise without_tangents(subject)
