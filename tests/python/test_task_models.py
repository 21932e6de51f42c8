"""The models of `task_models.py` against eager, through both entry points with fallback off.

The suite runs tiny ones with random weights. FERRULE_TEST_CHECKPOINTS=1 adds the pretrained ones,
which are 2.4 GB to download.
"""

import inspect

import pytest
import torch
from support import ENTRY_POINTS, assert_matches, checkpoints, in_float64, via_optimize
from task_models import TASKS


def check(subject, size, entry_point):
    arguments = subject.tensors(2, size) | subject.options
    with torch.no_grad():
        actual = entry_point(subject.model, (), arguments)(**arguments)
        assert_matches(actual, subject.model(**arguments), in_float64(subject.model, **arguments))


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", TASKS)
def test_tiny_model(name, entry_point):
    subject = TASKS[name].load(tiny=True)
    source = inspect.getsource(type(subject.model))
    if entry_point is via_optimize and "if len(torch.unique_consecutive(" in source:
        pytest.skip("in this transformers, the model's Python code branches on a tensor's values")
    check(subject, TASKS[name].tiny_size, entry_point)


@checkpoints
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", TASKS)
def test_pretrained_model(name, entry_point):
    check(TASKS[name].load(), TASKS[name].size, entry_point)
