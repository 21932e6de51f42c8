"""The arguments of a call, described so that they can be printed and made again."""

from typing import NamedTuple

import torch

NAMES = ("x", "y", "z")
LAYOUTS = ["contiguous", "transposed", "channels_last", "stepped", "rows", "expanded"]
FILLS = ["whole", "halves", "fine", "extreme"]
# Elements on each side of an argument, which no call may change.
MARGIN = 5


class Argument(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    layout: str = "contiguous"
    fill: str = "whole"
    offset: int = MARGIN

    def strides(self):
        rank = len(self.shape)
        fastest_first = list(reversed(range(rank)))
        if self.layout == "transposed":
            fastest_first.reverse()
        elif self.layout == "channels_last" and rank > 2:
            fastest_first = [1, *range(rank - 1, 1, -1), 0]
        strides, step = [0] * rank, 2 if self.layout == "stepped" else 1
        for axis in fastest_first:
            if self.layout != "expanded" or axis != self.offset % rank:
                strides[axis] = step
                step = step * max(self.shape[axis], 1) + (3 if self.layout == "rows" else 0)
        return strides

    def end(self):
        pairs = zip(self.shape, self.strides(), strict=True)
        return self.offset + 1 + sum(max(size - 1, 0) * stride for size, stride in pairs)

    def within(self, memory):
        return memory.as_strided(self.shape, self.strides(), self.offset).detach()

    def values(self, count, generator):
        if self.dtype == torch.bool:
            return torch.rand(count, generator=generator) < 0.5
        floating = self.dtype.is_floating_point
        if floating and self.fill == "fine":
            return torch.randn(count, generator=generator, dtype=torch.float64).to(self.dtype)
        if floating and self.fill == "halves":
            return torch.randint(-6, 7, (count,), generator=generator).to(self.dtype) / 2
        values = torch.randint(-3, 4, (count,), generator=generator).to(self.dtype)
        if self.fill == "extreme":
            for extreme in _extremes(self.dtype):
                values[torch.rand(count, generator=generator) < 0.03] = extreme
        return values


def _extremes(dtype):
    if dtype.is_floating_point:
        return torch.nan, torch.inf, -torch.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).max // 3


class Call(NamedTuple):
    seed: int
    arguments: tuple[Argument, ...]
    shared: bool = False  # whether x and y lie in one memory
    fault: tuple[int, ...] = (0, 0, 0)  # where not 0, an index is out of range or a divisor is 0
    rounded: tuple[str, ...] = ()  # the tensors that need not end up exactly equal to eager's

    def overlaps(self):
        return self.shared or any(argument.layout == "expanded" for argument in self.arguments)

    def make(self, gradients=False):
        """Returns the arguments, and the whole memory of each, by name."""
        generator = torch.Generator().manual_seed(self.seed)
        ends = [argument.end() for argument in self.arguments]
        ends[0] = max(ends[:2]) if self.shared else ends[0]
        memory = [
            a.values(n + MARGIN, generator) for a, n in zip(self.arguments, ends, strict=True)
        ]
        memory[1] = memory[0] if self.shared else memory[1]
        tensors = {
            name: argument.within(flat).requires_grad_(gradients)
            for name, argument, flat in zip(NAMES, self.arguments, memory, strict=True)
        }
        tensors["order"] = torch.randint(1000, (len(self.fault),), generator=generator)
        tensors["fault"] = torch.tensor(self.fault)
        return tensors, dict(zip(NAMES, memory, strict=True))


def make_state(argument):
    """The first value of the model's buffer."""
    count = torch.Size(argument.shape).numel()
    return argument.values(count, torch.Generator().manual_seed(0)).view(argument.shape).clone()
