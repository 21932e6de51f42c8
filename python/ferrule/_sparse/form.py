"""How a sparse tensor is stored, and the way between a real one and its arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
LAYOUTS = (torch.sparse_coo, *BY_ROWS, *BY_COLUMNS)
_Tensor = torch.Tensor
_CPU = torch.device("cpu")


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

    def array_sizes(self, sizes: Sequence[Any], count: Any) -> list[list[Any]]:
        """For a tensor of these sizes with `count` entries in each matrix."""
        batch, dense = sizes[: self.batch], sizes[self.batch + self.sparse :]
        values = [*batch, count, *self.block, *dense]
        if self.is_coo:
            return [[self.sparse, count], values]
        outer = 0 if self.layout in BY_ROWS else 1
        lines = sizes[self.batch + outer] // (self.block or (1, 1))[outer]
        return [[*batch, lines + 1], [*batch, count], values]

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


def accessors(layout: torch.layout) -> tuple[Callable[[torch.Tensor], torch.Tensor], ...]:
    """The methods that give the index arrays and then the values, uncopied."""
    if layout is torch.sparse_coo:
        return _Tensor._indices, _Tensor._values
    if layout in BY_ROWS:
        return _Tensor.crow_indices, _Tensor.col_indices, _Tensor.values
    return _Tensor.ccol_indices, _Tensor.row_indices, _Tensor.values


def arrays_of(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(read(tensor) for read in accessors(tensor.layout))


def array_names(name: str, layout: torch.layout) -> list[str]:
    """What messages call the arrays of the tensor with this name."""
    return [f"{name}.{read.__name__.lstrip('_')}()" for read in accessors(layout)]


def build(
    form: Form, sizes: list[int] | tuple[int, ...], arrays: Sequence[torch.Tensor]
) -> torch.Tensor:
    """The inverse of `arrays_of`. Nothing is copied or checked."""
    if form.is_coo:
        return torch.sparse_coo_tensor(
            arrays[0],
            arrays[1],
            sizes,
            device=_device_of(arrays[-1]),
            check_invariants=False,
            is_coalesced=form.coalesced,
        )
    positions, coordinates, values = arrays
    return torch.sparse_compressed_tensor(
        positions,
        coordinates,
        values,
        sizes,
        layout=form.layout,
        device=_device_of(values),
        check_invariants=False,
    )


def _device_of(values: torch.Tensor) -> torch.device:
    return values.device if values.is_cuda else _CPU


def map_arrays(
    tensor: torch.Tensor, function: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    return build(Form.of(tensor), tensor.shape, list(map(function, arrays_of(tensor))))


def malformed(tensor: torch.Tensor) -> str | None:
    """What is wrong with the tensor's arrays, as far as their sizes and dtypes show."""
    problem = _misfit(tensor)
    advice = "build it with check_invariants=True to find the fault"
    return problem and f"is a malformed sparse tensor: {problem}; {advice}"


def _misfit(tensor: torch.Tensor) -> str | None:
    arrays, shape = arrays_of(tensor), [*tensor.shape]
    dtypes = list(dict.fromkeys(array.dtype for array in arrays[:-1]))
    if dtypes not in ([torch.int32], [torch.int64]):
        return (
            f"its indices must be all int32 or all int64, but are {' and '.join(map(str, dtypes))}"
        )
    found = [[*array.shape] for array in arrays]
    problem = f"arrays of shapes {', '.join(map(str, found))} do not fit its shape {shape}"
    if not all(found) or tensor.dense_dim() < 0:
        return problem
    form = Form.of(tensor)
    if form.batch < 0 or len(form.block) != 2 * (form.layout in BLOCKED):
        return problem
    if any(n == 0 or size % n for size, n in zip(shape[form.batch :], form.block, strict=False)):
        return f"blocks of {[*form.block]} do not divide its shape {shape}"
    wanted = form.array_sizes(shape, found[-2][-1])
    return None if found == wanted else f"{problem}, which needs {', '.join(map(str, wanted))}"
