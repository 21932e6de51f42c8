"""Keeps the tests repeatable and away from the user's own cache."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FERRULE_CACHE_BYTES", raising=False)
        patch.delenv("FERRULE_DUMP", raising=False)
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
