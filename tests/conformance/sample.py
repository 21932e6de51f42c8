"""One call of an operator, as a function of its tensors alone."""

import copy

import torch
from torch.utils import _pytree as pytree

from ferrule._tolerance import widen


class Sample:
    """Every tensor is an argument of the compiled function, so nothing is folded as a constant."""

    def __init__(self, operator, args, kwargs):
        self.operator, self.args, self.kwargs = operator, args, kwargs
        leaves, self._structure = pytree.tree_flatten(
            (args, kwargs), is_leaf=lambda item: isinstance(item, torch.Size)
        )
        self._tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._others = {
            place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)
        }

    def argument(self, position, name, default=None):
        given = position is not None and position < len(self.args)
        return self.args[position] if given else self.kwargs.get(name, default)

    def tensors(self, wide=False):
        """Copies with the same strides, offsets and sharing of memory; or copies in float64."""
        if wide:
            return tuple(map(widen, self._tensors))
        memo = {}
        return tuple(
            copy.deepcopy(tensor, memo) if tensor.layout == torch.strided else tensor.clone()
            for tensor in self._tensors
        )

    def function(self, wide=False, device=None):
        operator, structure = self.operator, self._structure
        others = {place: _wider(leaf) if wide else leaf for place, leaf in self._others.items()}

        def call(*tensors):
            rest = iter(tensors)
            places = range(structure.num_leaves)
            leaves = [others[place] if place in others else next(rest) for place in places]
            args, kwargs = pytree.tree_unflatten(leaves, structure)
            if device is not None and "device" in kwargs:
                kwargs["device"] = device
            return operator(*args, **kwargs)

        return call

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype).removeprefix('torch.')}{[*x.shape]}"

        args, kwargs = pytree.tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))
        return ", ".join([*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())])


def _wider(leaf):
    return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf
