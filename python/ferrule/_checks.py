"""What a capture assumes about a call and its program cannot check."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ferrule._contract import same_value
from ferrule._formula import Formula
from ferrule._layouts import Layout
from ferrule._sparse.form import arrays_of

Predicate = Callable[[Sequence[Any]], Any]


class SameValue(NamedTuple):
    leaf: int
    value: Any
    in_tensor: bool = False


class SameOffset(NamedTuple):
    leaf: int
    array: int | None  # of a sparse tensor
    offset: int


class SameFormat(NamedTuple):
    """A program ignores the stride of an axis of size 1. Eager's choice of layout does not."""

    leaf: int
    strides: tuple[int, ...]
    channels_last: bool


Check = SameValue | SameOffset | SameFormat | Formula  # all of a formula's terms must hold


def predicate(checks: Sequence[Check]) -> Predicate | None:
    parts = list(map(_predicate, checks))

    def check(leaves: Sequence[Any]) -> bool:
        try:
            return all(part(leaves) for part in parts)
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError):
            return False  # an argument of the wrong kind, which the contract reports

    return check if parts else None


def _predicate(check: Check) -> Predicate:
    if isinstance(check, Formula):
        read = check.reader()
        return lambda leaves: all(read(leaves))
    leaf = operator.itemgetter(check.leaf)
    if isinstance(check, SameValue):
        value = check.value
        if check.in_tensor:
            return lambda leaves: same_value(leaf(leaves).item(), value)
        return lambda leaves: same_value(leaf(leaves), value)
    if isinstance(check, SameOffset):
        _, array, offset = check
        if array is None:
            return lambda leaves: leaf(leaves).storage_offset() == offset
        return lambda leaves: arrays_of(leaf(leaves))[array].storage_offset() == offset
    _, strides, expected = check
    return lambda leaves: (
        leaf(leaves).stride() == strides
        or Layout(leaf(leaves).shape, leaf(leaves).stride()).suggests_channels_last() == expected
    )
