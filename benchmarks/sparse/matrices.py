"""Four families of square matrices, with about eight entries in a row."""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from benchmarks.runners import CACHE

ENTRIES_PER_ROW = 8
BLOCK = 4

Pattern = tuple[np.ndarray, np.ndarray]  # rows and columns; they may repeat


def _uniform(order: int, entries: int, random: np.random.Generator) -> Pattern:
    return random.integers(order, size=entries), random.integers(order, size=entries)


def _power_law(order: int, entries: int, random: np.random.Generator) -> Pattern:
    """The k-th most popular row or column has weight k^(-2/3), so degrees fall off as d^-2.5."""

    def draw() -> np.ndarray:
        return random.permutation(order)[(random.random(entries) ** 3 * order).astype(np.int64)]

    return draw(), draw()


def _banded(order: int, entries: int, _: np.random.Generator) -> Pattern:
    rows, places = np.divmod(np.arange(entries), ENTRIES_PER_ROW)
    columns = rows + places - ENTRIES_PER_ROW // 2
    inside = (rows < order) & (columns >= 0) & (columns < order)
    return rows[inside], columns[inside]


def _blocked(order: int, entries: int, random: np.random.Generator) -> Pattern:
    corners = _uniform(order // BLOCK, entries // BLOCK**2, random)
    offsets = np.divmod(np.arange(BLOCK**2), BLOCK)
    rows, columns = (
        (corner[:, None] * BLOCK + offset).ravel()
        for corner, offset in zip(corners, offsets, strict=True)
    )
    return rows, columns


FAMILIES: dict[str, Callable[[int, int, np.random.Generator], Pattern]] = {
    "uniform": _uniform,
    "power-law": _power_law,
    "banded": _banded,
    "blocked": _blocked,
}


def order_for(entries: int) -> int:
    return entries // ENTRIES_PER_ROW


def generate(family: str, entries: int, seed: int) -> scipy.sparse.csr_array:
    """Float32 with 32-bit indices, sorted and distinct."""
    random = np.random.default_rng(seed)
    order = order_for(entries)
    pattern = tuple(part.astype(np.int32) for part in FAMILIES[family](order, entries, random))
    matrix = scipy.sparse.csr_array((np.ones(len(pattern[0]), np.float32), pattern), (order, order))
    matrix.sum_duplicates()
    matrix.data = random.random(matrix.nnz, np.float32) + np.float32(0.5)
    return matrix


def load(family: str, entries: int, seed: int) -> scipy.sparse.csr_array:
    path = CACHE / "matrices" / f"{family}-{entries}-{seed}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft.npz")
        scipy.sparse.save_npz(draft, generate(family, entries, seed), compressed=False)
        draft.replace(path)
    return scipy.sparse.load_npz(path)
