"""What a generated program may name, besides its own tensors."""

import torch
import torch.nn.functional as F

__all__ = [
    "F",
    "branch",
    "dropout_is_consistent",
    "kernel",
    "noise_cancels",
    "picks",
    "places",
    "repeat",
    "torch",
    "weight",
]

_generator = torch.Generator().manual_seed(0)
weight = torch.randint(-2, 3, (64, 64), generator=_generator).float()
kernel = torch.randint(-1, 2, (64, 64, 3, 3), generator=_generator).float()


def picks(tensor, axis):
    """Positions along an axis, with repeats, which the compiler cannot see through."""
    counts = torch.arange(tensor.numel()).view(tensor.shape)
    return (counts * counts + 1) % tensor.shape[axis]


def places(order, fault, size):
    """Positions below `size`. A fault of 1 or -1 is the nearest position out of range."""
    outside = torch.where(fault > 0, fault + (size - 1), fault - size)
    return torch.where(fault == 0, order % size, outside)


def branch(condition, if_true, if_false, *operands):
    """Eager's `torch.cond` starts Dynamo, so the reference is Python's `if`."""
    if torch.compiler.is_compiling():
        return torch.cond(condition, if_true, if_false, operands)
    return if_true(*operands) if condition else if_false(*operands)


def repeat(count, step, start):
    """Applies `step` as many times as the tensor `count` says."""

    def goes_on(done, value):
        return done < count

    def advance(done, value):
        return done + 1, step(value).contiguous()

    carried = torch.zeros_like(count), start.clone(memory_format=torch.contiguous_format)
    if torch.compiler.is_compiling():
        return torch.while_loop(goes_on, advance, carried)[1]
    once = step(start)
    if once.dtype != start.dtype or once.shape != start.shape:
        raise TypeError("a loop must keep the type of what it carries")
    while goes_on(*carried):
        carried = advance(*carried)
    return carried[1]


def dropout_is_consistent(tensor):
    dropped = F.dropout(tensor, 0.5)
    return (dropped == 0) | (dropped == tensor * 2) | ~tensor.isfinite()


def noise_cancels(noise, axis):
    """Holds only if each use of a random tensor sees the same numbers."""
    return noise.flip(axis).sort(axis).values == noise.sort(axis).values
