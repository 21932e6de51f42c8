"""These tests share the helpers and fixtures of tests/python."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python"))

from tests.python.conftest import seed, temporary_cache  # noqa: F401
