"""Makes a backward pass through a Module fail, rather than silently miss a gradient."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch

from ferrule import _compat, _tree
from ferrule._errors import Error
from ferrule._sparse.form import arrays_of, is_sparse
from ferrule._weights import Weights, flaw


def guarded(call: Callable[[], Any], arguments: Any, weights: Weights) -> Any:
    """Makes the call. If an argument needs gradients, marks what the call returned or wrote."""
    given: list[Any] = []
    _tree.flatten(arguments, given)
    given = list(filter(_is_float, given))
    tracked = [tensor for tensor in given if tensor.requires_grad]
    if not (tracked and torch.is_grad_enabled()):
        return call()
    versions = list(map(_compat.version, given))
    result = call()
    # The Module's state, and arguments that need no gradients, must stay as they are.
    kept = [*(x for x in given if not x.requires_grad), *(weight.tensor for weight in weights)]
    storages = set(map(_memory, kept))

    def mark(leaf: Any) -> Any:
        if not _is_float(leaf) or _memory(leaf) in storages:
            return leaf
        return leaf if any(leaf is x for x in given) else _Barrier.apply(leaf.detach(), *tracked)

    written = [x for x, old in zip(given, versions, strict=True) if _compat.version(x) != old]
    for tensor in written:
        _Barrier.apply(tensor, *tracked)
    leaves: list[Any] = []
    tree = _tree.flatten(result, leaves)
    marked = {id(leaf): mark(leaf) for leaf in leaves}
    return _tree.builder(tree)(marked[id(leaf)] for leaf in leaves)


def _memory(tensor: torch.Tensor) -> Hashable:
    return _compat.storage_identity(arrays_of(tensor)[-1] if is_sparse(tensor) else tensor)


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and flaw(leaf) is None and leaf.is_floating_point()


class _Barrier(torch.autograd.Function):
    """Acts in place, so that tensors keep their aliasing."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise Error(
            "ferrule.optimize is for inference, and its results have no gradients; "
            'use torch.compile(model, backend="ferrule") to get them, or detach() the result'
        )
