"""Symbols whose values come from a tensor's data, on top of torch's "unbacked" symbols."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental import symbolic_shapes

# What a measured size is taken to be where only speed, or the order of strides, depends on it.
TYPICAL = 1009


def symbols_in(number: Any) -> set[sympy.Symbol]:
    """The measured symbols of a symbolic number or of a sympy expression."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        number = number.node.expr
    if not isinstance(number, sympy.Basic):
        return set()
    return set(symbolic_shapes.free_unbacked_symbols(number))


def holds(condition: Any) -> bool:
    """Adds a guard, as `bool` does. A condition on measured symbols holds only if it is proved."""
    if symbols_in(condition):
        return bool(symbolic_shapes.statically_known_true(condition))
    return bool(condition)


def may_match(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and not any(holds(x != y) for x, y in zip(a, b, strict=True))


def same_extent(a: Any, b: Any) -> bool:
    """As `holds(a == b)`, for strides: torch keeps an empty axis from making them 0."""
    if not symbols_in(a) and not symbols_in(b):
        return bool(a == b)

    def plain(size: Any) -> Any:
        expr = sympy.sympify(size.node.expr if isinstance(size, torch.SymInt) else size)
        return expr.replace(
            lambda part: type(part).__name__ == "Max" and part.args[0] in (0, 1),
            lambda part: part.func(*part.args[1:]),
        ).expand()

    return bool(plain(a) == plain(b))


def typical(size: torch.SymInt) -> int:
    """Never 0 or 1, which callers take for facts."""
    return max(int(at_typical_sizes(size.node.shape_env, size.node.expr)), 2)


def at_typical_sizes(shapes: Any, expr: Any) -> Any:
    examples = (
        shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
    )
    values = {name: sympy.sympify(examples.get(name, TYPICAL)) for name in expr.free_symbols}
    return expr.xreplace(values)


def assume(condition: Any, problem: str) -> None:
    """Raises at once if the condition is false, and otherwise notes it for the run."""
    torch._check(condition, lambda: problem)


def control_flow(name: str) -> Any:
    """The higher-order operator "cond" or "while_loop"."""
    return getattr(importlib.import_module(f"torch._higher_order_ops.{name}"), f"{name}_op")


class Symbol(NamedTuple):
    label: str
    low: int | None
    high: int | None


class Assumption(NamedTuple):
    condition: torch.SymBool
    lines: list[tuple[str, int]]  # of the stack that made it, innermost first


class Measured:
    def __init__(self, shapes: Any, fake_mode: Any) -> None:
        self.integers: dict[sympy.Symbol, Symbol] = {}
        self.reals: set[sympy.Symbol] = set()
        self._shapes = shapes
        self._fake_mode = fake_mode
        self._reported: set[int] = set()
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self.integers or self.reals)

    def integer(self, label: str, low: int | None = None, high: int | None = None) -> Any:
        number = self._new(self._shapes.create_unbacked_symint)
        self.integers[number.node.expr] = Symbol(label, low, high)
        if low is not None:
            symbolic_shapes.constrain_range(number, min=low, max=high)
        return number

    def real(self) -> Any:
        number = self._new(self._shapes.create_unbacked_symfloat)
        self.reals.add(number.node.expr)
        return number

    def new_assumptions(self) -> list[Assumption]:
        """What torch has taken for granted about the symbols since this was last asked."""
        if self._count == self._shapes.num_deferred_runtime_asserts:
            return []
        self._count = self._shapes.num_deferred_runtime_asserts
        found = []
        for symbol, checks in self._shapes.deferred_runtime_asserts.items():
            for check in checks if symbol is not None else ():
                if id(check) not in self._reported:
                    self._reported.add(id(check))
                    lines = [(x.filename, x.lineno) for x in reversed(check.stack.summary())]
                    found.append(Assumption(self._shapes.create_symboolnode(check.expr), lines))
        return found

    def wording(self, condition: torch.SymBool) -> str:
        """The message for a call in which the condition is false."""
        expr: Any = condition.node._expr
        text = str(expr).replace("Eq(", "equal(").replace("Ne(", "different(")
        named = sorted((x for x in expr.free_symbols if x in self.integers), key=str)
        meanings = " and ".join(f"{name} is {self.integers[name].label}" for name in named)
        return f"this call's values do not give {text}, where {meanings}"

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For code that may not run: what it assumes about earlier symbols is forgotten after."""
        shapes = self._shapes
        ranges = {name: shapes.var_to_range[name] for name in (*self.integers, *self.reals)}
        axioms, divisible = dict(shapes.axioms), set(shapes.divisible)
        replace = shapes._set_replacement
        shapes._set_replacement = lambda name, *rest: name in ranges or replace(name, *rest)
        try:
            yield
        finally:
            shapes._set_replacement = replace
            if ranges:
                shapes.var_to_range.update(ranges)
                shapes.axioms, shapes.divisible = axioms, divisible
                self._forget_conclusions()

    def _new(self, create: Callable[[], Any]) -> Any:
        # A shape function that is answered from the cache would not repeat its assumptions.
        self._fake_mode.cache_enabled = False
        with self._shapes.ignore_fresh_unbacked_symbols():
            return create()

    def _forget_conclusions(self) -> None:
        shapes = self._shapes
        shapes.num_deferred_runtime_asserts += 1  # it is part of the key of torch's caches
        shapes._update_version_counter()
        for method in vars(type(shapes)).values():
            if hasattr(method, "cache_clear"):
                method.cache_clear()
