"""Formulas as the straight-line integer programs that the runtime evaluates."""

import ast
import functools
from collections.abc import Callable, Sequence

from ferrule._manifest import Fact, SizeKind, SizeOp


class NotIntegralError(Exception):
    """The term needs more than integer arithmetic."""


class SizeOps:
    """Each method returns a position in `ops`. A condition holds where its value is at least 0."""

    def __init__(self) -> None:
        self.ops: dict[SizeOp, int] = {}
        self.facts: dict[Fact, int] = {}
        self.constant(0)

    def constant(self, value: int) -> int:
        if not -(2**63) <= value < 2**63:
            raise NotIntegralError
        return self._op(SizeKind.CONSTANT, value, 0)

    def fact(self, fact: Fact) -> int:
        return self._op(SizeKind.SYMBOL, self.facts.setdefault(fact, len(self.facts)), 0)

    def number(self, term: str, facts: Sequence[int]) -> int:
        """`facts` has the position of f0, f1 and so on."""
        return self._number(ast.parse(term, mode="eval").body, facts)

    def condition(self, term: str, facts: Sequence[int]) -> int:
        return self._condition(ast.parse(term, mode="eval").body, facts)

    def times(self, a: int, factor: int) -> int:
        return self._op(SizeKind.MUL, a, self.constant(factor))

    def _op(self, kind: SizeKind, a: int, b: int) -> int:
        return self.ops.setdefault(SizeOp(kind, a, b), len(self.ops))

    def _fold(self, kind: SizeKind, parts: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self._op, kind), parts)

    def _minus(self, a: int, b: int) -> int:
        return self._op(SizeKind.ADD, a, self.times(b, -1))

    def _negation(self, condition: int) -> int:
        return self._minus(self.constant(-1), condition)

    def _indicator(self, condition: int) -> int:
        zero, one = self.constant(0), self.constant(1)
        return self._op(
            SizeKind.MAX, self._op(SizeKind.MIN, self._op(SizeKind.ADD, condition, one), one), zero
        )

    def _number(self, node: ast.expr, facts: Sequence[int]) -> int:
        number = functools.partial(self._number, facts=facts)
        match node:
            case ast.Constant(int(value)):
                return self.constant(int(value))
            case ast.Name(name) if name[0] == "f" and name[1:].isdecimal():
                return facts[int(name[1:])]
            case ast.UnaryOp(ast.USub(), operand):
                return self.times(number(operand), -1)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if 0 < power < 64:
                return self._fold(SizeKind.MUL, [number(left)] * power)
            case ast.BinOp(left, operator, right):
                return self._binary(operator, number(left), number(right))
            case ast.IfExp(test, yes, no):
                chosen = self._indicator(self._condition(test, facts))
                change = self._op(SizeKind.MUL, chosen, self._minus(number(yes), number(no)))
                return self._op(SizeKind.ADD, number(no), change)
            case ast.Call(function, arguments):
                return self._call(ast.unparse(function), arguments, number)
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
                return self._indicator(self._condition(node, facts))
        raise NotIntegralError

    def _binary(self, operator: ast.operator, a: int, b: int) -> int:
        match operator:
            case ast.Add():
                return self._op(SizeKind.ADD, a, b)
            case ast.Sub():
                return self._minus(a, b)
            case ast.Mult():
                return self._op(SizeKind.MUL, a, b)
            case ast.FloorDiv():
                return self._op(SizeKind.FLOOR_DIV, a, b)
            case ast.Mod():
                return self._minus(a, self._op(SizeKind.MUL, self._op(SizeKind.FLOOR_DIV, a, b), b))
        raise NotIntegralError

    def _call(self, name: str, arguments: list[ast.expr], number: Callable[[ast.expr], int]) -> int:
        match name, arguments:
            case "min" | "max", [_, _, *_]:
                return self._fold(SizeKind[name.upper()], list(map(number, arguments)))
            case "abs", [operand]:
                return self._op(SizeKind.MAX, number(operand), self.times(number(operand), -1))
            case "cast_symbool_to_symint_guardless", [operand]:
                return number(operand)
            case "math.floor", [ast.BinOp(top, ast.Div(), bottom)]:
                return self._op(SizeKind.FLOOR_DIV, number(top), number(bottom))
            case "math.ceil", [ast.BinOp(top, ast.Div(), bottom)]:
                negated = self.times(number(top), -1)
                return self.times(self._op(SizeKind.FLOOR_DIV, negated, number(bottom)), -1)
        raise NotIntegralError

    def _condition(self, node: ast.expr, facts: Sequence[int]) -> int:
        match node:
            case ast.BoolOp(operator, parts):
                kind = SizeKind.MIN if isinstance(operator, ast.And) else SizeKind.MAX
                return self._fold(kind, [self._condition(part, facts) for part in parts])
            case ast.UnaryOp(ast.Not(), operand):
                return self._negation(self._condition(operand, facts))
            case ast.Compare(left, [comparison], [right]):
                return self._compare(
                    comparison, self._number(left, facts), self._number(right, facts)
                )
            case ast.Compare():
                raise NotIntegralError
        return self._compare(ast.NotEq(), self._number(node, facts), self.constant(0))

    def _compare(self, comparison: ast.cmpop, a: int, b: int) -> int:
        gap = self._minus(a, b)
        match comparison:
            case ast.GtE():
                return gap
            case ast.LtE():
                return self.times(gap, -1)
            case ast.Lt():
                return self._negation(gap)
            case ast.Gt():
                return self._negation(self.times(gap, -1))
            case ast.Eq() | ast.NotEq():
                same = self._op(SizeKind.MIN, gap, self.times(gap, -1))
                return same if isinstance(comparison, ast.Eq) else self._negation(same)
        raise NotIntegralError
