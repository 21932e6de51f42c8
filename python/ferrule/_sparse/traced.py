"""What a model gets in place of a sparse tensor while it is traced.

Torch's fake sparse tensors have no entries and no symbolic sizes, so this one holds dense fakes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule._compat import Size
from ferrule._sparse.form import Form


class Traced(torch.Tensor):
    form: Form
    arrays: Sequence[torch.Tensor]  # as `form.arrays_of` gives them
    # Names the tensor in errors, such as "argument 'x'". None if Ferrule made the index arrays.
    origin: str | None

    def __new__(
        cls, form: Form, sizes: Sequence[Size], arrays: Sequence[torch.Tensor], origin: str | None
    ) -> "Traced":
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, sizes, strides=[0] * len(sizes), dtype=arrays[-1].dtype, device=torch.device("cpu")
        )
        tensor.form, tensor.arrays, tensor.origin = form, arrays, origin
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise RuntimeError("this sparse tensor is left over from a trace, and has no data")
