"""Refuses, for `optimize`, a module that was left in training mode where that matters.

Code that asks for dropout or batch statistics outside such a module means it, and is compiled.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from ferrule import _random
from ferrule._compat import Operator, parameters
from ferrule._trace import arguments_by_name

if TYPE_CHECKING:
    from ferrule._record import Recorder

_SWITCHES = ("train", "training", "dropout_p", "use_input_stats")
# The frame that called the model, if training mode is refused.
_CALLER = contextvars.ContextVar[FrameType | None]("caller", default=None)


@contextlib.contextmanager
def refused_below(caller: FrameType | None) -> Iterator[None]:
    token = _CALLER.set(caller)
    try:
        yield
    finally:
        _CALLER.reset(token)


@functools.cache
def has_switch(operator: Operator) -> bool:
    return any(parameter.name in _SWITCHES for parameter in parameters(operator))


def check(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> None:
    caller = _CALLER.get()
    if caller is None:
        return
    arguments = arguments_by_name(operator, args, kwargs)
    moves_statistics = arguments.get("running_mean") is not None and any(
        map(arguments.get, _SWITCHES)
    )
    if moves_statistics or _random.draws(operator, args, kwargs):
        module = _running_module(caller)
        if module is not None and module.training:
            recorder.refuse(
                operator,
                f"{type(module).__name__} is in training mode, and optimize is for inference; "
                "call model.eval() first",
            )


def _running_module(caller: FrameType) -> torch.nn.Module | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not caller:
        if isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
            return owner
        frame = frame.f_back
    return None
