"""What is computed on a row: its operands, its reference and the bytes that it has to move."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch

from benchmarks.sparse import matrices
from benchmarks.workload import difference

WIDTH = 64  # of the dense operands of SpMM and SDDMM
FEATURES, HIDDEN, CLASSES = 128, 64, 40
CHECKED_ROWS = 2000

Array = np.ndarray | scipy.sparse.csr_array


def to_torch(array: Array) -> torch.Tensor:
    """The same memory."""
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    parts = map(torch.from_numpy, (array.indptr, array.indices, array.data))
    return torch.sparse_csr_tensor(*parts, array.shape, check_invariants=False)


def from_torch(result: Any) -> Array:
    if not isinstance(result, torch.Tensor):
        return result
    if result.layout == torch.strided:
        return result.numpy()
    parts = (result.values(), result.col_indices(), result.crow_indices())
    return scipy.sparse.csr_array(tuple(part.numpy() for part in parts), tuple(result.shape))


def bytes_of(array: Array) -> int:
    if isinstance(array, np.ndarray):
        return array.nbytes
    return array.indptr.nbytes + array.indices.nbytes + array.data.nbytes


@dataclass
class Problem:
    function: Callable[..., torch.Tensor]  # in PyTorch
    operands: tuple[Array, ...]
    rows: np.ndarray  # of the result, that are checked
    expected: Array  # those rows, in float64
    bytes_read: int = 0  # the least that any method could
    keeps_pattern: bool = False  # so only the values of the result have to be written

    def difference(self, result: Array) -> float:
        actual, expected = result[self.rows], self.expected
        if isinstance(expected, np.ndarray):
            return _difference(actual, expected)
        actual.sort_indices()
        expected.sort_indices()
        parts = (actual.indptr, expected.indptr), (actual.indices, expected.indices)
        if not all(np.array_equal(*pair) for pair in parts):
            return np.inf
        return _difference(actual.data, expected.data)

    def bytes_moved(self, result: Array) -> int:
        return self.bytes_read + bytes_of(result.data if self.keeps_pattern else result)


def _difference(actual: np.ndarray, expected: np.ndarray) -> float:
    return difference([actual], [torch.from_numpy(expected.astype(np.float32))])


@functools.lru_cache(maxsize=4)
def _dense(*sizes: int, seed: int = 0) -> np.ndarray:
    """Aligned to a cache line, as torch's own tensors are."""
    count = int(np.prod(sizes))
    memory = np.empty(count + 16, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][:count].reshape(sizes)
    np.random.default_rng(seed).random(dtype=np.float32, out=array)
    array -= 0.5
    return array


_matrix = functools.lru_cache(maxsize=len(matrices.FAMILIES) * 2)(matrices.load)


def _checked_rows(matrix: scipy.sparse.csr_array) -> np.ndarray:
    order = matrix.shape[0]
    drawn = np.random.default_rng(0).choice(order, min(order, CHECKED_ROWS), replace=False)
    return np.union1d(drawn, [0, order - 1, np.diff(matrix.indptr).argmax()])


def _used_columns(matrix: scipy.sparse.csr_array) -> np.ndarray:
    used = np.zeros(matrix.shape[1], bool)
    used[matrix.indices] = True
    return np.flatnonzero(used)


def _multiply(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left @ right


def _sample(pattern: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0.0)


def _product(left: scipy.sparse.csr_array, right: Array) -> Problem:
    rows = _checked_rows(left)
    part = left[rows].astype(np.float64)
    needed = _used_columns(part)
    expected = part[:, needed] @ right[needed].astype(np.float64)
    used = _used_columns(left)
    read = len(used) * right[0].nbytes if isinstance(right, np.ndarray) else bytes_of(right[used])
    return Problem(_multiply, (left, right), rows, expected, bytes_of(left) + read)


def _spmv(family: str, entries: int) -> Problem:
    return _product(_matrix(family, entries, 0), _dense(matrices.order_for(entries)))


def _spmm(family: str, entries: int) -> Problem:
    return _product(_matrix(family, entries, 0), _dense(matrices.order_for(entries), WIDTH))


def _spgemm(family: str, entries: int) -> Problem:
    return _product(_matrix(family, entries, 0), _matrix(family, entries, 1))


def _sddmm(family: str, entries: int) -> Problem:
    pattern = _matrix(family, entries, 0)
    order = matrices.order_for(entries)
    left, right = _dense(order, WIDTH, seed=1), _dense(order, WIDTH)
    rows = _checked_rows(pattern)
    expected = pattern[rows]
    owners = np.repeat(rows, np.diff(expected.indptr))
    expected.data = (left[owners].astype(np.float64) * right[expected.indices]).sum(1)
    used = np.count_nonzero(np.diff(pattern.indptr)) + len(_used_columns(pattern))
    read = pattern.indptr.nbytes + pattern.indices.nbytes + int(used) * left[0].nbytes
    return Problem(_sample, (pattern, left, right), rows, expected, read, keeps_pattern=True)


def _network(name: str, sizes: tuple[int, ...], family: str, entries: int) -> Problem:
    from examples import graph_networks

    torch.manual_seed(0)
    model = getattr(graph_networks, name)(*sizes).eval()
    operands = _matrix(family, entries, 0), _dense(matrices.order_for(entries), FEATURES)
    adjacency, features = (to_torch(operand.astype(np.float64)) for operand in operands)
    rows = _checked_rows(operands[0])
    expected = copy.deepcopy(model).double()(adjacency, features).numpy()[rows]
    return Problem(model, operands, rows, expected)


KERNELS = {"SpMV": _spmv, "SpMM": _spmm, "SDDMM": _sddmm, "SpGEMM": _spgemm}
NETWORKS = {
    "GCN": functools.partial(_network, "GCN", (FEATURES, HIDDEN, CLASSES)),
    "attention": functools.partial(_network, "GraphAttention", (FEATURES, HIDDEN)),
}
OPERATIONS = KERNELS | NETWORKS
