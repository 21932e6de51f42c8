"""The table that the families of rules fill.

A rule takes an operator's arguments as the dispatcher gives them, with a Traced for each sparse
tensor, and runs while the recorder listens. It never branches on a number of entries: torch
believes that a symbolic one is at least 2, but the program also serves 0 and 1.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)

# By the name of an ATen operator ("sum") or of one overload ("sum.default").
RULES: dict[str, Rule] = {}
# The rules that apply even if no operand is sparse.
MAKERS: set[str] = set()


def rule(*names: str, makes: bool = False) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names, function))
        MAKERS.update(names if makes else ())
        return function

    return register
