"""Keeps Python's arithmetic on the floats that Dynamo lets vary.

torch simplifies symbolic floats as real numbers: `a * 0` and `a - a` become 0, even for infinity,
and `a + 1e20 - 1e20` becomes `a`. Operands that are sealed first are left as they are.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ferrule import _compat
from ferrule._compat_measured import symbols_in


def _is_varying(number: object) -> bool:
    if not isinstance(number, torch.SymFloat):
        return False
    return any(not symbol.is_integer for symbol in _compat.expression(number).free_symbols)


def _apply(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    like = next(filter(_is_varying, (a, b)), None)
    numbers = all(isinstance(x, int | float | torch.SymInt | torch.SymFloat) for x in (a, b))
    if like is None or not numbers or symbols_in(a) or symbols_in(b):
        return function(a, b)
    if function is operator.sub:
        function, b = operator.add, -b
    return function(_compat.sealed(a, like), _compat.sealed(b, like))


def _add(a: Any, b: Any) -> Any:
    return _apply(operator.add, a, b)


def _subtract(a: Any, b: Any) -> Any:
    return _apply(operator.sub, a, b)


def _multiply(a: Any, b: Any) -> Any:
    return _apply(operator.mul, a, b)


_EXACT: dict[Any, Callable[[Any, Any], Any]] = {
    **dict.fromkeys((operator.add, operator.iadd), _add),
    **dict.fromkeys((operator.sub, operator.isub), _subtract),
    **dict.fromkeys((operator.mul, operator.imul), _multiply),
}


def preserve(module: torch.fx.GraphModule) -> None:
    """Changes one of Dynamo's graphs in place."""
    nodes = [
        node
        for node in module.graph.nodes
        if node.target in _EXACT and isinstance(_compat.example_value(node), torch.SymFloat | float)
    ]
    for node in nodes:
        node.target = _EXACT[node.target]
    if nodes:
        module.recompile()
