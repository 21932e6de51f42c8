"""Products that autocast reaches in eager only through the operators that they call.

Their rules call no such operator, and cannot see autocast's state, so the casts come first.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule._sparse.form import is_sparse
from ferrule._trace import find, substitute

PRODUCTS = {torch.sparse.mm, torch.sparse.addmm, torch.mv, torch.Tensor.mv}


def cast(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments and keywords with which one of `PRODUCTS` computes."""
    given = [*args, *kwargs.values()]
    if not torch.is_autocast_enabled("cpu") or not _is_reached(function, given):
        return args, kwargs

    def lowered(tensor: torch.Tensor) -> torch.Tensor:
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(torch.get_autocast_dtype("cpu")) if is_eligible else tensor

    return substitute(torch.Tensor, lowered, args, kwargs)


def _is_reached(function: Any, given: list[Any]) -> bool:
    tensors = find(torch.Tensor, given)
    if function is torch.sparse.mm:  # unless it takes `reduce`, or two sparse factors
        return len(given) == 2 and sum(map(is_sparse, tensors)) == 1
    if function is torch.sparse.addmm:
        return any(map(is_sparse, tensors))
    return any(tensor.is_sparse for tensor in tensors)
