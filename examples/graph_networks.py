"""Two graph networks in ordinary PyTorch, compiled once for every graph.

Both are called as `model(adjacency, features)`, where `adjacency` is a sparse CSR matrix.
"""

import torch
from torch import Tensor, nn

import ferrule


class GraphConvolution(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias=False)
        self.bias = nn.Parameter(torch.empty(out_features).uniform_(-0.1, 0.1))

    def forward(self, adjacency: Tensor, features: Tensor) -> Tensor:
        return adjacency @ self.linear(features) + self.bias


class GCN(nn.Module):
    """Gives each node's scores for the classes. The adjacency comes normalised."""

    def __init__(self, in_features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.first = GraphConvolution(in_features, hidden)
        self.second = GraphConvolution(hidden, classes)

    def forward(self, adjacency: Tensor, features: Tensor) -> Tensor:
        return self.second(adjacency, self.first(adjacency, features).relu())


class GraphAttention(nn.Module):
    """Each node attends to its neighbours. Only the adjacency's pattern matters."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.query = nn.Linear(in_features, out_features)
        self.key = nn.Linear(in_features, out_features)
        self.value = nn.Linear(in_features, out_features)
        self.scale = out_features**-0.5

    def forward(self, adjacency: Tensor, features: Tensor) -> Tensor:
        query, key = self.query(features), self.key(features)
        scores = torch.sparse.sampled_addmm(adjacency, query, key.T, beta=0.0, alpha=self.scale)
        weights = torch.sparse.softmax(scores.to_sparse_coo(), dim=1)  # eager has it only for COO
        return weights @ self.value(features)


def random_graph(nodes: int, edges: int) -> Tensor:
    """An adjacency in which each row with any entries sums to 1."""
    ends = torch.randint(nodes, (2, edges))
    weights = 1 / ends[0].bincount()[ends[0]]
    return torch.sparse_coo_tensor(ends, weights, (nodes, nodes)).to_sparse_csr()


def main() -> None:
    nodes = torch.export.Dim("nodes")
    shapes = {"adjacency": {0: nodes, 1: nodes}, "features": {0: nodes}}
    example = random_graph(10_000, 100_000), torch.randn(10_000, 64)
    other = random_graph(30_000, 200_000), torch.randn(30_000, 64)
    for model in (GCN(64, 32, 7), GraphAttention(64, 32)):
        fast = ferrule.optimize(model, example, dynamic_shapes=shapes)
        error = (fast(*other) - model(*other)).abs().max()
        print(f"{type(model).__name__} on another graph: within {error:.1e} of eager")
        ferrule.explain(model, example)


if __name__ == "__main__":
    main()
