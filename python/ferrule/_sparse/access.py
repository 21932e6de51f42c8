"""What a model may ask of a sparse tensor: its arrays and its type, with eager's errors."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from ferrule._compat_measured import assume
from ferrule._compat_operators import aten
from ferrule._sparse.form import BY_COLUMNS, BY_ROWS, LAYOUTS
from ferrule._sparse.primitives import current_recorder
from ferrule._sparse.table import RULES, rule
from ferrule._sparse.traced import Traced

_COO = (torch.sparse_coo,)
# The layouts that have each array, and its place.
_ARRAYS = {
    "values": (LAYOUTS, -1),
    "_values": (_COO, -1),
    "indices": (_COO, 0),
    "_indices": (_COO, 0),
    "crow_indices": (BY_ROWS, 0),
    "col_indices": (BY_ROWS, 1),
    "ccol_indices": (BY_COLUMNS, 0),
    "row_indices": (BY_COLUMNS, 1),
}


def expect_layout(name: str, tensor: torch.Tensor, layouts: Collection[torch.layout]) -> None:
    if tensor.layout not in layouts:
        wanted = " or ".join(map(str, layouts))
        raise RuntimeError(f"{name} expected the layout {wanted}, but got {tensor.layout}")


def _array(name: str, tensor: Traced) -> torch.Tensor:
    layouts, place = _ARRAYS[name]
    expect_layout(name, tensor, layouts)
    if not tensor.form.coalesced and not name.startswith("_"):
        raise RuntimeError(f"Cannot get {name} on an uncoalesced tensor; call coalesce() first")
    current_recorder().exposes_counts = True
    return aten.alias.default(tensor.arrays[place])  # type: ignore[no-any-return]


for _name in _ARRAYS:
    RULES[_name] = functools.partial(_array, _name)
    RULES[f"{_name}_copy"] = lambda tensor, name=_name: _array(name, tensor).clone()


@rule("_nnz")
def _nnz(tensor: Traced) -> Any:
    current_recorder().exposes_counts = True
    return tensor.count


@rule("is_coalesced")
def _is_coalesced(tensor: Traced) -> bool:
    expect_layout("is_coalesced", tensor, _COO)
    current_recorder().exposes_counts |= not tensor.form.coalesced  # it is true below two entries
    return tensor.form.coalesced


@rule("_assert_tensor_metadata")
def _assert_metadata(
    tensor: Traced,
    size: Any = None,
    stride: Any = None,
    dtype: torch.dtype | None = None,
    *,
    device: Any = None,
    layout: torch.layout | None = None,
) -> None:
    fits = dtype in (None, tensor.dtype) and layout in (None, tensor.layout)
    assume(fits and size in (None, list(tensor.shape)), "a tensor is not of the exported type")


def _stand_in(item: Any) -> Any:
    """Promotes as the item does."""
    return item.stored if isinstance(item, Traced) else item


RULES.update(
    sparse_dim=lambda tensor: tensor.form.sparse,
    dense_dim=lambda tensor: tensor.form.dense,
    _dimI=lambda tensor: tensor.form.sparse,
    _dimV=lambda tensor: tensor.form.dense,
    sym_size=lambda tensor, dim=None: tensor.size(dim),
    sym_numel=lambda tensor: tensor.numel(),
    is_same_size=lambda a, b: a.shape == b.shape,
    is_pinned=lambda tensor, device=None: False,
    result_type=lambda a, b: torch.result_type(_stand_in(a), _stand_in(b)),
)
