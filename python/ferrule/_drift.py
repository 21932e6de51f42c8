"""Finds the operators that the installed torch declares unlike every release that Ferrule knows.

Capture's rules and the lowerings were written for the known schemas. They still hold for a call
that a known schema could have stated, and every other call of such an operator is refused.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _compat
from ferrule._compat import Operator
from ferrule._ops import catalog, installed, schemas, snapshots
from ferrule._ops.schemas import Change

# Ferrule has no rule for the operators of any other.
_NAMESPACES = ("aten", "prims")
_HARMLESS = ("int_to_symint", "symint_to_int", "default_added", "result_renamed")
_VALUES: dict[str, tuple[type, ...]] = {
    "Tensor": (),
    "int": (int, torch.SymInt),
    "SymInt": (int, torch.SymInt),
    "float": (float,),
    "bool": (bool,),
    "str": (str,),
}


class Drift(NamedTuple):
    known: str
    installed: str
    changes: tuple[Change, ...]

    @property
    def compatible(self) -> bool:
        """Whether every call that the known schema could state still compiles."""
        return not any(self._bears_on(change, {}) for change in self.changes)

    def objection(self, given: Mapping[str, Any]) -> str | None:
        """Why a call with these arguments is refused, if it is."""
        reasons = "; ".join(x.description for x in self.changes if self._bears_on(x, given))
        if not reasons:
            return None
        return f"torch has changed its schema: {reasons}\nwas: {self.known}\nnow: {self.installed}"

    def _bears_on(self, change: Change, given: Mapping[str, Any]) -> bool:
        """As in src/ops/drift.cpp, which refuses the calls recorded despite an objection."""
        name = change.argument
        if change.kind == "argument_added":
            return name in given or change.breaks.python
        if change.kind == "made_optional":
            return name in given and given[name] is None
        if change.kind == "arguments_reordered":
            return change.breaks.python
        if change.kind == "type_changed" and not change.breaks.python:  # it takes more than before
            old = _argument_types(self.known)[name]
            return old.rstrip("?[]0123456789") not in _VALUES or (
                name in given and not _fits(given[name], old)
            )
        return change.kind not in _HARMLESS


@functools.cache
def _argument_types(schema: str) -> dict[str, str]:
    return {row[1]: row[2] for row in schemas.query("fields", schema)[1:] if row[0] == "argument"}


def _fits(value: object, type_text: str) -> bool:
    """Whether torch would have handed over just this value for an argument of that type."""
    if type_text.endswith("?"):
        return value is None or _fits(value, type_text[:-1])
    if type_text.endswith("]"):
        element = type_text.rpartition("[")[0]
        return isinstance(value, list | tuple) and all(_fits(item, element) for item in value)
    if type_text == "Tensor":
        from ferrule._trace import Value  # which imports this module

        return isinstance(value, torch.Tensor | Value)
    return type(value) in _VALUES[type_text]


@functools.cache
def of(operator: Operator) -> Drift | None:
    if operator.namespace not in _NAMESPACES:
        return None
    return _from_known(_compat.schema_text(operator))


@functools.cache
def added_arguments(operator: Operator) -> frozenset[str]:
    changes = drift.changes if (drift := of(operator)) else ()
    return frozenset(change.argument for change in changes if change.kind == "argument_added")


def with_required_arguments(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """torch drops an argument that equals its default. Rules expect those that once had none."""
    if (drift := of(operator)) is None:
        return args, kwargs
    required = {change.argument for change in drift.changes if change.kind == "default_added"}
    dropped = [x for x in _compat.parameters(operator)[len(args) :] if x.name in required]
    positional = [x.default for x in dropped if not x.keyword_only]
    return [*args, *positional], {x.name: x.default for x in dropped if x.keyword_only} | kwargs


def is_known(operator: Operator) -> bool:
    return schemas.name_of(_compat.schema_text(operator)) in _known()


def survey() -> tuple[dict[str, Drift], dict[str, str]]:
    """Each operator that has drifted, and the schema of each that the nearest release has extra."""
    now = _relevant(installed.record()[1])
    drifted = {name: drift for name, text in now.items() if (drift := _from_known(text))}
    releases = (_relevant(operators) for _, operators in snapshots.each_release())
    nearest = min(releases, key=lambda release: len(release.items() ^ now.items()))
    return drifted, {name: text for name, text in nearest.items() if name not in now}


def _relevant(operators: snapshots.Operators) -> dict[str, str]:
    return {
        name: operator.schema
        for name, operator in operators.items()
        if catalog.namespace_of(name) in _NAMESPACES and operator.origin != catalog.SCRIPT
    }


def _from_known(text: str) -> Drift | None:
    """Of the known schemas, from the newest that is compatible, or else from the newest."""
    known = _known().get(schemas.name_of(text), [])
    if not known or text in known:
        return None
    drifts = [Drift(old, text, _changes(old, text)) for old in reversed(known)]
    if not all(drift.changes for drift in drifts):
        return None
    return next((drift for drift in drifts if drift.compatible), drifts[0])


def _changes(old: str, new: str) -> tuple[Change, ...]:
    try:
        return tuple(schemas.compare(old, new))
    except schemas.BadInput:
        breaks = schemas.Breaks(python=True)
        return (Change("type_changed", "", "in a way that Ferrule cannot read", breaks),)


@functools.cache
def _known() -> dict[str, list[str]]:
    """The different schemas that each operator has had, oldest first."""
    known: dict[str, list[str]] = {}
    before: snapshots.Operators = {}
    for _, operators in snapshots.each_release():
        for name, operator in operators.items():
            if operator is not before.get(name) and operator.origin != catalog.SCRIPT:
                known.setdefault(name, []).append(operator.schema)
        before = operators
    return known
