"""Reductions, in which unstored zeros count, and the softmax over the stored entries.

Where eager has no such reduction, the result is dense unless two sparse axes remain.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ferrule._compat import Size
from ferrule._compat_measured import assume
from ferrule._sparse import primitives, storage
from ferrule._sparse.primitives import refuse
from ferrule._sparse.table import RULES, rule
from ferrule._sparse.traced import Traced

Dims = int | Sequence[int] | None


def _axes(tensor: Traced, dims: Dims) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
    axes = sorted(storage.axis_of(dim, tensor.dim()) for dim in listed)
    assume(len(set(axes)) == len(axes), "a dimension appears twice")
    return axes


def _extent(tensor: Traced, axes: Sequence[int]) -> Size:
    return math.prod(tensor.shape[axis] for axis in axes)


def _fold(
    tensor: Traced, axes: list[int], reduce: str, fewest: int = 2, count: Size | None = None
) -> Any:
    """Over the stored entries. The result is sparse if at least `fewest` sparse axes remain."""
    form, outer = tensor.form, storage.first_dense(tensor)
    if axes[0] >= outer:
        tensor = storage.coalesce(tensor)
        values = tensor.stored
        for axis in reversed([storage.values_axis(tensor, axis) for axis in axes]):
            values = getattr(values, reduce)(axis).to(tensor.dtype)
        return storage.with_values(tensor, values)
    if reduce == "sum" and len(axes) == tensor.dim():
        return tensor.stored.sum().to(tensor.dtype)
    kept = [axis for axis in range(tensor.dim()) if axis not in axes]
    equation = primitives.equation([range(tensor.dim())], kept)
    if sum(form.batch <= axis < outer for axis in kept) < fewest:
        return primitives.contract([tensor], equation, reduce)
    sparse = sum(axis < outer for axis in kept)
    result = storage.coo_form(sparse, len(kept) - sparse)
    return primitives.contract_sparse([tensor], equation, result, reduce=reduce, count=count)


def _keep(result: torch.Tensor, axes: Sequence[int], keepdim: bool) -> torch.Tensor:
    for axis in axes if keepdim else ():
        result = result.unsqueeze(axis)
    return result


def _fold_rows(tensor: Traced, axes: list[int], reduce: str) -> Traced:
    """Eager's reductions of a CSR matrix give one, with the reduced axes kept."""
    result = tensor
    for axis in reversed(axes):
        result = _fold(result, [axis], reduce, fewest=1).unsqueeze(axis)
        result = storage.flagged(result, True)
    return storage.to_form(result, tensor.form, tensor.index_dtype)


def _is_matrix_of_rows(tensor: Traced) -> bool:
    return tensor.layout is torch.sparse_csr and tensor.dim() == 2


def _sum_dtype(tensor: Traced, dtype: torch.dtype | None) -> Any:
    exact = not tensor.is_floating_point() and not tensor.is_complex()
    return tensor.to(dtype or (torch.int64 if exact else tensor.dtype))


def _widen(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


@rule("sum")
def _sum(tensor: Traced, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if tensor.form.is_coo and dim == []:
        return _sum_dtype(tensor, dtype).clone()  # eager sums over no axis
    axes, tensor = _axes(tensor, dim), _sum_dtype(tensor, dtype)
    if keepdim and _is_matrix_of_rows(tensor):
        return _fold_rows(tensor, axes, "sum")
    return _keep(_fold(tensor, axes, "sum", 1 if tensor.form.is_coo else 2), axes, keepdim)


@rule("nansum")
def _nansum(tensor: Traced, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    numbers: Any = tensor.nan_to_num(0.0, math.inf, -math.inf)
    return _sum(numbers, None if dim == [] else dim, keepdim, dtype=dtype)


@rule("_sparse_sum")
def _sparse_sum(tensor: Traced, dim: Dims = None, *, dtype: Any = None) -> Any:
    """Unlike `sum`, it keeps the dtype of integers unless it takes the total."""
    if dim is not None:
        return _sum(tensor, dim, dtype=dtype or tensor.dtype)
    return _sum(tensor if tensor.is_floating_point() else storage.coalesce(tensor), dtype=dtype)


def _stored_of_rows(
    reduce: str, tensor: Traced, dim: Dims, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    assume(keepdim and _is_matrix_of_rows(tensor), "it needs a CSR matrix and keepdim=True")
    return _fold_rows(_sum_dtype(tensor, dtype), _axes(tensor, dim), reduce)


RULES["_sparse_csr_sum"] = functools.partial(_stored_of_rows, "sum")
RULES["_sparse_csr_prod"] = functools.partial(_stored_of_rows, "prod")


@rule("mean")
def _mean(tensor: Traced, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    axes, dtype = _axes(tensor, dim), dtype or tensor.dtype
    assume(dtype.is_floating_point, "mean needs a floating-point dtype")
    total = _fold(_widen(tensor.to(dtype)), axes, "sum")
    return _keep((total / _extent(tensor, axes)).to(dtype), axes, keepdim)


def _with_zeros(reduce: str, tensor: Traced, dim: Dims = None, keepdim: bool = False) -> Any:
    """An extremum or product of the stored entries, and of 0 where any is missing."""
    axes, tensor = _axes(tensor, dim), storage.coalesce(tensor)
    extent = _extent(tensor, axes)
    assume(extent > 0, f"{reduce} of a sparse tensor needs dimensions that are not empty")
    result = _fold(tensor, axes, reduce)
    if axes[0] >= storage.first_dense(tensor):
        return _keep(result, axes, keepdim)
    sparse = isinstance(result, Traced)
    ones = storage.with_values(tensor, torch.ones_like(tensor.stored, dtype=torch.int64))
    counts = _fold(ones, axes, "sum", count=result.count if sparse else None)
    values, counts = (result.stored, counts.stored) if sparse else (result, counts)
    zero = torch.zeros_like(values)
    if reduce != "prod":
        zero = (torch.maximum if reduce == "amax" else torch.minimum)(values, zero)
    values = torch.where(counts < extent, zero, values)
    return _keep(storage.with_values(result, values) if sparse else values, axes, keepdim)


for _name in ("max", "min"):
    RULES[f"a{_name}"] = RULES[f"{_name}.default"] = functools.partial(_with_zeros, f"a{_name}")


@rule("prod")
def _prod(tensor: Traced, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _with_zeros("prod", _sum_dtype(storage.coalesce(tensor), dtype), dim, keepdim)


@rule("count_nonzero")
def _count_nonzero(tensor: Traced, dim: Dims = None) -> Any:
    marks: Any = (tensor != 0).long()
    return _fold(marks, _axes(tensor, dim), "sum")


def _truth_dtype(tensor: Traced) -> torch.dtype:
    return torch.uint8 if tensor.dtype == torch.uint8 else torch.bool


@rule("any")
def _any(tensor: Traced, dim: Dims = None, keepdim: bool = False) -> Any:
    if dim is None and not keepdim:
        return tensor.stored.any()  # as in eager, duplicates do not cancel
    if dim == []:
        return (tensor != 0).to(_truth_dtype(tensor))
    found = _count_nonzero(tensor, dim).bool().to(_truth_dtype(tensor))
    return _keep(found, _axes(tensor, dim), keepdim)


@rule("all")
def _all(tensor: Traced, dim: Dims = None, keepdim: bool = False) -> Any:
    marks: Any = (tensor != 0).to(torch.uint8)
    return (marks if dim == [] else _with_zeros("amin", marks, dim, keepdim)).to(
        _truth_dtype(tensor)
    )


@rule("linalg_vector_norm", "norm", "native_norm")
def _norm(
    tensor: Traced, order: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    axes, dtype, order = _axes(tensor, dim), dtype or tensor.dtype, 2 if order is None else order
    assume(tensor.is_floating_point() and dtype.is_floating_point, "a norm needs real floats")
    magnitudes = _widen(storage.coalesce(tensor).to(dtype)).abs()
    if order < 0 and not (tensor.form.is_coo and len(axes) == tensor.dim()):
        refuse("a negative order does not keep zero; call to_dense() first")
    if order == 0:
        result = _count_nonzero(magnitudes, axes)
    elif math.isinf(order):
        result = _fold(magnitudes, axes, "amax" if order > 0 else "amin")
    else:  # for a negative order, eager too takes the stored entries alone
        result = _fold(magnitudes**order, axes, "sum") ** (1 / order)
    return _keep(result.to(dtype), axes, keepdim)


@rule("dist")
def _distance(a: torch.Tensor, b: torch.Tensor, order: Any = 2) -> Any:
    return torch.linalg.vector_norm(a - b, order)


@rule("frobenius_norm")
def _frobenius_norm(tensor: Traced, dim: Dims, keepdim: bool = False) -> Any:
    return _norm(tensor, 2, dim, keepdim)


@rule("linalg_norm")
def _linalg_norm(
    tensor: Traced, order: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    rank = len(_axes(tensor, dim))
    assume(rank <= 2 or (order is None and dim is None), "a norm takes one or two dimensions")
    if order is None or (rank == 1 and not isinstance(order, str)):
        return _norm(tensor, order, dim, keepdim, dtype)
    return _matrix_norm(tensor, order, dim or (0, 1), keepdim, dtype=dtype)


@rule("linalg_matrix_norm")
def _matrix_norm(
    tensor: Traced, order: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, **options: Any
) -> Any:
    assume(len(dim) == 2, "a matrix norm takes two dimensions")
    if order != "fro":
        refuse("of the matrix norms only 'fro' is supported for sparse tensors")
    return _norm(tensor, 2, dim, keepdim, **options)


def _softmax(log: bool, tensor: Traced, dim: int, dtype: Any = None) -> Traced:
    """An unstored entry counts as minus infinity."""
    assume(dtype is not True, "half_to_float is not supported on the CPU")
    axis, converted = storage.axis_of(dim, tensor.dim()), tensor.to(dtype or tensor.dtype)
    assume(converted.is_floating_point(), "softmax needs a floating-point dtype")
    assert isinstance(converted, Traced)
    tensor = storage.coalesce(storage.as_coo(converted) if axis < tensor.form.batch else converted)
    if axis < storage.first_dense(tensor):
        return storage.with_values(tensor, primitives.softmax(tensor, axis, log))
    dense = torch.log_softmax if log else torch.softmax
    return storage.with_values(tensor, dense(tensor.stored, storage.values_axis(tensor, axis)))


RULES["_sparse_softmax"] = functools.partial(_softmax, False)
RULES["_sparse_log_softmax"] = functools.partial(_softmax, True)


@rule("softmax", "_softmax", "log_softmax", "_log_softmax")
def _dense_softmax(*args: Any) -> None:
    refuse("unstored zeros would count; use torch.sparse.softmax, or call to_dense() first")
