"""Transposes, and operators that choose, repeat or join entries."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule._compat import Size
from ferrule._compat_measured import assume, holds
from ferrule._compat_operators import aten
from ferrule._measuring import from_start
from ferrule._sparse import primitives, storage
from ferrule._sparse.form import Form
from ferrule._sparse.primitives import refuse
from ferrule._sparse.storage import axis_of, first_dense, values_axis
from ferrule._sparse.table import RULES, Rule, rule
from ferrule._sparse.traced import Traced

_TRANSPOSED = {
    torch.sparse_csr: torch.sparse_csc,
    torch.sparse_csc: torch.sparse_csr,
    torch.sparse_bsr: torch.sparse_bsc,
    torch.sparse_bsc: torch.sparse_bsr,
}


@rule("permute")
def _permute(tensor: Traced, dims: Sequence[int]) -> Traced:
    order = [axis_of(dim, tensor.dim()) for dim in dims]
    assume(sorted(order) == list(range(tensor.dim())), "permute needs each dimension once")
    sizes = [tensor.shape[axis] for axis in order]
    form, outer = tensor.form, first_dense(tensor)
    while max(order[:outer]) >= outer:  # a dense axis goes among the others
        outer += 1
    tensor = storage.with_dense_axes(tensor, tensor.dim() - outer)
    dense = [values_axis(tensor, axis) for axis in order[outer:]]
    batch = order[: form.batch]
    if tensor.form.is_coo or sorted(batch) != list(range(form.batch)):
        tensor = storage.as_coo(tensor)
        indices, values = tensor.arrays
        values = values.permute(0, *(axis - outer + 1 for axis in order[outer:]))
        if order[:outer] == list(range(outer)):
            return storage.with_values(tensor, values)
        moved = torch.stack([indices[axis] for axis in order[:outer]])
        return storage.coo(tensor, sizes, moved, values)
    block = list(range(form.batch + 1, form.batch + 1 + len(form.block)))
    if order[form.batch] != form.batch:
        form, block = form._replace(layout=_TRANSPOSED[form.layout]), block[::-1]
        form = form._replace(block=form.block[::-1])
    arrays = [x.permute(*batch, form.batch) for x in tensor.arrays[:-1]]
    arrays.append(tensor.stored.permute(*batch, form.batch, *block, *dense))
    result = Traced(form, sizes, arrays, primitives.origin_of(tensor))
    result.is_view = True
    return result


@rule("transpose.int", "swapaxes", "swapdims")
def _transpose(tensor: Traced, first: int, second: int) -> Traced:
    """Eager copies a COO tensor, and any whose two axes are the same."""
    order = list(range(tensor.dim()))
    first, second = axis_of(first, tensor.dim()), axis_of(second, tensor.dim())
    order[first], order[second] = second, first
    result: Any = _permute(tensor, order)
    return result.clone() if tensor.form.is_coo or first == second else result  # type: ignore[no-any-return]


@rule("movedim", "moveaxis")
def _move(tensor: Traced, source: Any, destination: Any) -> Traced:
    def axes(dims: Any) -> list[int]:
        return [axis_of(dim, tensor.dim()) for dim in ([dims] if isinstance(dims, int) else dims)]

    moved = dict(zip(axes(destination), axes(source), strict=True))
    assume(len(moved) == len(axes(source)), "a dimension appears twice")
    others = (axis for axis in range(tensor.dim()) if axis not in moved.values())
    return _permute(tensor, [moved[x] if x in moved else next(others) for x in range(tensor.dim())])


@rule("t")
def _t(tensor: Traced) -> Traced:
    assume(tensor.dim() <= 2, "t() expects at most two dimensions")
    return _transpose(tensor, 0, -1)


@rule("numpy_T")
def _reversed(tensor: Traced) -> Traced:
    return _permute(tensor, range(tensor.dim())[::-1])


@rule("mT")
def _matrix_transpose(tensor: Traced) -> Traced:
    return _transpose(tensor, -2, -1)


@rule("mH", "adjoint")
def _adjoint(tensor: Traced) -> torch.Tensor:
    return _matrix_transpose(tensor).conj()


@rule("matrix_H")
def _matrix_adjoint(tensor: Traced) -> torch.Tensor:
    assume(tensor.dim() == 2, "H needs a matrix")
    return _adjoint(tensor)


def _along_arrays(
    tensor: Traced, axis: int, change: Callable[[torch.Tensor, int], torch.Tensor]
) -> Traced:
    """For an axis of the batch or a dense one, which the arrays have too."""
    if axis >= first_dense(tensor):
        values = change(tensor.stored, values_axis(tensor, axis))
        return storage.with_values(tensor, values, copy=False)
    arrays = [change(array, axis) for array in tensor.arrays]
    batch = arrays[0].shape[:-1]
    form, sizes = tensor.form._replace(batch=len(batch)), tensor.shape[tensor.form.batch :]
    return Traced(form, [*batch, *sizes], arrays, primitives.origin_of(tensor))


def _is_sparse_axis(tensor: Traced, axis: int) -> bool:
    return tensor.form.batch <= axis < first_dense(tensor)


def _resized(sizes: Sequence[Size], axis: int, *new: Size) -> list[Size]:
    return [*sizes[:axis], *new, *sizes[axis + 1 :]]


@rule("unsqueeze")
def _unsqueeze(tensor: Traced, dim: int) -> Traced:
    axis, form = axis_of(dim, tensor.dim() + 1), tensor.form
    if axis > first_dense(tensor) or (not form.is_coo and axis != form.batch + 1):
        return storage.flagged(_along_arrays(tensor, axis, torch.unsqueeze), False)
    tensor = storage.as_coo(tensor)
    rows = list(tensor.arrays[0])
    rows.insert(axis, torch.zeros_like(rows[0]))
    sizes = [*tensor.shape[:axis], 1, *tensor.shape[axis:]]
    return storage.coo(tensor, sizes, torch.stack(rows), tensor.stored)


@rule("_sparse_broadcast_to", "broadcast_to", "expand")
def _expand(tensor: Traced, size: Sequence[Size], *, implicit: bool = False) -> Traced:
    old = [*[1] * (len(size) - tensor.dim()), *tensor.shape]
    assume(len(old) == len(size), "expand cannot drop dimensions")
    sizes = [own if holds(new == -1) else new for own, new in zip(old, size, strict=True)]
    for own, new in zip(old, sizes, strict=True):
        assume(new >= 0 if holds(own == 1) else new == own, "only a size of 1 can be expanded")
    return storage.flagged(storage.broadcast(tensor, sizes), False)


def _chosen(
    tensor: Traced, sizes: Sequence[Size], rows: Sequence[torch.Tensor], mask: Any, coalesced: bool
) -> Traced:
    places = mask.nonzero().squeeze(1)
    indices = torch.stack([row.index_select(0, places) for row in rows])
    return storage.coo(tensor, sizes, indices, tensor.stored.index_select(0, places), coalesced)


def _position(position: Size, size: Size) -> Any:
    return position + size if holds(position < 0) else from_start(position, size)


def _as_view(function: Rule) -> Rule:
    """Part of a sparse axis is a copy here, which a write could tell from a view."""

    def view(tensor: Traced, *args: Any) -> Any:
        result, recorder = function(tensor, *args), primitives.current_recorder()
        pair = [tensor.stored, result.stored if isinstance(result, Traced) else result]
        if len({recorder.value(values).root for values in pair}) == 2:
            recorder.forbid_writes(pair, "it would write through a slice of a sparse tensor")
            tensor.is_view = True
        if isinstance(result, Traced):
            result.is_view = True
        return result

    return view


def _select(tensor: Traced, dim: int, index: Size) -> torch.Tensor:
    axis, form = axis_of(dim, tensor.dim()), tensor.form
    assume(index >= -tensor.shape[axis], "the index is out of range")
    assume(index < tensor.shape[axis], "the index is out of range")
    index = _position(index, tensor.shape[axis])
    if not _is_sparse_axis(tensor, axis):
        return storage.flagged(_along_arrays(tensor, axis, lambda x, a: x.select(a, index)), False)
    tensor = storage.as_coo(tensor)
    rows = list(tensor.arrays[0])
    mask = rows.pop(axis) == index
    if rows:
        chosen = _chosen(tensor, _resized(tensor.shape, axis), rows, mask, False)
        return chosen if form.is_coo else storage.coalesce(chosen)
    mask = mask[(slice(None), *[None] * form.dense)]
    return torch.where(mask, tensor.stored, tensor.stored.new_zeros(())).sum(0).to(tensor.dtype)


def _slice(
    tensor: Traced, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Traced:
    axis = axis_of(dim, tensor.dim())
    assume(step > 0, "the step of a slice must be positive")
    if not _is_sparse_axis(tensor, axis):
        slice_array = aten.slice.Tensor
        return _along_arrays(tensor, axis, lambda x, a: slice_array(x, a, start, end, step))
    size, start = tensor.shape[axis], 0 if start is None else start
    to_the_end = end is None or (isinstance(end, int) and end >= 2**62)
    if holds(start == 0) and to_the_end and step == 1:
        return storage.with_values(tensor, tensor.stored, copy=False)
    length = aten.slice.Tensor(torch.empty(size), 0, start, end, step).shape[0]
    source = storage.as_coo(tensor)
    rows = list(source.arrays[0])
    offsets = rows[axis] - torch.sym_max(_position(start, size), 0)
    rows[axis] = offsets // step
    mask = (offsets >= 0) & (offsets % step == 0) & (rows[axis] < length)
    sizes = _resized(tensor.shape, axis, length)
    return storage.restore(_chosen(source, sizes, rows, mask, source.form.coalesced), tensor)


def _narrow(tensor: Traced, dim: int, start: Size, length: Size) -> torch.Tensor:
    size = tensor.shape[axis_of(dim, tensor.dim())]
    assume(start >= -size, "the range is outside the tensor")
    start = _position(start, size)
    for condition in (length >= 0, start + length <= size):
        assume(condition, "the range is outside the tensor")
    return _slice(tensor, dim, start, start + length)


@rule("select.int")
def _select_view(tensor: Traced, *args: Any) -> Any:
    """Eager copies from COO too."""
    return (_select if tensor.form.is_coo else _as_view(_select))(tensor, *args)


@rule("unbind.int")
def _unbind(tensor: Traced, dim: int = 0) -> list[torch.Tensor]:
    return [tensor.select(dim, index) for index in range(tensor.size(dim))]


RULES["expand_as"] = lambda tensor, other: tensor.expand(other.shape)
RULES["select_copy"] = lambda *args: _select(*args).clone()
RULES["slice"] = _as_view(_slice)
RULES["narrow.default"] = _as_view(_narrow)
RULES["narrow_copy"] = lambda *args: _narrow(*args).clone()


@rule("index_select")
def _index_select(tensor: Any, dim: int, index: torch.Tensor) -> torch.Tensor:
    if isinstance(index, Traced):
        refuse("its index is sparse")
    axis = axis_of(dim, tensor.dim())
    is_vector = index.dim() == 1 and index.dtype in (torch.int32, torch.int64)
    assume(is_vector, "the index must be a vector of integers")
    size, count = tensor.shape[axis], index.shape[0]
    index = torch.where(index < 0, index + size, index).long()
    if not _is_sparse_axis(tensor, axis):
        result = _along_arrays(tensor, axis, lambda x, a: x.index_select(a, index))
        return storage.flagged(result, False).clone()
    # An index may repeat, so this is a product with a matrix that has one entry in each row.
    checked = torch.arange(size).index_select(0, index)
    arrays = [torch.arange(count + 1), checked, torch.ones(count, dtype=tensor.dtype)]
    choice = Traced(Form(torch.sparse_csr, 0, 2, 0), [count, size], arrays, None)
    labels = range(tensor.dim())
    equation = primitives.equation([[-1, axis], labels], _resized(labels, axis, -1))
    form = storage.form_after(tensor)
    result = primitives.contract_sparse([choice, tensor], equation, form, tensor.index_dtype)
    return storage.flagged(result, False)


@rule("index.Tensor")
def _index(tensor: torch.Tensor, indices: Sequence[Any]) -> torch.Tensor:
    *skipped, index = indices
    if any(x is not None for x in skipped) or index.dim() != 1 or index.dtype != torch.int64:
        refuse("a sparse tensor takes only one vector of int64 as an index; call to_dense() first")
    return _index_select(tensor, len(skipped), index)


@rule("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Any], dim: int = 0) -> Traced:
    assume(all(isinstance(x, Traced) for x in tensors), "cat needs all tensors sparse, or none")
    first = tensors[0]
    axis, dense = axis_of(dim, first.dim()), min(x.form.dense for x in tensors)
    for tensor in tensors:
        sizes = _resized(first.shape, axis, tensor.shape[axis_of(dim, tensor.dim())])
        storage.expect_sizes(tensor, sizes, "the tensors differ in another dimension than dim")
    parts = [storage.as_coo(storage.with_dense_axes(x, dense)) for x in tensors]
    total = sum(x.shape[axis] for x in parts)
    indices, values, start = [], [], 0
    for part in parts:
        rows, stored, end = list(part.arrays[0]), part.stored, start + part.shape[axis]
        if axis < len(rows):
            rows[axis] = rows[axis] + start
        else:
            padding = [*[0, 0] * (part.dim() - 1 - axis), start, total - end]
            stored = torch.nn.functional.pad(stored, padding)
        indices.append(torch.stack(rows))
        values.append(stored)
        start = end
    source = next((x for x in parts if x.origin), parts[0])
    sizes = _resized(first.shape, axis, total)
    joined = storage.coo(source, sizes, torch.cat(indices, 1), torch.cat(values))
    return storage.restore(joined, first)


@rule("stack")
def _stack(tensors: Sequence[torch.Tensor], dim: int = 0) -> Traced:
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


@rule("hstack")
def _hstack(tensors: Sequence[torch.Tensor]) -> Traced:
    return _cat(tensors, 0 if tensors[0].dim() == 1 else 1)


@rule("vstack", "row_stack")
def _vstack(tensors: Sequence[torch.Tensor]) -> Traced:
    return _cat([x.unsqueeze(0) if x.dim() == 1 else x for x in tensors])


@rule("dstack")
def _dstack(tensors: Sequence[torch.Tensor]) -> Traced:
    matrices = [x.unsqueeze(0) if x.dim() == 1 else x for x in tensors]
    return _cat([x.unsqueeze(2) if x.dim() == 2 else x for x in matrices], 2)
