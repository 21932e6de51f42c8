"""One model as every runner sees it: a list of tensors in, a tuple of tensors out."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.catalogue import Entry, Subject, TextEntry


class Flattened(torch.nn.Module):
    def __init__(self, subject: Subject, names: list[str]) -> None:
        super().__init__()
        self.model, self.names, self.options = subject.model, names, subject.options
        self.eval()

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.names, tensors, strict=True)), **self.options)
        return (result,) if isinstance(result, torch.Tensor) else result.to_tuple()


class Workload:
    def __init__(self, entry: Entry, *, tiny: bool = False) -> None:
        self.entry = entry
        self._subject = entry.load(tiny=tiny)
        self.module = Flattened(self._subject, list(self._subject.tensors(1, entry.size)))

    def inputs(self, batch: int) -> list[torch.Tensor]:
        return list(self._subject.tensors(batch, self.entry.size).values())

    def weight_bytes(self) -> int:
        """Of an embedding, a call reads only a few rows."""
        layers = (x for x in self.module.modules() if not isinstance(x, torch.nn.Embedding))
        return sum(x.nbytes for x in {own for layer in layers for own in layer.parameters(False)})

    def dynamic_example(self) -> tuple[list[torch.Tensor], Any]:
        """A batch of 1, of a length that no row has, and the `dynamic_shapes` that go with it."""
        if isinstance(self.entry, TextEntry):
            return list(self._subject.tensors(1, self.entry.size * 3 // 4 - 1).values()), True
        return self.inputs(1), ([{0: torch.export.Dim.AUTO}],)

    def reference(self, batch: int) -> tuple[tuple[torch.Tensor, ...], int]:
        """Eager's results, and the operations in its matmuls, convolutions and attention."""
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        with FlopCounterMode(display=False, custom_mapping={attention: attention_flops}) as count:
            results = self.module(self.inputs(batch))
        return results, count.get_total_flops()


def attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any):
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def difference(actual: Sequence[Any], expected: Sequence[torch.Tensor]) -> float:
    """The least t for which all results match with rtol t and an atol of t times their RMS."""
    tensors = [torch.as_tensor(result) for result in pytree.tree_leaves(list(actual))]
    if [(t.shape, t.dtype) for t in tensors] != [(t.shape, t.dtype) for t in expected]:
        return math.inf
    errors = [
        ((got - want).abs() / (want.abs() + want.square().mean().sqrt())).max()
        for got, want in zip(tensors, expected, strict=True)
    ]
    worst = torch.stack(errors).max().item()
    return math.inf if math.isnan(worst) else worst
