"""The same tensor in other arrays: what the families of rules share."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ferrule._compat import Size
from ferrule._compat_measured import assume, holds
from ferrule._sparse import primitives
from ferrule._sparse.form import BY_ROWS, Form
from ferrule._sparse.primitives import refuse
from ferrule._sparse.traced import Traced


def coo_form(sparse: int, dense: int = 0, coalesced: bool = True) -> Form:
    return Form(torch.sparse_coo, 0, sparse, dense, (), coalesced)


def unblocked(form: Form) -> Form:
    if not form.block:
        return form
    layout = torch.sparse_csr if form.layout in BY_ROWS else torch.sparse_csc
    return form._replace(layout=layout, block=())


def axis_of(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for a tensor of {rank} dimensions")
    return dim % rank


def first_dense(tensor: Traced) -> int:
    return tensor.form.batch + tensor.form.sparse


def values_axis(tensor: Traced, axis: int) -> int:
    """Where a dense axis lies in the values."""
    return axis - tensor.dim() + tensor.stored.dim()


def with_values(
    tensor: Traced, values: torch.Tensor, index_dtype: torch.dtype | None = None, copy: bool = True
) -> Traced:
    """The same pattern, with the dense axes that these values have."""
    form = tensor.form
    dense = values.shape[form.batch + 1 + len(form.block) :]
    indices = [x.to(index_dtype or x.dtype) for x in tensor.arrays[:-1]]
    indices = [x.clone() for x in indices] if copy else indices
    sizes = [*tensor.shape[: first_dense(tensor)], *dense]
    form = form._replace(dense=len(dense))
    result = Traced(form, sizes, [*indices, values], primitives.origin_of(tensor))
    if not primitives.indices_are_written(tensor):
        result.pattern, result.rows = tensor.pattern, primitives.rows_of(tensor)
    return result


def same_pattern(a: Traced, b: Traced) -> bool:
    return a is b or (
        a.pattern is b.pattern
        and a.form == b.form
        and not any(map(primitives.indices_are_written, (a, b)))
    )


def coo(
    source: Traced,
    sizes: Sequence[Size],
    indices: torch.Tensor,
    values: torch.Tensor,
    coalesced: bool = False,
) -> Traced:
    """A tensor whose indices are worked out from those of the source."""
    origin = primitives.origin_of(source)
    # Eager's own products leave the columns of a row unsorted.
    in_order = coalesced and not (origin and source.rows is not None)
    form = coo_form(len(sizes) - values.dim() + 1, values.dim() - 1, in_order)
    result = Traced(form, sizes, [indices, values], origin)
    return coalesce(result) if coalesced else result


def flagged(tensor: Traced, coalesced: bool) -> Traced:
    """Eager marks some sorted results as uncoalesced."""
    if not tensor.form.is_coo or tensor.form.coalesced == coalesced:
        return tensor
    return coo(tensor, tensor.shape, tensor.arrays[0], tensor.stored, coalesced)


def coalesce(tensor: Traced) -> Traced:
    if tensor.form.coalesced:
        return tensor
    return primitives.convert(tensor, tensor.form._replace(coalesced=True), torch.int64)


def as_coo(tensor: Traced) -> Traced:
    """The entries keep their order and, as in eager, the values their memory."""
    form, outer = tensor.form, first_dense(tensor)
    if form.is_coo:
        return tensor
    count = math.prod([*tensor.shape[: form.batch], tensor.count, *form.block])
    found = primitives.convert(tensor, coo_form(outer, form.dense, False), torch.int64, count)
    values = tensor.stored.flatten(0, form.batch + len(form.block))
    listed = found.form._replace(coalesced=form.layout is torch.sparse_csr)
    result = Traced(listed, tensor.shape, [found.arrays[0], values], primitives.origin_of(tensor))
    result.rows = primitives.rows_of(tensor)
    return result


def with_dense_axes(tensor: Traced, dense: int) -> Traced:
    """Turns the dense axes beyond that number into sparse ones, which have every index."""
    while tensor.form.dense > dense:
        tensor = as_coo(tensor)
        indices, values = tensor.arrays
        rows = [row.unsqueeze(1) for row in indices] + [torch.arange(values.shape[1])]
        grid = torch.stack([row.expand(values.shape[:2]) for row in rows]).flatten(1)
        tensor = coo(tensor, tensor.shape, grid, values.flatten(0, 1), tensor.form.coalesced)
    return tensor


def to_form(tensor: Traced, form: Form, index_dtype: torch.dtype) -> Traced:
    """It may share memory with its operand."""
    tensor = with_dense_axes(tensor, form.dense)
    old = tensor.form
    if form.is_coo:
        return coalesce(as_coo(tensor)) if form.coalesced else flagged(as_coo(tensor), False)
    if old == form:
        return with_values(tensor, tensor.stored, index_dtype, copy=False)
    count = None
    if old.coalesced and old.batch == form.batch and form.block in ((), old.block):
        count = tensor.count * (1 if form.block else math.prod(old.block))
    return primitives.convert(tensor, form, index_dtype, count)


def form_after(tensor: Traced) -> Form:
    """The layout of a result with another pattern. Matrices of a batch could differ in count."""
    if tensor.form.batch or tensor.form.is_coo:
        return coo_form(first_dense(tensor), tensor.form.dense)
    return unblocked(tensor.form)


def restore(result: Traced, source: Traced) -> Traced:
    """For work on the source that was done in COO."""
    form = form_after(source)
    if form.is_coo or (result.form.sparse, result.form.dense) != (form.sparse, form.dense):
        return result
    return to_form(result, form, source.index_dtype)


def common_sizes(shapes: Sequence[Sequence[Size]]) -> list[Size]:
    sizes: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if holds(sizes[axis] == 1):
                sizes[axis] = size
            elif not holds(size == 1):
                assume(size == sizes[axis], "the sizes of the operands cannot be broadcast")
    return sizes


def has_sizes(tensor: torch.Tensor, sizes: Sequence[Size]) -> bool:
    """For sizes to which it can be broadcast."""
    pairs = zip(tensor.shape, sizes, strict=False)
    return tensor.dim() == len(sizes) and not any(stretches(*pair) for pair in pairs)


def stretches(size: Size, wanted: Size) -> bool:
    return holds(size == 1) and not holds(wanted == 1)


def expect_sizes(tensor: torch.Tensor, sizes: Sequence[Size], problem: str) -> None:
    assume(tensor.dim() == len(sizes), problem)
    for size, wanted in zip(tensor.shape, sizes, strict=True):
        assume(size == wanted, problem)


def broadcast(tensor: Traced, sizes: Sequence[Size]) -> Traced:
    """New axes are a batch, or for COO sparse axes."""
    if has_sizes(tensor, sizes):
        return tensor
    form, added = tensor.form, len(sizes) - tensor.dim()
    start, end = added + form.batch, added + first_dense(tensor)
    old = [*[1] * added, *tensor.shape]
    stretched = [axis for axis in range(end) if stretches(old[axis], sizes[axis])]
    if not form.is_coo and all(axis < start for axis in stretched):
        form = form._replace(batch=start)
        shapes = form.array_sizes(sizes, tensor.count)
        arrays = [x.expand(shape) for x, shape in zip(tensor.arrays, shapes, strict=True)]
        return Traced(form, sizes, arrays, primitives.origin_of(tensor))
    source = as_coo(tensor)
    indices, values = source.arrays
    rows = [*[torch.zeros_like(indices[0])] * added, *indices]
    values = values.expand(values.shape[0], *sizes[end:])
    for axis in reversed(stretched):
        grid = sizes[axis], values.shape[0]
        rows[axis] = torch.arange(sizes[axis]).unsqueeze(1)
        rows = [row.expand(grid).flatten() for row in rows]
        values = values.expand(sizes[axis], *values.shape).flatten(0, 1)
    coalesced = source.form.coalesced and all(axis < added for axis in stretched)
    return restore(coo(source, sizes, torch.stack(rows), values, coalesced), tensor)


def is_replaceable(tensor: Traced) -> bool:
    return tensor.home is primitives.current_recorder().region and not tensor.is_view


def replace_contents(target: Traced, contents: Traced) -> Traced:
    """A write that changes which entries there are."""
    if not is_replaceable(target):
        what = "a view, or a tensor that has slices" if target.is_view else "a tensor from outside"
        refuse(f"it changes which entries are stored in {what}; write to a clone")
    target.form, target.arrays = contents.form, contents.arrays
    target.origin, target.pattern, target.rows = contents.origin, contents.pattern, contents.rows
    return target


def densify(tensor: Any) -> Any:
    if not isinstance(tensor, Traced):
        return tensor
    axes = range(tensor.dim())
    return primitives.contract([tensor], primitives.equation([axes], axes))
