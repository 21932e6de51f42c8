"""Turns an exported program into a module that keeps to the sizes that it was exported for.

Its graph is right only for those. torch checks them at each call, but may skip symbolic sizes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from ferrule import _compat
from ferrule._contract import sizes_of
from ferrule._errors import Error

# A size is `scale * root + shift`. The fields: root, scale, shift, and the root's least and most.
Rule = tuple[str, int, int, int | None, int | None]
_DIVISIONS = ("div", "divide", "true_divide")


def module_of(program: torch.export.ExportedProgram) -> torch.nn.Module:
    _check_divisions(program)
    module: Any = program.module()
    nodes = [node for node in module.graph.nodes if node.op == "placeholder"]
    rules = [
        [_rule(size, program.range_constraints) for size in sizes_of(_compat.example_value(node))]
        for node in nodes
    ]
    if any(rules):
        with module.graph.inserting_after(nodes[-1]):
            module.graph.call_function(check_sizes, ([node.name for node in nodes], nodes, rules))
        module.recompile()
    return module  # type: ignore[no-any-return]


def _check_divisions(program: torch.export.ExportedProgram) -> None:
    """Old versions take `int / int` for an integer at symbolic sizes, and drop casts after it."""
    graphs = (x.graph for x in program.graph_module.modules() if hasattr(x, "graph"))
    for node in (node for graph in graphs for node in graph.nodes):
        is_operator = isinstance(node.target, _compat.Operator)
        if not is_operator or _compat.aten_name(node.target) not in _DIVISIONS:
            continue
        value = _compat.example_value(node)
        if node.kwargs.get("rounding_mode") or not isinstance(value, torch.Tensor):
            continue
        if not (value.is_floating_point() or value.is_complex()):
            raise Error(
                f"torch exported the true division `{node.name}` with the dtype {value.dtype}, so "
                "the program may differ from its model. Pass the model itself, convert an operand "
                "to float before dividing, or export with torch 2.10 or later"
            )


def _rule(size: _compat.Size, ranges: Mapping[Any, Any]) -> Rule | int | None:
    """None for a formula of another form. The graph asserts those itself."""
    expr = sympy.sympify(_compat.expression(size))
    if expr.is_Integer:
        return int(expr)
    shift, term = expr.as_coeff_Add()
    scale, root = term.as_coeff_Mul()
    if not (root.is_Symbol and scale.is_Integer and shift.is_Integer):
        return None
    bounds = ranges.get(root)
    low, high = (
        int(bound) if isinstance(bound, sympy.Integer) else None
        for bound in (getattr(bounds, "lower", None), getattr(bounds, "upper", None))
    )
    # Export takes each size to be at least 2, and the program accepts 0 and 1 all the same.
    return str(root), int(scale), int(shift), low if low and low > 2 else None, high


def check_sizes(
    names: Sequence[str], values: Sequence[Any], rules: Sequence[Sequence[Rule | int | None]]
) -> None:
    roots: dict[str, _compat.Size] = {}
    for name, value, axes in zip(names, values, rules, strict=True):
        for axis, (size, rule) in enumerate(zip(sizes_of(value), axes, strict=False)):
            if rule is not None and (wanted := _unmet(size, rule, roots)):
                label = f"{name}.shape[{axis}]" if isinstance(value, torch.Tensor) else name
                raise Error(
                    f"{label} is {_compat.hint(size)}, but the program was exported for {wanted}. "
                    "Export it again with dynamic_shapes that allow this size"
                )


def _unmet(size: _compat.Size, rule: Rule | int, roots: dict[str, _compat.Size]) -> str | None:
    """What the size would have to be. Comparing a symbolic size adds a guard."""
    if isinstance(rule, int):
        return str(rule) if size != rule else None
    name, scale, shift, low, high = rule
    if name in roots:
        tied = scale * roots[name] + shift
        return f"{_compat.hint(tied)}, given the other sizes" if size != tied else None
    if scale != 1 and (size - shift) % scale != 0:
        return f"a multiple of {scale}" + (f", plus {shift}" if shift else "")
    root = roots[name] = size - shift if scale == 1 else (size - shift) // scale
    if low is not None and root < low:
        return f"at least {scale * low + shift}"
    if high is not None and root > high:
        return f"at most {scale * high + shift}"
    return None
