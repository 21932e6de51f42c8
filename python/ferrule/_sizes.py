"""Writes torch's symbolic sizes and guards in the arithmetic of graph text."""

from collections.abc import Mapping
from typing import Any

import sympy

from ferrule._compat import size_functions as functions


class InexpressibleError(Exception):
    """Graph text cannot state this expression."""

    def __init__(self, expr: Any) -> None:
        super().__init__(str(expr))
        self.symbols = expr.free_symbols


def size_text(expr: Any, names: Mapping[sympy.Symbol, str]) -> str:
    if isinstance(expr, int | sympy.Integer):
        if abs(expr) > 2**63:
            raise InexpressibleError(sympy.Integer(expr))
        return str(expr)
    if expr in names:
        return names[expr]
    if isinstance(expr, sympy.Pow) and expr.exp.is_Integer and expr.exp > 0:
        return "*".join([_operand(expr.base, names)] * int(expr.exp))
    if isinstance(expr, sympy.Add):
        return " + ".join(sorted(size_text(term, names) for term in expr.args))
    if isinstance(expr, sympy.Mul) and all(factor.is_integer for factor in expr.args):
        return "*".join(sorted(_operand(factor, names) for factor in expr.args))
    kind = type(expr).__name__
    if kind in ("Min", "Max"):
        return _fold(kind.lower(), sorted(size_text(part, names) for part in expr.args))
    if isinstance(expr, functions.FloorDiv) and expr.args[1].is_positive:
        return "({} // {})".format(*(_operand(part, names) for part in expr.args))
    if kind in ("Mod", "PythonMod") and expr.args[1].is_positive:
        return "({} % {})".format(*(_operand(part, names) for part in expr.args))
    if kind in ("CeilToInt", "FloorToInt") and isinstance(expr.args[0], functions.IntTrueDiv):
        top, bottom = expr.args[0].args
        rounded = top + bottom - 1 if kind == "CeilToInt" else top
        return size_text(functions.FloorDiv(rounded, bottom), names)
    raise InexpressibleError(expr)


def guard_text(condition: Any, names: Mapping[sympy.Symbol, str]) -> str:
    """A size that is at least 0 exactly where the condition holds."""
    if condition in (sympy.true, sympy.false):
        return "0" if condition else "-1"
    if isinstance(condition, sympy.And | sympy.Or):
        parts = sorted(guard_text(part, names) for part in condition.args)
        return _fold("min" if isinstance(condition, sympy.And) else "max", parts)
    if not isinstance(condition, sympy.Rel) or not all(x.is_integer for x in condition.args):
        raise InexpressibleError(condition)
    gap = condition.lhs - condition.rhs
    combine, margins = {
        ">=": ("min", [gap]),
        ">": ("min", [gap - 1]),
        "<=": ("min", [-gap]),
        "<": ("min", [-gap - 1]),
        "==": ("min", [gap, -gap]),
        "!=": ("max", [gap - 1, -gap - 1]),
    }[condition.rel_op]
    return _fold(combine, [size_text(margin, names) for margin in margins])


def _operand(expr: Any, names: Mapping[sympy.Symbol, str]) -> str:
    text = size_text(expr, names)
    return text if text.isalnum() else f"({text})"


def _fold(function: str, parts: list[str]) -> str:
    first, *rest = parts
    return f"{function}({first}, {_fold(function, rest)})" if rest else first
