"""Prunes the weakest blocks of an MLP's weights, stores the rest as BSR, and compiles it."""

import torch
from torch import Tensor, nn

import ferrule


class PrunedLinear(nn.Module):
    weight: Tensor

    def __init__(self, dense: nn.Linear, block: int, density: float) -> None:
        super().__init__()
        weight = dense.weight.detach()
        blocks = weight.unflatten(1, (-1, block)).unflatten(0, (-1, block))
        strength = blocks.square().sum((1, 3), keepdim=True)
        kept = blocks * (strength >= strength.quantile(1 - density))
        self.register_buffer("weight", kept.view_as(weight).to_sparse_bsr((block, block)))
        self.bias = dense.bias

    def forward(self, x: Tensor) -> Tensor:
        return (self.weight @ x.T).T + self.bias


def pruned_mlp(width: int, hidden: int, block: int = 16, density: float = 0.1) -> nn.Module:
    up, down = nn.Linear(width, hidden), nn.Linear(hidden, width)
    return nn.Sequential(
        PrunedLinear(up, block, density), nn.GELU(), PrunedLinear(down, block, density)
    )


def main() -> None:
    model, x = pruned_mlp(768, 3072), torch.randn(128, 768)
    fast = ferrule.optimize(model, (x,))
    print(f"within {(fast(x) - model(x)).abs().max():.1e} of eager")
    ferrule.explain(model, (x,))


if __name__ == "__main__":
    main()
