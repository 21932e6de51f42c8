"""Shares the fixtures and the helpers of tests/python, and chooses the target."""

import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "python"))

import ferrule
from ferrule._target import Target
from tests.python.conftest import captures, no_lowerings, seed, temporary_cache  # noqa: F401

TARGET = os.environ.get("FERRULE_TEST_TARGET", "opencl")


def pytest_collection_finish():
    try:
        Target.of(TARGET)
    except ferrule.Error as error:
        pytest.exit(str(error), returncode=1)


@pytest.fixture(scope="session")
def target():
    return TARGET


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A driver that runs on the CPU would otherwise get the schedules that suit a CPU."""
    monkeypatch.setenv("FERRULE_DEVICE_LIMITS", "lanes=1")
