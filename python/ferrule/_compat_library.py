"""The private torch APIs behind custom operators."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch._subclasses.fake_tensor import fake_tensor_tls

from ferrule import _compat


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


@contextlib.contextmanager
def real_tensors_among_fakes() -> Iterator[None]:
    """Lets a function that runs on fake tensors read the real ones that it closes over."""
    with _compat.replaced(fake_tensor_tls, "allow_non_fake_inputs_override", True):
        yield


def write_to_copies(operator: Any) -> Callable[..., Any] | None:
    """What a higher-order operator does, if it is torch's pure form of a custom operator."""
    if operator.name() in ("auto_functionalized", "auto_functionalized_v2"):
        return getattr(auto_functionalize, f"{operator.name()}_dense", None)
    return None
