"""Small programs of the kinds that users of other compilers reported as wrong or refused."""

import pytest
import torch
from reports import CASES
from support import ENTRY_POINTS, assert_matches, via_optimize

import ferrule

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
def test_sparse_tensors_are_refused(name):
    with pytest.raises(ferrule.UnsupportedError, match="cannot be compiled"):
        via_optimize(*build(name))
