"""Private copies of a call's arguments, for the tools that run a model on the user's behalf."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._sparse.form import is_sparse, map_arrays


def copy_all(
    leaves: Sequence[Any], copy: Callable[[torch.Tensor], torch.Tensor] = torch.clone
) -> list[Any]:
    """The copies keep their strides and offsets, and share memory where the originals do."""
    memories: dict[Hashable, torch.Tensor] = {}

    def duplicate(tensor: torch.Tensor) -> torch.Tensor:
        if is_sparse(tensor):
            return map_arrays(tensor.detach(), duplicate)
        tensor = tensor.detach().resolve_conj().resolve_neg()
        key = (_compat.storage_identity(tensor), tensor.dtype)
        if key not in memories:
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            memories[key] = copy(tensor.as_strided([length], [1], 0))
        return memories[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return [duplicate(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
