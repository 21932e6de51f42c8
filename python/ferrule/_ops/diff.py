"""Compares the operators of two torches."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ferrule._ops import schemas
from ferrule._ops.catalog import NATIVE, SCRIPT, Catalog, Operator, namespace_of
from ferrule._ops.schemas import Breaks, Change

ADDED, REMOVED, CHANGED = "added", "removed", "changed"


class Difference(NamedTuple):
    name: str
    before: Operator | None
    after: Operator | None
    changes: list[Change]
    # Whom any of them breaks.
    breaks: Breaks

    @property
    def status(self) -> str:
        return ADDED if self.before is None else REMOVED if self.after is None else CHANGED


class Diff(NamedTuple):
    old: str
    new: str
    compared: int
    differences: list[Difference]
    # What could not be compared, and why.
    notes: list[str]

    def count_with(self, status: str) -> int:
        return sum(difference.status == status for difference in self.differences)

    def count_breaking(self, whom: Iterable[str] = Breaks._fields) -> int:
        places = [Breaks._fields.index(field) for field in whom]
        return sum(any(each.breaks[place] for place in places) for each in self.differences)


def diff(old: Catalog, new: Catalog, selected: Collection[str] | None = None) -> Diff:
    names = old.operators.keys() | new.operators.keys() if selected is None else set(selected)
    notes = [*old.notes, *new.notes]
    for one, other in [(old, new), (new, old)]:
        unseen, note = _out_of_sight(one, other, names, by_name=selected is not None)
        if unseen:
            names -= unseen
            notes.append(note)
    differences = []
    for name in sorted(names):
        before, after = old.operators.get(name), new.operators.get(name)
        if before != after and (changes := _changes(before, after)):
            breaks = Breaks(*map(any, zip(*(change.breaks for change in changes), strict=True)))
            differences.append(Difference(name, before, after, changes, breaks))
    return Diff(old.label, new.label, len(names), differences, list(dict.fromkeys(notes)))


def _out_of_sight(
    one: Catalog, other: Catalog, names: set[str], by_name: bool
) -> tuple[set[str], str]:
    """The operators of `one` whose absence from `other` says nothing, and a note on them."""
    absent = (names & one.operators.keys()) - other.operators.keys()
    if other.native_only:
        unseen = {name for name in absent if one.operators[name].origin != NATIVE}
        which = ", ".join(sorted(unseen)) if by_name and len(unseen) <= 10 else _count(unseen)
        return unseen, (
            f"Not compared: {which} of {one.label}, declared outside native_functions.yaml, "
            f"which {other.label} cannot show."
        )
    # Which namespaces are registered depends on the build, and on what has been imported.
    namespaces = set() if by_name else one.namespaces() - other.namespaces()
    unseen = {name for name in absent if namespace_of(name) in namespaces}
    return unseen, (
        f"Not compared: {_count(unseen)} in namespaces that only {one.label} has "
        f"({', '.join(sorted(namespaces))}). --namespace includes them."
    )


def _count(names: Collection[str]) -> str:
    return f"{len(names)} operator{'s' * (len(names) != 1)}"


def _changes(before: Operator | None, after: Operator | None) -> list[Change]:
    if before is None:
        return [Change("operator_added", "", "the operator was added", Breaks())]
    if after is None:
        breaks = Breaks(True, True, before.origin != SCRIPT)
        return [Change("operator_removed", "", "the operator was removed", breaks)]
    changes = [] if before.schema == after.schema else schemas.compare(before.schema, after.schema)
    old, new = before.cpp_signature(), after.cpp_signature()
    if old is None:
        return [each._replace(breaks=each.breaks._replace(cpp_kernels=False)) for each in changes]
    explained = any(change.breaks.cpp_kernels for change in changes)
    if new is None or not (explained or schemas.same_cpp_types(old, new)):
        what = "the C++ signature changed" if new else "the operator no longer takes kernels"
        changes.append(Change("cpp_signature_changed", "", what, Breaks(cpp_kernels=True)))
    return changes
