"""Finds the operators that the installed torch declares unlike every release that Ferrule knows.

Capture's rules and the lowerings were written for the known schemas. They still hold for a call
that a known schema could have stated, and every other call of such an operator is refused.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ferrule import _compat
from ferrule._compat import Operator
from ferrule._ops import catalog, installed, schemas, snapshots
from ferrule._ops.schemas import Change

# Ferrule has no rule for the operators of any other.
_NAMESPACES = ("aten", "prims")
_HARMLESS = ("int_to_symint", "symint_to_int", "default_added", "result_renamed")


class Drift(NamedTuple):
    known: str
    installed: str
    changes: tuple[Change, ...]

    @property
    def compatible(self) -> bool:
        """Whether every call that the known schema could state still compiles."""
        return not any(_bears_on(change, {}) for change in self.changes)

    def objection(self, given: Mapping[str, Any]) -> str | None:
        """Why a call with these arguments is refused, if it is."""
        reasons = "; ".join(x.description for x in self.changes if _bears_on(x, given))
        if not reasons:
            return None
        return f"torch has changed its schema: {reasons}\nwas: {self.known}\nnow: {self.installed}"


def _bears_on(change: Change, given: Mapping[str, Any]) -> bool:
    """As in src/ops/drift.cpp, which refuses the calls that are recorded despite an objection."""
    if change.kind == "argument_added":
        return change.argument in given or change.breaks.python
    if change.kind == "made_optional":
        return change.argument in given and given[change.argument] is None
    return change.kind not in _HARMLESS


@functools.cache
def of(operator: Operator) -> Drift | None:
    if operator.namespace not in _NAMESPACES:
        return None
    return _from_known(_compat.schema_text(operator))


@functools.cache
def added_arguments(operator: Operator) -> frozenset[str]:
    changes = drift.changes if (drift := of(operator)) else ()
    return frozenset(change.argument for change in changes if change.kind == "argument_added")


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
        return (Change("type_changed", "", "in a way that Ferrule cannot read", schemas.Breaks()),)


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
