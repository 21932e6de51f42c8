"""How often ATen's operators change from one shipped release to the next."""

import itertools
from typing import NamedTuple

from ferrule._ops import snapshots
from ferrule._ops.catalog import NATIVE, Catalog
from ferrule._ops.diff import ADDED, CHANGED, REMOVED, diff


class Step(NamedTuple):
    """Counts of native operators. The last three include those that were removed."""

    old: str
    new: str
    operators: int
    added: int
    removed: int
    changed: int
    python: int
    saved_graphs: int
    cpp_kernels: int


def steps() -> list[Step]:
    catalogs = [Catalog(release, operators) for release, operators in snapshots.each_release()]
    return [_step(old, new) for old, new in itertools.pairwise(catalogs)]


def _step(old: Catalog, new: Catalog) -> Step:
    found = diff(old, new, _native(old) | _native(new))
    return Step(
        old.label,
        new.label,
        len(_native(new)),
        *map(found.count_with, (ADDED, REMOVED, CHANGED)),
        *(found.count_breaking([whom]) for whom in ("python", "saved_graphs", "cpp_kernels")),
    )


def _native(catalog: Catalog) -> set[str]:
    return {name for name, operator in catalog.operators.items() if operator.origin == NATIVE}
