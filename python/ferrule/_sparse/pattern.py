"""Lays sparse tensors of one form side by side, so that they compare without being made dense."""

import math
from collections.abc import Sequence

import torch

from ferrule._sparse.form import BY_ROWS, Form, arrays_of


class Pattern:
    """Every place at which one of the tensors has an entry. A place may be a whole block."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._form = form = Form.of(tensors[0])
        self._sizes = list(tensors[0].shape[: form.batch + form.sparse])
        for axis, length in enumerate(form.block, form.batch):
            self._sizes[axis] //= length
        self._places = torch.cat([self._keys(tensor) for tensor in tensors]).unique()

    def values(self, tensor: torch.Tensor) -> torch.Tensor:
        """One row for each place, with duplicates summed. Entries elsewhere are left out."""
        keys, values = self._keys(tensor), arrays_of(tensor)[-1].flatten(0, self._form.batch)
        known = torch.isin(keys, self._places)
        rows = values.new_zeros(len(self._places), *values.shape[1:])
        return rows.index_add_(0, torch.searchsorted(self._places, keys[known]), values[known])

    def position(self, element: Sequence[int]) -> list[int]:
        """Where an element of `values` lies in the tensor."""
        form, key, place = self._form, int(self._places[element[0]]), []
        for size in reversed(self._sizes):
            key, index = divmod(key, size)
            place.append(index)
        place.reverse()
        for axis, length in enumerate(form.block):
            place[form.batch + axis] = place[form.batch + axis] * length + element[1 + axis]
        return [*place, *element[1 + len(form.block) :]]

    def _keys(self, tensor: torch.Tensor) -> torch.Tensor:
        """The row-major number of each entry's place."""
        first, *others = (array.long() for array in arrays_of(tensor)[:-1])
        if self._form.is_coo:
            steps = [math.prod(self._sizes[axis + 1 :]) for axis in range(len(first))]
            return (first * first.new_tensor(steps)[:, None]).sum(0)
        lines, across = torch.repeat_interleave(first.diff().flatten()), others[0].flatten()
        rows, columns = self._sizes[-2:]
        if self._form.layout in BY_ROWS:
            return lines * columns + across
        return (lines // columns * rows + across) * columns + lines % columns
