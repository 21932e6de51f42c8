"""Whole models against eager."""

import pytest
import torch
from gpu_models import MODELS, load
from support import assert_matches, in_float64

import ferrule


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_eager_and_repeats_its_bits(name, target):
    model, arguments = load(name)
    fast = ferrule.optimize(model, (), arguments, target=target)
    with torch.no_grad():
        first = fast(**arguments)
        assert_matches(first, model(**arguments), in_float64(model, **arguments))
    assert torch.equal(first[0], fast(**arguments)[0])
