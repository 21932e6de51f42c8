"""Python floats that vary between calls, such as `size ** -0.5`, as tensor operators.

Graph text has symbolic integers only. Where a float cannot be written as a tensor, it is fixed
at its value in the example, which adds a guard.
"""

import functools
from typing import TYPE_CHECKING, Any

import sympy
import torch

from ferrule import _compat
from ferrule._compat import Operator
from ferrule._compat_operators import aten
from ferrule._trace import find, substitute

if TYPE_CHECKING:
    from ferrule._record import Recorder


# Operators of a tensor and a number that also take the number as a tensor.
_BINARY = {
    *("add", "sub", "rsub", "mul", "div", "true_divide", "add_", "sub_", "mul_", "div_"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
}
# Those that take all their numbers as tensors, or none.
_FILLS = {"clamp", "clamp_min", "clamp_max", "fill", "masked_fill", "pow", "lerp"}
# Those that add or subtract a term, which a keyword argument scales.
_SCALED: dict[str, tuple[str, Any]] = {
    "add": ("add", lambda scale, other: scale * other),
    "sub": ("sub", lambda scale, other: scale * other),
    "addcmul": ("add", lambda scale, left, right: scale * left * right),
    "addcdiv": ("add", lambda scale, left, right: scale * left / right),
}
_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: functools.reduce(torch.add, terms),
    "Mul": lambda *factors: functools.reduce(torch.mul, factors),
    "Pow": torch.pow,
    "FloatPow": torch.pow,
    "FloatTrueDiv": torch.div,
    "IntTrueDiv": torch.div,
    "Identity": lambda value: value,
    "ToFloat": lambda value: value,
    "OpaqueUnaryFn_sqrt": torch.sqrt,
    "OpaqueUnaryFn_log": torch.log,
    "OpaqueUnaryFn_exp": torch.exp,
}


def with_symbolic_floats(
    recorder: "Recorder", operator: Operator, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    result = recorder.expand(None, _as_tensors, [recorder, operator, args, kwargs], {})
    if result is not NotImplemented:
        return result
    return recorder.expand(None, operator, *substitute(torch.SymFloat, float, args, kwargs))


def _as_tensors(
    recorder: "Recorder", operator: Operator, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    name = operator.overloadpacket.__name__
    if operator in (aten.scalar_tensor.default, aten.full.default) and _is_writable(args[-1]):
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        sizes = args[0] if operator is aten.full.default else []
        if dtype.is_floating_point:
            return _tensor(recorder, _compat.expression(args[-1])).to(dtype).expand(sizes).clone()
    elif name in _BINARY and len(args) == 2 and not kwargs:
        tensor, number = args if isinstance(args[0], torch.Tensor) else args[::-1]
        if not isinstance(tensor, torch.Tensor) or not _is_writable(number):
            return NotImplemented
        dtype = tensor.dtype if tensor.is_floating_point() else torch.get_default_dtype()
        if dtype in (torch.float16, torch.bfloat16) and number is args[1]:
            # Eager keeps the number in float32. Of rank 0, that promotes no tensor of higher rank.
            converted = _tensor(recorder, _compat.expression(number)).float()
            if tensor.dim():
                return operator.overloadpacket(tensor, converted)
            result = operator.overloadpacket(tensor[None], converted)
            return tensor if _compat.is_mutating(operator) else result[0].clone()
        if dtype in (torch.float32, torch.float64) and not tensor.is_complex():
            converted = _tensor(recorder, _compat.expression(number)).to(dtype)
            return operator.overloadpacket(*(converted if x is number else x for x in args))
    elif name.removesuffix("_") in _FILLS and not kwargs and recorder.fakes.measured:
        dtype = getattr(args[0], "dtype", None)
        floats = find(torch.SymFloat, args)
        if dtype in (torch.float32, torch.float64) and all(map(_is_writable, floats)):

            def convert(number: Any) -> Any:
                return _tensor(recorder, sympy.sympify(_compat.expression(number))).to(dtype)

            numbers = (int, float, torch.SymInt, torch.SymFloat)
            return operator.overloadpacket(*substitute(numbers, convert, args, {})[0])
    elif (plain := name.removesuffix("_")) in _SCALED and recorder.fakes.measured:
        dtypes = {getattr(operand, "dtype", None) for operand in args}
        scale = kwargs.get("alpha", kwargs.get("value"))
        if (
            dtypes in ({torch.float32}, {torch.float64})
            and len(kwargs) == 1
            and _is_writable(scale)
        ):
            combine, term = _SCALED[plain]
            converted = _tensor(recorder, _compat.expression(scale)).to(args[0].dtype)
            return getattr(aten, name.replace(plain, combine))(args[0], term(converted, *args[1:]))
    return NotImplemented


def _is_writable(number: object) -> bool:
    def visit(expr: sympy.Expr) -> bool:
        if expr.is_Atom or expr.is_integer:
            return True
        return type(expr).__name__ in _FUNCTIONS and all(map(visit, expr.args))

    return isinstance(number, torch.SymFloat) and visit(_compat.expression(number))


def _tensor(recorder: "Recorder", expr: sympy.Expr) -> Any:
    """Computes the expression in float64, as Python does."""
    if expr.is_number:
        return torch.scalar_tensor(_compat.unsealed(expr), dtype=torch.float64)
    if expr in recorder.scalars:
        return recorder.scalars[expr]
    if expr.is_integer and expr.free_symbols.isdisjoint(recorder.scalars):
        return aten.scalar_tensor.default(recorder.fakes.size(expr), dtype=torch.float64)
    function = _FUNCTIONS.get(type(expr).__name__)
    if function is None:
        recorder.refuse("", f"the number {expr} cannot be computed with tensor operators")
    return function(*(_tensor(recorder, part) for part in expr.args))
