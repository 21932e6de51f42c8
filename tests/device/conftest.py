"""`enable_device` cannot be undone, so these tests run in processes of their own."""

import sys
from pathlib import Path

import pytest

import ferrule

sys.path += [str(Path(__file__).parents[1] / name) for name in ("python", "gpu")]

from tests.python.conftest import captures, no_lowerings, seed, temporary_cache  # noqa: F401

ferrule.enable_device()


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("error:ferrule"), append=False)
