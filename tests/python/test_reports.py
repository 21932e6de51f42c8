"""Small programs of the kinds that users of other compilers reported as wrong or refused."""

import pytest
import torch
from reports import CASES
from sparse_support import assert_same_storage
from support import ENTRY_POINTS, assert_matches, via_optimize
from torch.utils._pytree import tree_leaves

SPARSE = [name for name in CASES if name.startswith("sparse_")]
DENSE = [name for name in CASES if name not in SPARSE]


def build(name):
    torch.manual_seed(0)
    return CASES[name][1]()


@pytest.mark.parametrize("via", ENTRY_POINTS)
@pytest.mark.parametrize("name", DENSE)
def test_results_and_arguments_match_eager(name, via):
    reference, reference_args = build(name)
    model, args = build(name)
    with torch.no_grad():
        assert_matches(via(model, args)(*args), reference(*reference_args))
    assert_matches(args, reference_args, where="arguments")


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_results_match_eager(name):
    reference, reference_args = build(name)
    model, args = build(name)
    results = via_optimize(model, args)(*args), reference(*reference_args)
    for actual, expected in zip(*map(tree_leaves, results), strict=True):
        assert_same_storage(actual, expected, "result")
