"""What was stored in each released format still opens and runs."""

import pytest
import torch
from stored_model import FOLDER, Model, call
from support import assert_matches

import ferrule
from ferrule import _checkpoint, _manifest


@pytest.mark.parametrize(
    "name",
    [
        *(f"version-{number + 1}.ferrule" for number in range(_manifest.VERSION)),
        *(f"version-{number + 1}.pt" for number in range(_checkpoint.VERSION)),
    ],
)
def test_it_gives_eagers_results(name):
    path, model = FOLDER / name, Model()
    loaded = torch.load(path, weights_only=True) if path.suffix == ".pt" else ferrule.load(path)
    for rows in (6, 1):
        (args, ours), (_, theirs) = call(rows), call(rows)
        with torch.no_grad():
            actual, expected = loaded(*args, **ours), model(*args, **theirs)
        assert actual._fields == expected._fields
        assert_matches((*actual[:3], actual.label, ours), (*expected[:3], expected.label, theirs))
        assert_matches(actual.doubled.to_dense(), expected.doubled.to_dense())
