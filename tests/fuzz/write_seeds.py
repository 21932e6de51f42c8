"""Saves small models, their graphs and some schemas, for the fuzzers to start from."""

import itertools
import re
import sys
from pathlib import Path

import torch
from torch import nn

import ferrule
from ferrule import _native
from ferrule._ops import snapshots


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.linear(x) + torch.rand_like(x)


def views(x, n):
    x += n
    kept = x[x > 0]
    return kept[1:], kept, x[n:], x.shape[0] // n


def sparse(a, x):
    return a @ x, a * 2


def main(folder):
    x = torch.ones(3, 2)
    with torch.device("meta"):
        hollow = nn.Linear(2, 2).eval()
    models = {
        "state": ferrule.optimize(
            Counter().eval(), (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
        ),
        "reserved": ferrule.optimize(hollow, (x.to("meta"),)),
        "views": ferrule.optimize(views, (torch.ones(6), 2), dynamic_shapes=True),
        "sparse": ferrule.optimize(sparse, (torch.eye(3).to_sparse_csr(), x)),
    }
    for name, fast in models.items():
        path = folder / "file_loader" / name
        fast.save(path, instruction_sets=_native.instruction_sets()[:1])
        for number, graph in enumerate(re.findall(rb"ferrule-graph [^\0]*\n", path.read_bytes())):
            (folder / "graph_parser" / f"{name}-{number}").write_bytes(graph)
    pairs = list(itertools.pairwise(snapshots.schemas(snapshots.releases()[-1]).values()))
    for number, pair in enumerate(pairs[::10]):
        (folder / "schema_parser" / str(number)).write_text("\n".join(pair))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
