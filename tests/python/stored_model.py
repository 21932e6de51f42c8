"""The model in `stored/`. Run this only to add the files of a new format version.

python tests/python/stored_model.py VERSION
"""

import collections
import sys
from pathlib import Path

import torch
from torch import nn

FOLDER = Path(__file__).parent / "stored"
Result = collections.namedtuple("Result", "scores tail rows doubled label")


def ramp(*sizes):
    return (torch.arange(torch.Size(sizes).numel()) % 7 - 3.0).reshape(sizes)


class Model(nn.Module):
    """A packed weight, a plain one, state, a write, sparse tensors, a view and a number."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(ramp(5, 3))
        self.bias = nn.Parameter(ramp(5))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, s, *, out, label="kept"):
        self.calls += 1
        scores = nn.functional.linear(x, self.weight, self.bias) * self.calls
        out.copy_(s @ self.bias)
        return Result(scores, scores[1:], x.shape[0] * 2, s * 2, label)


def call(rows):
    return (ramp(rows, 3), ramp(4, 5).to_sparse_csr()), {"out": torch.zeros(4), "label": "kept"}


if __name__ == "__main__":
    import ferrule

    shapes = {"x": {0: torch.export.Dim("rows", min=1)}}
    fast = ferrule.optimize(Model().eval(), *call(4), dynamic_shapes=shapes)
    fast.save(FOLDER / f"version-{sys.argv[1]}.ferrule", instruction_sets=["avx2", "neon"])
    torch.save(fast, FOLDER / f"version-{sys.argv[1]}.pt")
