"""Changes of layout and dtype, and copies."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ferrule._compat_measured import assume
from ferrule._compat_operators import aten
from ferrule._sparse import primitives, storage
from ferrule._sparse.access import expect_layout
from ferrule._sparse.construction import expect_blocks_fit
from ferrule._sparse.form import BLOCKED, LAYOUTS, Form
from ferrule._sparse.primitives import refuse
from ferrule._sparse.table import rule
from ferrule._sparse.traced import Traced


@rule("to_dense", "_to_dense")
def _to_dense(tensor: Traced, dtype: Any = None, masked_grad: bool | None = None) -> Any:
    return storage.densify(tensor).to(dtype or tensor.dtype)


@rule("to_sparse.default", "_to_sparse.default", makes=True)
def _to_sparse(
    tensor: torch.Tensor,
    *,
    layout: torch.layout | None = None,
    blocksize: Sequence[int] | None = None,
    dense_dim: int | None = None,
) -> Traced:
    layout = layout or torch.sparse_coo
    assume(layout in LAYOUTS, f"{layout} is not a sparse layout")
    assume((layout in BLOCKED) == (blocksize is not None), "BSR and BSC alone take a blocksize")
    dense = tensor.form.dense if isinstance(tensor, Traced) else dense_dim or 0
    assume(dense_dim in (None, dense), "a sparse tensor keeps its number of dense dimensions")
    outer = tensor.dim() - dense
    if layout is torch.sparse_coo:
        if tensor.dim() == 0:
            refuse("its result has no sparse dimension")
        form = storage.coo_form(outer, dense)
    else:
        form = Form(layout, outer - 2, 2, dense, tuple(blocksize or ()))
    assume(dense >= 0 and form.batch >= 0 and outer > 0, f"too few dimensions for {layout}")
    expect_blocks_fit(form, tensor.shape)
    if not isinstance(tensor, Traced):
        return primitives.convert(tensor, form, torch.int64)
    if form.is_coo:
        return storage.as_coo(tensor)
    if form == tensor.form:
        return tensor
    if (rows := primitives.as_rows(tensor)).form == form:
        return storage.with_values(rows, rows.stored, tensor.index_dtype)
    result = storage.to_form(tensor, form, tensor.index_dtype)
    if tensor.form == storage.coo_form(2, dense) and layout is torch.sparse_csr:
        # The order stays, and eager shares the values.
        result.arrays = [*result.arrays[:-1], tensor.stored]
    return result


@rule("to_sparse.sparse_dim", "_to_sparse.sparse_dim", makes=True)
def _to_coo(tensor: torch.Tensor, sparse_dim: int) -> Traced:
    return _to_sparse(tensor, dense_dim=tensor.dim() - sparse_dim)


def _to_compressed(layout: torch.layout, tensor: torch.Tensor, *args: Any) -> Traced:
    blocksize, dense_dim = [*([] if layout in BLOCKED else [None]), *args, None][:2]
    return _to_sparse(tensor, layout=layout, blocksize=blocksize, dense_dim=dense_dim)


for _name in ("csr", "csc", "bsr", "bsc"):
    rule(f"to_sparse_{_name}", f"_to_sparse_{_name}", makes=True)(
        functools.partial(_to_compressed, getattr(torch, f"sparse_{_name}"))
    )


@rule("coalesce", "_coalesce")
def _coalesce(tensor: Traced) -> Traced:
    expect_layout("coalesce", tensor, [torch.sparse_coo])
    return storage.coalesce(tensor)


@rule("_coalesced_")
def _mark_coalesced(tensor: Traced, coalesced: bool) -> Traced:
    expect_layout("_coalesced_", tensor, [torch.sparse_coo])
    if coalesced == tensor.form.coalesced:
        return tensor
    marked = storage.flagged(tensor, coalesced)
    marked.origin = marked.origin or "a tensor that the model has marked as coalesced"
    return storage.replace_contents(tensor, marked)


@rule("clone")
def _clone(tensor: Traced, *, memory_format: Any = None) -> Any:
    return _to_copy(tensor, memory_format=memory_format)


@rule("detach", "alias")
def _alias(tensor: Traced) -> Traced:
    return storage.with_values(tensor, tensor.stored, copy=False)


@rule("detach_", "positive", "conj", "resolve_conj", "resolve_neg", "real")
def _itself(tensor: Traced) -> Traced:
    return tensor


@rule("to.dtype_layout")
def _to(
    tensor: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Any = None,
    copy: bool = False,
    memory_format: Any = None,
    **_: Any,
) -> torch.Tensor:
    # Torch's bindings fill in the layout that they see, which is strided.
    assume(layout in (None, torch.strided, tensor.layout), "`to` cannot change a tensor's layout")
    assume(memory_format in (None, torch.preserve_format), "a sparse tensor has no memory format")
    if device is not None and torch.device(device).type != "cpu":
        refuse(f"it makes a tensor on {device}, and only the CPU is supported")
    if dtype in (None, tensor.dtype) and not copy:
        return tensor
    assert isinstance(tensor, Traced)
    return storage.with_values(tensor, tensor.stored.to(dtype or tensor.dtype).clone())


@rule("_to_copy")
def _to_copy(tensor: torch.Tensor, **options: Any) -> Any:
    return _to(tensor, copy=True, **options)


@rule("to.device")
def _to_device(
    tensor: Traced,
    device: Any,
    dtype: torch.dtype,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> torch.Tensor:
    return _to(tensor, device=device, dtype=dtype, copy=copy, memory_format=memory_format)


@rule("to.dtype")
def _to_dtype(tensor: Traced, *args: Any) -> torch.Tensor:
    return _to_device(tensor, None, *args)


@rule("to.other", "type_as")
def _to_other(tensor: torch.Tensor, other: torch.Tensor, *args: Any) -> Any:
    return aten.to.dtype(tensor, other.dtype, *args)


@rule("copy_")
def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Traced:
    if not isinstance(target, Traced) or target.layout != source.layout:
        raise RuntimeError(f"copy_ cannot copy {source.layout} to {target.layout}")
    storage.expect_sizes(source, target.shape, "copy_ needs sparse tensors of one size")
    if target.form.is_coo:
        return storage.replace_contents(target, _to_copy(source, dtype=target.dtype))
    assert isinstance(source, Traced)
    assume(source.form == target.form, "copy_ needs the same blocks and dense dimensions")
    assume(source.count == target.count, "copy_ needs the same number of entries")
    if not storage.same_pattern(target, source):
        storage.replace_contents(target, storage.with_values(source, target.stored))
    target.stored.copy_(source.stored)
    return target
