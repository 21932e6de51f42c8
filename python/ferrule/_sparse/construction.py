"""Sparse tensors that the model makes, from arrays or from nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule._compat import Size
from ferrule._compat_measured import assume
from ferrule._compat_operators import aten
from ferrule._sparse import primitives, storage
from ferrule._sparse.form import BLOCKED, BY_ROWS, LAYOUTS, Form
from ferrule._sparse.primitives import current_recorder, refuse
from ferrule._sparse.table import rule
from ferrule._sparse.traced import Traced

_COMPRESSED = {
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
    "bsc": torch.sparse_bsc,
}


def _extent(indices: torch.Tensor) -> Any:
    """One more than the largest, which is 0 if there are none."""
    padded = torch.cat([indices.flatten(), indices.new_full([1], -1)])
    extent = padded.amax().item() + 1
    assume(extent >= 0, "an index is negative")
    return extent


def _enter(form: Form, sizes: Sequence[Size], arrays: Sequence[torch.Tensor]) -> Traced:
    if any(isinstance(array, Traced) for array in arrays):
        raise RuntimeError("the indices and values of a sparse tensor must be dense")
    problem = "the sizes of a sparse tensor and of its indices and values do not agree"
    assume(len(sizes) == form.batch + form.sparse + form.dense, problem)
    for size in sizes:
        assume(size >= 0, "a size is negative")
    expect_blocks_fit(form, sizes)
    shapes = form.array_sizes(sizes, arrays[-1].shape[form.batch])
    for array, shape in zip(arrays, shapes, strict=True):
        storage.expect_sizes(array, shape, problem)
    recorder = current_recorder()
    aliases = list(map(aten.alias.default, arrays))
    return primitives.enter(
        recorder, form, sizes, aliases, f"the tensor built at {recorder.source}"
    )


def expect_blocks_fit(form: Form, sizes: Sequence[Size]) -> None:
    for size, length in zip(sizes[form.batch :], form.block, strict=False):
        assume(length > 0 and size % length == 0, "the blocks do not divide the tensor's size")


@rule("sparse_coo_tensor", "_sparse_coo_tensor_unsafe", makes=True)
def _coo(
    indices: torch.Tensor,
    values: torch.Tensor,
    size: Sequence[Size] | None = None,
    *,
    dtype: torch.dtype | None = None,
    is_coalesced: bool | None = None,
    **_: Any,
) -> Traced:
    assume(indices.dim() == 2, "the indices of a COO tensor must be a matrix")
    assume(indices.dtype == torch.int64, "the indices of a COO tensor must be int64")
    assume(dtype in (None, values.dtype), "the values are not of the stated dtype")
    values = values if values.dim() else values.unsqueeze(0)
    if size is None:
        size = [*map(_extent, indices), *values.shape[1:]]
    if is_coalesced is None:
        is_coalesced = isinstance(values.shape[0], int) and values.shape[0] < 2
    form = storage.coo_form(int(indices.shape[0]), values.dim() - 1, is_coalesced)
    return _enter(form, size, [indices, values])


@rule("_sparse_coo_tensor_with_dims_and_tensors", makes=True)
def _coo_with_dims(
    sparse: int, dense: int, size: Any, indices: torch.Tensor, values: torch.Tensor, **options: Any
) -> Traced:
    result = _coo(indices, values, size, **options)
    assume((sparse, dense) == (result.form.sparse, result.form.dense), "the dimensions disagree")
    return result


@rule("sparse_compressed_tensor", "_sparse_compressed_tensor_unsafe", makes=True)
def _compressed(
    positions: torch.Tensor,
    coordinates: torch.Tensor,
    values: torch.Tensor,
    size: Sequence[Size] | None = None,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout,
    **_: Any,
) -> Traced:
    assume(layout in _COMPRESSED.values(), f"{layout} is not a compressed layout")
    assume(dtype in (None, values.dtype), "the values are not of the stated dtype")
    alike = positions.dtype == coordinates.dtype and positions.dtype in (torch.int32, torch.int64)
    assume(alike, "both arrays of indices must be int32, or both int64")
    batch = positions.dim() - 1
    inner = batch + (3 if layout in BLOCKED else 1)
    assume(batch >= 0 and values.dim() >= inner, "the indices or values have too few dimensions")
    block = tuple(map(int, values.shape[batch + 1 : inner]))
    if size is None:
        lines = [positions.shape[-1] - 1, _extent(coordinates)][:: 1 if layout in BY_ROWS else -1]
        matrix = [count * length for count, length in zip(lines, block or (1, 1), strict=True)]
        size = [*positions.shape[:-1], *matrix, *values.shape[inner:]]
    form = Form(layout, batch, 2, values.dim() - inner, block)
    return _enter(form, size, [positions, coordinates, values])


def _named_compressed(own: torch.layout, *args: Any, layout: Any = None, **options: Any) -> Traced:
    assume(layout in (None, own), f"the layout must be {own}")
    return _compressed(*args, layout=own, **options)


for _name, _layout in _COMPRESSED.items():
    rule(f"sparse_{_name}_tensor", f"_sparse_{_name}_tensor_unsafe", makes=True)(
        functools.partial(_named_compressed, _layout)
    )


def without_entries(
    form: Form, sizes: Sequence[Size], dtype: torch.dtype | None, index_dtype: torch.dtype
) -> Traced:
    if form.sparse == 0:
        refuse("its result has no sparse dimension")
    *indices, values = form.array_sizes(sizes, 0)
    arrays = [torch.zeros(shape, dtype=index_dtype) for shape in indices]
    arrays.append(torch.zeros(values, dtype=dtype))
    return Traced(form._replace(coalesced=True), sizes, arrays, None)


@rule("zeros", "empty")
@rule("sparse_coo_tensor.size", makes=True)
def _zeros(size: Sequence[Size], *, dtype: Any = None, layout: Any = None, **_: Any) -> Traced:
    if layout in (None, torch.sparse_coo):
        return without_entries(storage.coo_form(len(size)), size, dtype, torch.int64)
    assume(layout not in BLOCKED and len(size) >= 2, "only CSR and CSC matrices can be made so")
    return without_entries(Form(layout, len(size) - 2, 2, 0), size, dtype, torch.int64)


@rule("new_zeros", "new_empty")
def _new_zeros(
    tensor: torch.Tensor, size: Any, *, dtype: Any = None, layout: Any = None, **_: Any
) -> torch.Tensor:
    return torch.zeros(size, dtype=dtype or tensor.dtype, layout=layout or tensor.layout)


@rule("zeros_like")
def _zeros_like(tensor: torch.Tensor, *, dtype: Any = None, layout: Any = None, **_: Any) -> Any:
    if not isinstance(tensor, Traced) or layout not in (None, tensor.layout):
        return _new_zeros(tensor, tensor.shape, dtype=dtype, layout=layout)
    return without_entries(tensor.form, tensor.shape, dtype or tensor.dtype, tensor.index_dtype)


@rule("empty_like")
def _empty_like(tensor: torch.Tensor, *, layout: Any = None, **options: Any) -> Any:
    if tensor.layout in _COMPRESSED.values() and layout in (None, tensor.layout):
        return _full_like(tensor, 0, **options)
    return _zeros_like(tensor, layout=layout, **options)


@rule("full_like")
def _full_like(tensor: Any, value: Any, *, dtype: Any = None, layout: Any = None, **_: Any) -> Any:
    """Eager fills only the entries of a compressed tensor."""
    if layout is torch.strided:
        return torch.full(tensor.shape, value, dtype=dtype or tensor.dtype)
    if tensor.layout not in _COMPRESSED.values() or layout not in (None, tensor.layout):
        refuse("its result would have no zeros; pass layout=torch.strided")
    return storage.with_values(tensor, torch.full_like(tensor.stored, value, dtype=dtype))


@rule("ones_like")
def _ones_like(tensor: torch.Tensor, **options: Any) -> Any:
    return _full_like(tensor, 1, **options)


@rule("fill_.Scalar")
def _fill(tensor: Traced, value: Any) -> Traced:
    if tensor.form.is_coo:
        refuse("its result would have no zeros; call to_dense() first")
    tensor.stored.fill_(value)
    return tensor


@rule("zero_")
def _zero(tensor: Traced) -> Traced:
    return storage.replace_contents(tensor, _zeros_like(tensor))


# Torch's Python bindings would fix each size at the example's, so these go to its operators.


def _options(dtype: Any = None, device: Any = None, **others: Any) -> dict[str, Any]:
    """Gradients are not taken, and the invariants are always checked."""
    kept: dict[str, Any] = {
        name: others[name] for name in ("layout", "is_coalesced") if name in others
    }
    return {"dtype": dtype, "device": device and torch.device(device), **kept}


def _python_coo(indices: Any = None, values: Any = None, size: Any = None, **given: Any) -> Any:
    options = {**_options(**given), "layout": torch.sparse_coo}
    if values is None:
        return aten.zeros.default(size if indices is None else indices, **options)
    indices = torch.as_tensor(indices, dtype=torch.int64)
    values = torch.as_tensor(values, dtype=options["dtype"])
    if size is None:
        return aten.sparse_coo_tensor.indices(indices, values, **options)
    return aten._sparse_coo_tensor_unsafe.default(indices, values, size, **options)


def _python_compressed(layout: torch.layout | None, /, *args: Any, **given: Any) -> Any:
    names = (
        *("compressed_indices", "crow_indices", "ccol_indices"),
        *("plain_indices", "col_indices", "row_indices", "values", "size"),
    )
    positions, coordinates, values, *size = *args, *(given[x] for x in names if x in given)
    options = _options(**given)
    options["layout"] = options.get("layout") or layout
    assume(layout in (None, options["layout"]), f"the layout must be {layout}")
    assume(options["layout"] in LAYOUTS, "a compressed layout must be given")
    arrays = [*map(torch.as_tensor, (positions, coordinates))]
    arrays.append(torch.as_tensor(values, dtype=options["dtype"]))
    if size and size[0] is not None:
        return aten.sparse_compressed_tensor.comp_plain_value_size(*arrays, *size, **options)
    return aten.sparse_compressed_tensor.comp_plain_value(*arrays, **options)


PYTHON_CONSTRUCTORS: dict[Any, Callable[..., Any]] = {
    torch.sparse_coo_tensor: _python_coo,
    torch.sparse_compressed_tensor: functools.partial(_python_compressed, None),
    **{
        getattr(torch, f"sparse_{name}_tensor"): functools.partial(_python_compressed, layout)
        for name, layout in _COMPRESSED.items()
    },
}
