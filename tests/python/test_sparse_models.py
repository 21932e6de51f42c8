"""The sparse examples and PyTorch Geometric's layers, on other graphs than the example call's."""

import importlib
import re

import pytest
import torch
from support import assert_matches
from torch.export import Dim

import ferrule
from examples.graph_networks import GCN, GraphAttention, random_graph
from examples.pagerank import pagerank, random_web
from examples.pruned_mlp import pruned_mlp

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
NODES = Dim("nodes")


@pytest.mark.parametrize("make", [lambda: GCN(8, 16, 3), lambda: GraphAttention(8, 4)])
def test_graph_networks(make, captures):
    model, example = make(), (random_graph(50, 200), torch.randn(50, 8))
    fast = ferrule.optimize(model, example, dynamic_shapes=((NODES, NODES), {0: NODES}))
    for nodes, edges in [(50, 200), (7, 0), (7, 1), (300, 4000)]:
        args = random_graph(nodes, edges), torch.randn(nodes, 8)
        assert_matches(fast(*args), model(*args))
    assert len(captures) == 1


def test_a_gcn_layer_is_one_kernel_after_its_linear_map(capsys):
    def layer(s, x, b):
        return (s @ x + b).relu()

    ferrule.explain(layer, (random_graph(50, 200), torch.randn(50, 16), torch.randn(16)))
    assert re.search(r"^1 kernel:", capsys.readouterr().out, re.MULTILINE)


def test_attention_needs_no_memory_for_pairs_of_nodes():
    nodes = 10**6  # their pairs would take terabytes
    model, args = GraphAttention(2, 2), (random_graph(nodes, 1000), torch.randn(nodes, 2))
    assert_matches(ferrule.optimize(model, args)(*args), model(*args))


def test_pagerank():
    fast = ferrule.optimize(pagerank, (random_web(100, 300),))
    for links in (random_web(100, 0), random_web(100, 80), random_web(100, 2000)):
        assert_matches(fast(links), pagerank(links))


def test_pruned_mlp():
    model, x = pruned_mlp(32, 64, block=8, density=0.25), torch.randn(5, 32)
    assert_matches(ferrule.optimize(model, (x,))(x), model(x))


def test_row_indices_are_compressed():
    def compress(rows):
        return torch._convert_indices_from_coo_to_csr(rows, 5, out_int32=True)

    rows = torch.tensor([1, 1, 3, 4])
    fast = ferrule.optimize(compress, (rows,))
    assert_matches(fast(rows), compress(rows))
    for wrong in (rows.flip(0), rows + 1, rows - 2):
        with pytest.raises(ferrule.Error, match="must be sorted and less than the size"):
            fast(wrong)


@pytest.fixture(scope="module")
def geometric():
    # Its pooling layers call torch.jit.script when they are imported, and newer torch has none.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.jit, "script", lambda definition: definition, raising=False)
        return importlib.import_module("torch_geometric.nn")


def graph(nodes, edges, loops):
    """With self-loops, GCNConv merges them with those that it adds."""
    dense = (torch.randperm(nodes**2).view(nodes, nodes) < edges) * torch.rand(nodes, nodes)
    return torch.randn(nodes, 6), dense.fill_diagonal_(loops).to_sparse_csr()


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("GCNConv", {}),
        ("GCNConv", {"add_self_loops": False}),
        ("GCNConv", {"normalize": False}),
        ("SAGEConv", {}),
        ("SAGEConv", {"aggr": "max", "normalize": True}),
        ("SAGEConv", {"aggr": "sum", "project": True}),
    ],
    ids=str,
)
def test_geometric_layers(layer, options, geometric, captures):
    model = getattr(geometric, layer)(6, 4, **options).eval()
    shapes = {"x": {0: NODES}, "edge_index": (NODES, NODES)}
    fast = ferrule.optimize(model, graph(20, 60, 0), dynamic_shapes=shapes)
    for sizes in [(20, 60, 0), (20, 90, 1), (20, 15, 0), (33, 200, 0.5)]:
        args = graph(*sizes)
        assert_matches(fast(*args), model(*args))
    assert len(captures) == 1


def test_a_caching_layer_keeps_the_graph_that_it_first_saw(geometric):
    model = geometric.GCNConv(6, 4, cached=True).eval()
    first, second = graph(20, 60, 0), graph(20, 90, 1)
    with pytest.raises(ferrule.UnsupportedError, match="call the model once to fill it"):
        ferrule.optimize(model, first)
    model(*first)
    assert_matches(ferrule.optimize(model, first)(*second), model(*second))
