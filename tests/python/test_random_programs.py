"""A short run of the generator. Run random_programs.py itself for a long one."""

import pytest
from random_programs import check


@pytest.mark.parametrize("seed", range(40))
def test_program_matches_eager(seed):
    check(seed)
