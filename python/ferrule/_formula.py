"""Arithmetic on the sizes of a call, kept as Python source so that it can be stored."""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy

from ferrule import _compat
from ferrule._sparse.form import arrays_of

# Takes the leaves of a call and, if it reads any of them, the program's outputs.
Reader = Callable[..., Any]

_READS = {
    "number": "leaves[{}]",
    "item": "leaves[{}].item()",
    "size": "leaves[{}].shape[{}]",
    "stride": "leaves[{}].stride({})",
    "count": "leaves[{}]._nnz()",
    "array stride": "arrays_of(leaves[{}])[{}].stride({})",
    "output": "outputs[{}].item()",
}
_FUNCTIONS = {
    *("abs", "float", "int", "max", "min", "round"),
    *("torch.sym_float", "torch._sym_sqrt", "cast_symbool_to_symint_guardless"),
    *(f"math.{name}" for name in vars(math) if not name.startswith("_")),
} - {"math.comb", "math.factorial", "math.perm"}
_ARITHMETIC = (
    *(ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.UnaryOp, ast.Call),
    *(ast.operator, ast.boolop, ast.cmpop, ast.unaryop),
)


class Fact(NamedTuple):
    kind: str
    place: tuple[int, ...]


class Formula(NamedTuple):
    """Its terms call the facts f0, f1 and so on."""

    facts: tuple[Fact, ...]
    terms: tuple[str, ...]

    @staticmethod
    def of(exprs: Sequence[Any], known: Mapping[sympy.Symbol, Fact]) -> "Formula":
        symbols = {name for expr in exprs for name in getattr(expr, "free_symbols", ())}
        ordered = sorted(symbols, key=known.__getitem__)
        names = {str(name): f"f{position}" for position, name in enumerate(ordered)}

        def term(expr: Any) -> str:
            if type(expr) is int:
                return str(expr)
            source = _compat.python_source(expr)
            return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), source)

        return Formula(tuple(known[name] for name in ordered), tuple(map(term, exprs)))

    def function(self) -> Callable[..., list[Any]]:
        """Takes the values of the facts."""
        return _evaluate(self._lambda())

    def reader(self) -> Reader:
        reads = ", ".join(_READS[kind].format(*map(int, place)) for kind, place in self.facts)
        return _evaluate(f"lambda leaves, outputs=(): ({self._lambda()})({reads})")

    def check(self) -> None:
        """Raises ValueError unless the terms are plain arithmetic, as stored ones must be."""
        names = {f"f{position}" for position in range(len(self.facts))} | _FUNCTIONS
        for term in self.terms:
            try:
                plain = _is_arithmetic(ast.parse(term, mode="eval").body, names)
            except SyntaxError:
                plain = False
            if not plain or not re.fullmatch(r"[\w .,()<>=!+*/%&|^-]+", term):
                raise ValueError(f"{term[:80]!r} is not plain arithmetic")

    def _lambda(self) -> str:
        parameters = ", ".join(f"f{position}" for position in range(len(self.facts)))
        return f"lambda {parameters}: [{', '.join(f'({term})' for term in self.terms)}]"


def _evaluate(source: str) -> Callable[..., Any]:
    # Terms are printed by sympy or have passed `check`, so no text of the user's gets here.
    return eval(source, {**_compat.python_namespace(), "arrays_of": arrays_of})  # type: ignore[no-any-return]


def _is_arithmetic(node: ast.AST, names: set[str]) -> bool:
    if isinstance(node, ast.Name | ast.Attribute):
        return ast.unparse(node) in names
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    parts = ast.iter_child_nodes(node)
    return isinstance(node, _ARITHMETIC) and all(_is_arithmetic(part, names) for part in parts)
