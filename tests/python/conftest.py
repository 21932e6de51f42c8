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


@pytest.fixture(autouse=True)
def no_lowerings(monkeypatch):
    monkeypatch.setattr("ferrule._lowering._REGISTERED", {})


@pytest.fixture
def captures(monkeypatch):
    """The text of each graph that is captured during the test."""
    from ferrule import _specializer

    texts = []
    capture = _specializer.Specializer._capture

    def record(*args):
        result = capture(*args)
        texts.append(result.text)
        return result

    monkeypatch.setattr(_specializer.Specializer, "_capture", record)
    return texts
