"""The memory of a KV cache: tensors with room for more rows after their last.

A cache keeps its own class, and holds ordinary views. Rows are only ever added after the last that
any view has had, so no tensor changes that a caller could hold. One that is not the longest of its
memory, because it was cropped or is continued twice, moves to new memory.
"""

import torch

from ferrule import _locks

_LEAST_SPARE_ROWS = 64
_LOCK = _locks.RLock()


class _Room:
    """Kept on a storage, with which it dies. Copies and pickles of the storage have none."""

    __slots__ = ("capacity", "layout", "used")

    def __init__(self, tensor: torch.Tensor, capacity: int) -> None:
        *outer, self.used, width = tensor.shape
        self.layout = outer, width, tensor.stride(), tensor.dtype
        self.capacity = capacity


def has_room(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "_ferrule_room")


def allocate(like: torch.Tensor, sizes: list[int], spare: int) -> torch.Tensor:
    """An unfilled tensor to which `spare` rows can be added."""
    *outer, length, width = sizes
    # A full one would be contiguous, and a program captured on it would serve no other.
    capacity = length + spare + 1
    memory = like.new_empty([*outer, capacity, width])
    memory.narrow(-2, length, spare + 1).zero_()  # a pickle holds the whole storage
    tensor = memory.narrow(-2, 0, length)
    tensor.untyped_storage()._ferrule_room = _Room(tensor, capacity)  # type: ignore[attr-defined]
    return tensor


def extend(tensors: list[torch.Tensor], places: list[int], count: int) -> None:
    """Replaces the tensor at each place by one with `count` more rows, for the caller to fill."""
    with _LOCK:
        for place in places:
            tensor = tensors[place]
            *outer, length, width = tensor.shape
            sizes, strides = [*outer, length + count, width], tensor.stride()
            room = getattr(tensor.untyped_storage(), "_ferrule_room", None)
            if (
                room is not None
                and room.layout == (outer, width, strides, tensor.dtype)
                and tensor.storage_offset() == (room.used - length) * width
                and room.used + count < room.capacity
            ):
                room.used += count
                tensors[place] = tensor.as_strided(sizes, strides)
            else:
                tensors[place] = allocate(tensor, sizes, max(sizes[-2] // 2, _LEAST_SPARE_ROWS))
                tensors[place].narrow(-2, 0, length).copy_(tensor)
