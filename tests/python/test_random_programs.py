"""A short run of the generator. Run random_programs.py itself for a long one."""

import collections

import pytest
import torch
from programs.arguments import Argument, Call
from programs.comparison import Setting, compare
from programs.generator import generate
from random_programs import refuses_too_much


def test_programs_match_eager():
    counts = collections.Counter()
    for seed in range(12):
        program = generate(seed)
        try:
            counts += program.check()
        except Exception as error:
            raise AssertionError(f"seed {seed}\n{program.script()}") from error
    assert not refuses_too_much(counts), counts
    assert counts["gradients that matched"] and counts["calls that raised as eager does"], counts


def one_unit_off(x, wrong):
    return x * (1 + 2**-23 * wrong)


def lost_write(x, wrong):
    return (x.clone() if wrong else x).add_(1) * 1


def lost_alias(x, wrong):
    return x.clone() if wrong else x


@pytest.mark.parametrize("function", [one_unit_off, lost_write, lost_alias])
def test_a_difference_is_noticed(function):
    class Model(torch.nn.Module):
        def __init__(self, state):
            super().__init__()
            self.register_buffer("state", state)

        def forward(self, x, y, z, order, fault):
            return {"result": function(x, wrong=torch.compiler.is_compiling())}

    argument = Argument(torch.float32, (4, 5))
    setting = Setting("optimize", False, argument, (Call(0, (argument,) * 3),))
    with pytest.raises(AssertionError, match="call 0"):
        compare(Model, setting)


def test_a_failing_program_is_simplified():
    program = generate(1)
    culprit = next(line for line in reversed(program.statements) if not line.template.writes)
    smaller = program.simplified(lambda other: culprit in other.statements)
    assert culprit in smaller.statements and len(smaller.setting.calls) == 1
    assert len(smaller.statements) < len(program.statements)
