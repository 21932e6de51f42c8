"""What a model gets in place of a sparse tensor while it is traced.

Torch's fake sparse tensors have no entries and no symbolic sizes, so this one holds dense fakes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _compat
from ferrule._compat import Size
from ferrule._source import Source
from ferrule._sparse.form import Form


class Traced(torch.Tensor):
    form: Form
    arrays: Sequence[torch.Tensor]  # as `form.arrays_of` gives them
    # Names the tensor in errors, such as "argument 'x'". None if Ferrule made the index arrays.
    origin: str | None
    # The region in which an operator made it. Only there may a write replace its arrays.
    home: object = None
    # A write to it should reach another tensor, so its arrays must never be replaced.
    is_view: bool = False
    # Tensors share this if their indices are known to be equal.
    pattern: object
    # The positions and columns of a CSR matrix from which it has its entries, in their order.
    rows: Sequence[torch.Tensor] | None = None

    def __new__(
        cls, form: Form, sizes: Sequence[Size], arrays: Sequence[torch.Tensor], origin: str | None
    ) -> "Traced":
        tensor: Traced = _compat.tensor_without_storage(cls, sizes, arrays[-1].dtype)
        tensor.form, tensor.arrays, tensor.origin = form, arrays, origin
        tensor.pattern = object()
        return tensor

    @property
    def stored(self) -> torch.Tensor:
        """The values."""
        return self.arrays[-1]

    @property
    def count(self) -> Size:
        """Of the entries in each matrix of the batch."""
        return self.stored.shape[self.form.batch]

    @property
    def index_dtype(self) -> torch.dtype:
        return self.arrays[0].dtype

    # Torch's C++ takes this for a strided tensor, so Python's questions are answered here.

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return self.form.layout

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.form.is_coo

    @property
    def is_sparse_csr(self) -> bool:  # type: ignore[override]
        return self.form.layout is torch.sparse_csr

    def _nnz(self) -> Any:
        return count_of(self)

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        self._expect_strides()
        return False

    def stride(self, *args: Any, **kwargs: Any) -> Any:
        self._expect_strides()
        return super().stride(*args, **kwargs)

    def type(self, *args: Any, **kwargs: Any) -> Any:
        result = super().type(*args, **kwargs)
        return result.replace(".", ".sparse.") if isinstance(result, str) else result

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("Cannot assign to a sparse tensor")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(size={tuple(self.shape)}, dtype={self.dtype}, layout={self.layout})"

    def _expect_strides(self) -> None:
        if not self.form.is_coo:
            raise RuntimeError(f"a tensor of layout {self.layout} has no strides")

    __torch_function__ = _compat.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise RuntimeError("this sparse tensor is left over from a trace, and has no data")


class Sighting(NamedTuple):
    """A sparse tensor's type at one moment, for `explain`."""

    name: str  # its origin, or the operator that made it
    source: Source
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    form: Form
    entries: Size

    @staticmethod
    def of(tensor: Traced, name: str, source: Source) -> "Sighting":
        return Sighting(name, source, tensor.dtype, tuple(tensor.shape), tensor.form, tensor.count)


def count_of(tensor: torch.Tensor) -> Size:
    """`_nnz`, whose result the dispatcher would fix at the example's."""
    if tensor.is_sparse:
        return tensor._values().shape[0]
    return tensor.values().shape[tensor.dim() - tensor.sparse_dim() - tensor.dense_dim()]
