"""What was stored under one version of torch gives eager's results under this one.

`make matrix` runs this. FERRULE_TEST_STORED lists, as PATH does, folders from write_models.py.
"""

import os
from pathlib import Path

import pytest
import torch
import transformers.modeling_outputs  # noqa: F401 (results use these classes once they are imported)
from support import assert_matches
from torch.utils._pytree import tree_leaves, tree_map_only
from write_models import MODELS, plain

import ferrule

FOLDERS = [Path(folder) for folder in os.environ["FERRULE_TEST_STORED"].split(os.pathsep)]


def layouts(nest):
    return [tensor.layout for tensor in tree_leaves(nest)]


def dense(nest):
    return tree_map_only(torch.Tensor, torch.Tensor.to_dense, nest)


@pytest.mark.parametrize("suffix", [".ferrule", ".pt"])
@pytest.mark.parametrize("name", [build.__name__ for build in MODELS])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.parent.name)
@torch.no_grad()
def test_it_gives_the_writers_eager_results(folder, name, suffix):
    path = (folder / name).with_suffix(suffix)
    loaded = torch.load(path, weights_only=True) if suffix == ".pt" else ferrule.load(path)
    calls = torch.load(path.with_suffix(".calls"), weights_only=True)
    assert len(calls) > 1
    for arguments, expected, written in calls:
        actual = plain(loaded(*arguments))
        assert layouts(actual) == layouts(expected)
        assert_matches(dense((actual, arguments)), dense((expected, written)))
