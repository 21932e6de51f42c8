"""Tells when a call of a module may skip torch's wrappers, which cost more than a small model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as _modules

from ferrule._compat import COMPILED_CALL


class PlainCallRules(NamedTuple):
    """What `_native.is_plain_call` tests."""

    own_keys: tuple[str, ...]  # attributes of the module that must be absent or false
    globals: dict[str, Any]
    global_keys: tuple[str, ...]  # the same, for `globals`
    tensor_type: type  # exactly that of each argument
    flag: str  # an attribute of each argument that must be false
    watcher: Callable[[], object]  # gives None unless Dynamo looks at each function that starts


def _hook_tables(owner: object) -> tuple[str, ...]:
    names = (name for name in vars(owner) if name.startswith("_") and name.endswith("_hooks"))
    return tuple(name for name in names if "forward" in name or "backward" in name)


PLAIN_CALL = PlainCallRules(
    own_keys=(*_hook_tables(torch.nn.Module()), COMPILED_CALL, "forward"),
    globals=vars(_modules),
    global_keys=_hook_tables(_modules),
    tensor_type=torch.Tensor,
    flag="requires_grad",
    # A torch that cannot tell gets the wrappers.
    watcher=getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", object),
)
