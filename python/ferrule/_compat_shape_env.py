"""torch's engine for symbolic sizes, made to treat measured sizes alike in every version.

Old shape functions ask "size-obliviously": they take a measured size to be at least 2, and fail if
that does not settle the question. New ones take the general case wherever nothing is proved.
"""

import contextlib
import inspect
import logging
import sys
from collections.abc import Iterator
from typing import Any

import sympy
from torch.fx.experimental import recording, symbolic_shapes
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ferrule._compat_measured import at_typical_sizes, symbols_in

# Their comparisons only put strides in order.
_LAYOUT_MODULES = ("torch._prims_common", "torch._prims")
# Old shape functions of these ask whether an operand is empty, or of size 1. No result's sizes
# depend on the answer, and the program makes its own checks.
_SAME_WHEN_EMPTY = {
    *("softmax", "log_softmax", "_softmax", "_log_softmax", "scaled_dot_product_attention"),
    *("amax", "amin", "linalg_vector_norm", "norm", "layer_norm", "native_layer_norm"),
}


def _asking_module() -> str:
    frame: Any = sys._getframe()
    while (name := frame.f_globals.get("__name__", "")).startswith((__name__, "torch.fx.")):
        frame = frame.f_back
    return str(name)


class _NeverOblivious(symbolic_shapes.ShapeEnv):
    in_general_case = False  # whether to answer plain questions too

    def evaluate_expr(  # type: ignore[override]
        self,
        expr: Any,
        hint: Any = None,
        fx_node: Any = None,
        size_oblivious: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if size_oblivious and symbols_in(expr):
            return self._answer(expr)
        evaluate: Any = super().evaluate_expr
        try:
            return evaluate(expr, hint, fx_node, False, *args, **kwargs)
        except symbolic_shapes.GuardOnDataDependentSymNode:
            if not self.in_general_case or isinstance(expr, sympy.Expr):
                raise
        return self._answer(expr)

    def _answer(self, condition: Any) -> Any:
        if isinstance(condition, sympy.And | sympy.Or | sympy.Not):
            parts = (self.evaluate_expr(part, size_oblivious=True) for part in condition.args)
            return condition.func(*parts)
        if (proved := self._maybe_evaluate_static(condition)) is not None:
            return proved
        if not isinstance(condition, sympy.Eq | sympy.Ne) and _asking_module() in _LAYOUT_MODULES:
            return at_typical_sizes(self, condition)
        # Sizes that are not proved equal differ, and no other comparison holds.
        return sympy.sympify(isinstance(condition, sympy.Ne))


def asks_needlessly(name: str) -> bool:
    return name in _SAME_WHEN_EMPTY


def follows_from_int64(guard: Any) -> bool:
    """Old shape functions compare sizes with the largest integer, which stands for "the end"."""
    if all(abs(number) < sys.maxsize for number in guard.atoms(sympy.Integer)):
        return False
    if not all(symbol.is_integer and symbol.is_nonnegative for symbol in guard.free_symbols):
        return False
    ranges = dict.fromkeys(guard.free_symbols, ValueRanges(0, sys.maxsize))
    return bound_sympy(guard, ranges).lower is sympy.true


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Old versions log each question that they cannot answer, as well as raising."""

    def is_not_a_warning(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    loggers = [logging.getLogger(module.__name__) for module in (recording, symbolic_shapes)]
    with contextlib.ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(is_not_a_warning)
            stack.callback(logger.removeFilter, is_not_a_warning)
        yield


def new() -> symbolic_shapes.ShapeEnv:
    plain = symbolic_shapes.ShapeEnv
    oblivious = "size_oblivious" in inspect.signature(plain.evaluate_expr).parameters
    return (_NeverOblivious if oblivious else plain)(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )
