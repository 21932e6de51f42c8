"""torch's engine for symbolic sizes, made to treat measured sizes alike in every version.

Old shape functions ask "size-obliviously": they take a measured size to be at least 2, and fail if
that does not settle the question. New ones take the general case wherever nothing is proved.
"""

import inspect
import sys
from typing import Any

import sympy
from torch.fx.experimental import symbolic_shapes

from ferrule._compat_measured import at_typical_sizes, symbols_in

# Their comparisons only put strides in order.
_LAYOUT_MODULES = ("torch._prims_common", "torch._prims")


def _asking_module() -> str:
    frame: Any = sys._getframe()
    while (name := frame.f_globals.get("__name__", "")).startswith((__name__, "torch.fx.")):
        frame = frame.f_back
    return str(name)


class _NeverOblivious(symbolic_shapes.ShapeEnv):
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
        return evaluate(expr, hint, fx_node, False, *args, **kwargs)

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


def new_shape_env() -> symbolic_shapes.ShapeEnv:
    plain = symbolic_shapes.ShapeEnv
    oblivious = "size_oblivious" in inspect.signature(plain.evaluate_expr).parameters
    return (_NeverOblivious if oblivious else plain)(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )
