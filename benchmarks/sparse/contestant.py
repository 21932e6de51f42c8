"""What happens inside a worker: one runner is built, checked and timed on one row after another."""

import ctypes
import functools
import gc
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import ferrule
from benchmarks.contestant import WrongResult, seconds_per_call
from benchmarks.sparse.problems import NETWORKS, Problem, bytes_of, from_torch, to_torch

TOLERANCE = 1e-3
TURN_SECONDS = 0.04

Call = Callable[[], Any]


def _eager(operation: str, problem: Problem) -> list[Call]:
    matrix, *others = map(to_torch, problem.operands)
    forms = [matrix]
    if operation == "SDDMM" or operation in NETWORKS:
        # The other products go to MKL, which takes 32-bit indices.
        indices = matrix.crow_indices().long(), matrix.col_indices().long()
        forms.append(torch.sparse_csr_tensor(*indices, matrix.values(), matrix.shape))
    if operation in NETWORKS:
        forms.append(forms[-1].to_sparse_coo())
    calls = [functools.partial(problem.function, form, *others) for form in forms]
    if operation == "SpMM":
        calls.append(functools.partial(torch.sparse.mm, matrix, *others, "sum"))
    return calls


def _scipy(_: str, problem: Problem) -> list[Call]:
    left, right = problem.operands
    return [lambda: left @ right]


def _mkl(_: str, problem: Problem) -> list[Call]:
    # The wheel puts the library where the system's loader does not look.
    library = next(path for path in metadata.files("mkl") if "libmkl_rt.so" in path.name)
    os.environ.setdefault("MKL_RT", str(library.locate()))
    import sparse_dot_mkl

    sparse_dot_mkl.mkl_set_num_threads(torch.get_num_threads())
    return [functools.partial(sparse_dot_mkl.dot_product_mkl, *problem.operands)]


def _optimize(_: str, problem: Problem) -> list[Call]:
    operands = tuple(map(to_torch, problem.operands))
    return [functools.partial(ferrule.optimize(problem.function, operands), *operands)]


@dataclass(frozen=True)
class Runner:
    ways: Callable[[str, Problem], list[Call]]  # the fastest is timed
    operations: tuple[str, ...] | None = None  # None is all

    def offers(self, operation: str) -> bool:
        return self.operations is None or operation in self.operations


RUNNERS = {
    "eager": Runner(_eager),
    "scipy": Runner(_scipy, ("SpMV", "SpMM", "SpGEMM")),
    "mkl": Runner(_mkl, ("SpMV", "SpMM", "SpGEMM")),
    "optimize": Runner(_optimize),
}


@dataclass(frozen=True)
class Entrance:
    """What a runner's first call on a row showed."""

    difference: float
    bytes_moved: int
    peak_bytes: int
    seconds: float


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024


def _observe(call: Call) -> tuple[Any, int, float]:
    """The result, by how many bytes the process grew at most, and the seconds."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    return result, _resident("VmHWM") - before, seconds


def warm_up_capture() -> None:
    """Done in the parent, it spares each of Ferrule's workers several seconds of imports."""
    ferrule.optimize(torch.neg, (torch.ones(2),))


class SparseContestant:
    def __init__(self, name: str, problems: dict[tuple[str, str], Problem]) -> None:
        self._name, self._problems = name, problems

    def enter(self, operation: str, family: str, threads: int) -> Entrance:
        torch.set_num_threads(threads)
        problem = self._problems[operation, family]
        self._call = None
        gc.collect()
        ways = RUNNERS[self._name].ways(operation, problem)
        self._call = _fastest(ways) if len(ways) > 1 else ways[0]
        result, growth, seconds = _observe(self._call)
        result = from_torch(result)
        error = problem.difference(result)
        if not error <= TOLERANCE:
            raise WrongResult(f"differs from the reference by {error:.1e}")
        if self._name == "optimize" and not getattr(result, "has_canonical_format", True):
            raise WrongResult("the columns are not sorted and distinct")
        gc.freeze()
        peak = growth + sum(map(bytes_of, problem.operands))
        return Entrance(error, problem.bytes_moved(result), peak, seconds)

    def take_turn(self) -> float:
        return seconds_per_call(self._call, TURN_SECONDS)


def _fastest(ways: list[Call]) -> Call:
    """Eager lacks some operators for some layouts. If it lacks them all, the first way fails."""

    def seconds(call: Call) -> float:
        try:
            return min(seconds_per_call(call, TURN_SECONDS) for _ in range(2))
        except RuntimeError:
            return float("inf")

    return min(ways, key=seconds)
