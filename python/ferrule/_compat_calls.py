"""The ways round torch's wrappers and dispatcher, which cost more than a small model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as _modules

from ferrule import _compat_observers
from ferrule._compat import COMPILED_CALL, without_modes


class PlainCallRules(NamedTuple):
    """What `_native.is_plain_call` tests."""

    own_keys: tuple[str, ...]  # attributes of the module that must be absent or false
    globals: dict[str, Any]
    global_keys: tuple[str, ...]  # the same, for `globals`
    tensor_type: type  # exactly that of each argument
    flag: str  # an attribute of each argument that must be false
    watchers: tuple[tuple[Callable[[], object], object], ...]  # functions, and what each must give


def _hook_tables(owner: object) -> tuple[str, ...]:
    names = (name for name in vars(owner) if name.startswith("_") and name.endswith("_hooks"))
    return tuple(name for name in names if "forward" in name or "backward" in name)


def _frame_callback() -> Callable[[], object]:
    """It gives None unless Dynamo looks at each function that starts, or this torch cannot tell."""
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    return getattr(frames, "get_eval_frame_callback", object)


def allocator(dtype: torch.dtype) -> Callable[..., Any] | tuple[Callable[..., Any], torch.dtype]:
    """For `_native.Host`: Inductor's own, or a bound method, which has no keywords to parse."""
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    if (function := getattr(guards, "_empty_strided_cpu", None)) is not None:
        return function, dtype
    with without_modes(), torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu").new_empty_strided


PLAIN_CALL = PlainCallRules(
    own_keys=(*_hook_tables(torch.nn.Module()), COMPILED_CALL, "forward"),
    globals=vars(_modules),
    global_keys=_hook_tables(_modules),
    tensor_type=torch.Tensor,
    flag="requires_grad",
    watchers=((_frame_callback(), None), *_compat_observers.IDLE),
)
