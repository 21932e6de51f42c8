"""How a sparse tensor is stored, and the way between a real one and its arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
LAYOUTS = (torch.sparse_coo, *BY_ROWS, *BY_COLUMNS)


class Form(NamedTuple):
    """All of a sparse tensor's type but its dtypes and sizes. The axes come in this order."""

    layout: torch.layout
    batch: int  # axes
    sparse: int
    dense: int
    block: tuple[int, ...] = ()  # rows and columns, if the layout is blocked
    coalesced: bool = True  # only COO may not be

    @staticmethod
    def of(tensor: torch.Tensor) -> "Form":
        layout, sparse, dense = tensor.layout, tensor.sparse_dim(), tensor.dense_dim()
        if layout is torch.sparse_coo:
            return Form(layout, 0, sparse, dense, (), tensor.is_coalesced())
        batch = tensor.dim() - sparse - dense
        block = tensor.values().shape[batch + 1 : batch + 3] if layout in BLOCKED else ()
        return Form(layout, batch, sparse, dense, tuple(block))

    @property
    def is_coo(self) -> bool:
        return self.layout is torch.sparse_coo

    def levels(self) -> str:
        """The layout as graph text writes it."""
        first = self.batch
        levels = [f"dense {axis}" for axis in range(first)]
        if self.is_coo:
            levels += ["compressed 0", *(f"singleton {axis}" for axis in range(1, self.sparse))]
        else:
            blocks = [f" / {length}" for length in self.block] or ["", ""]
            outer, inner = (0, 1) if self.layout in BY_ROWS else (1, 0)
            levels.append(f"dense {first + outer}{blocks[outer]}")
            levels.append(f"compressed {first + inner}{blocks[inner]}")
            levels += [f"dense {first + axis}" for axis in range(len(self.block))]
        levels += [f"dense {first + self.sparse + axis}" for axis in range(self.dense)]
        return f"{{{', '.join(levels)}}}" + ("" if self.coalesced else " unordered")


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in LAYOUTS


def arrays_of(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The index arrays and then the values, uncopied."""
    layout = tensor.layout
    if layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if layout in BY_ROWS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def build(form: Form, sizes: Sequence[int], arrays: Sequence[torch.Tensor]) -> torch.Tensor:
    """The inverse of `arrays_of`. Nothing is copied or checked."""
    if form.is_coo:
        return torch.sparse_coo_tensor(
            arrays[0], arrays[1], sizes, check_invariants=False, is_coalesced=form.coalesced
        )
    return torch.sparse_compressed_tensor(
        arrays[0], arrays[1], arrays[2], sizes, layout=form.layout, check_invariants=False
    )
