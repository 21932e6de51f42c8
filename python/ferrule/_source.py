"""Finds the user's source line for an operator, without the cost of a stack trace."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from ferrule import _compat
from ferrule._errors import Cause

_FERRULE = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_MODULES = os.path.join(_TORCH, "nn", "modules")
_BOUNDARY = os.path.join(_FERRULE, "_capture.py")
_TRACE_LINE = re.compile(r'File "([^"]+)", line (\d+)')


class Source(NamedTuple):
    path: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.line}" if self.path else ""

    def cause(self, operator: object, reason: str) -> Cause:
        code = linecache.getline(self.path, self.line).strip()
        return Cause(str(operator), str(self), code, reason)


def current() -> Source:
    """The innermost line of the model that is running now."""
    return _choose(_expand(_callers(sys._getframe(1))))


def current_globals() -> dict[str, Any] | None:
    """Those of the innermost function of the model that is running now."""
    frames = (frame for frame, _ in _callers(sys._getframe(1)))
    return next((x.f_globals for x in frames if _is_users(x.f_code.co_filename)), None)


def is_models(frame: FrameType) -> bool:
    """Whether the frame runs the model's code, and not torch's or the standard library's."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return _is_users(frame.f_code.co_filename) and package not in sys.stdlib_module_names


def of_exception(error: BaseException) -> Source:
    return _choose(_expand(reversed(list(traceback.walk_tb(error.__traceback__)))))


def of_lines(lines: Iterable[tuple[str, int]]) -> Source:
    """From a stack, innermost first."""
    return _choose(line for line in lines if not line[0].startswith("<eval_with_key>"))


def _callers(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    while frame is not None and frame.f_code.co_filename != _BOUNDARY:
        yield frame, frame.f_lineno
        frame = frame.f_back


def _expand(frames: Iterable[tuple[FrameType, int]]) -> Iterator[tuple[str, int]]:
    """Replaces a frame of generated FX code by the lines that its node came from."""
    for frame, line in frames:
        path = frame.f_code.co_filename
        if not path.startswith("<eval_with_key>"):
            yield path, line
        elif (node := _compat.node_at(frame, line)) is not None:
            for origin, number in reversed(_TRACE_LINE.findall(node.stack_trace or "")):
                yield origin, int(number)


def _is_users(path: str) -> bool:
    return not path.startswith((_TORCH, _FERRULE, "<frozen")) and "sympy" not in path


def _choose(lines: Iterable[tuple[str, int]]) -> Source:
    """The first line outside torch; for a model made only of torch's modules, the first in one."""
    in_torch = None
    for path, line in lines:
        if _is_users(path):
            return Source(path, line)
        if in_torch is None and path.startswith(_TORCH_MODULES):
            in_torch = Source(path, line)
    return in_torch or Source()
