"""The private torch APIs behind custom operators."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch._subclasses import fake_tensor

from ferrule import _compat


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


def real_tensors_among_fakes() -> contextlib.AbstractContextManager[None]:
    """Lets a function that runs on fake tensors read the real ones that it closes over."""
    if (state := getattr(fake_tensor, "fake_tensor_tls", None)) is not None:
        return _compat.replaced(state, "allow_non_fake_inputs_override", True)
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    if mode is None:
        return contextlib.nullcontext()
    return _compat.replaced(mode, "allow_non_fake_inputs", True)


def is_higher_order(function: object) -> bool:
    return isinstance(function, torch._ops.HigherOrderOperator)


def send_to_mode(operator: Any, kind: type) -> None:
    """Old versions give a higher-order operator only to the modes that have registered for it."""
    automatic = hasattr(_compat.TorchDispatchMode, "supports_higher_order_operators")
    if not automatic and kind not in operator.python_key_table:

        def dispatch(mode: Any, /, *args: Any, **kwargs: Any) -> Any:
            return mode.__torch_dispatch__(operator, (), args, kwargs)

        operator.py_impl(kind)(dispatch)


def write_to_copies(operator: Any) -> Callable[..., Any] | None:
    """What a higher-order operator does, if it is torch's pure form of a custom operator."""
    if operator.name() in ("auto_functionalized", "auto_functionalized_v2"):
        return getattr(auto_functionalize, f"{operator.name()}_dense", None)
    return None
