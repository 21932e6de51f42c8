"""A plain call skips torch's wrappers. Whatever they would have done must still happen."""

import pytest
import torch
from support import assert_matches
from torch.nn.modules import module as modules

import ferrule
from ferrule._specializer import Specializer


def function(a, b):
    return (a + b).relu()


@pytest.fixture
def args():
    return torch.randn(8), torch.randn(8)


@pytest.fixture
def fast(args):
    return ferrule.optimize(function, args)


def test_a_plain_call_goes_straight_to_the_program(fast, args, monkeypatch):
    monkeypatch.delattr(Specializer, "__call__")
    assert_matches(fast(*args), function(*args))
    with pytest.raises(TypeError):
        fast.forward(*args)


@pytest.mark.parametrize(
    "register",
    [
        lambda fast: fast.register_forward_hook,
        lambda fast: fast.register_forward_pre_hook,
        lambda fast: modules.register_module_forward_hook,
        lambda fast: modules.register_module_forward_pre_hook,
    ],
)
def test_hooks_run(fast, args, register):
    calls = []
    with register(fast)(lambda module, *rest: calls.append(module)):
        fast(*args)
    fast(*args)
    assert calls == [fast]


def test_another_forward_is_called(fast, args):
    fast.forward = lambda a, b: "instance"
    assert fast(*args) == "instance"
    del fast.forward
    fast.__class__ = type("Other", (ferrule.Module,), {"forward": lambda self, a, b: "class"})
    assert fast(*args) == "class"


def test_an_argument_that_needs_a_gradient_is_noticed(fast, args):
    result = fast(args[0].requires_grad_(), args[1])
    with pytest.raises(Exception, match="inference"):
        result.sum().backward()


def test_errors_are_those_of_the_long_path():
    table = torch.randn(4)
    fast = ferrule.optimize(lambda pair: table[pair[0] + pair[1]], ([torch.tensor([1])] * 2,))
    with pytest.raises(ferrule.Error, match="pair"):
        fast(torch.tensor([1]), torch.tensor([1]))
    fast = ferrule.optimize(lambda index: table[index], (torch.tensor([1]),))
    with pytest.raises(ferrule.Error, match="range"):
        fast(torch.tensor([4]))


def test_dynamo_sees_nothing_of_the_call(fast, args):
    graphs = []

    def backend(module, examples):
        graphs.append([node.target for node in module.graph.nodes if node.op == "call_method"])
        return module.forward

    torch.compiler.reset()
    outer = torch.compile(lambda a, b: fast(a.sin(), b).cos(), backend=backend)
    for _ in range(3):
        assert_matches(outer(*args), function(args[0].sin(), args[1]).cos())
    assert graphs == [["sin"], ["cos"]]
