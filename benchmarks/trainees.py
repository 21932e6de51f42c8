"""The models whose training step is timed, each with its loss and a batch of random data."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
from torch import nn
from torch.nn import functional

from benchmarks import inputs

Batch = tuple[torch.Tensor, torch.Tensor]  # inputs and labels


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.split = nn.Linear(width, 3 * width)
        self.join = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.split(self.norm(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.join(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    """A decoder in the style of GPT-2."""

    def __init__(self, words: int, length: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.places = nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words, bias=False))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.words(ids) + self.places(torch.arange(ids.shape[1]))))


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.model(x).flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Trainee:
    name: str
    batch: int
    size: int  # tokens, or the side of an image
    build: Callable[[], nn.Module]
    draw: Callable[[int, int], Batch]

    def load(self) -> tuple[nn.Module, Batch]:
        torch.manual_seed(0)
        return WithLoss(self.build()), self.draw(self.batch, self.size)


_WORDS = 8192

TRAINEES = {
    trainee.name: trainee
    for trainee in [
        Trainee(
            "transformer",
            batch=8,
            size=256,
            build=lambda: Transformer(_WORDS, length=256, width=384, heads=6, layers=4),
            draw=lambda *shape: (torch.randint(_WORDS, shape), torch.randint(_WORDS, shape)),
        ),
        Trainee(
            "resnet18",
            batch=16,
            size=224,
            build=torchvision.models.resnet18,
            draw=lambda batch, side: (inputs.photos(batch, side), torch.randint(1000, (batch,))),
        ),
    ]
}
