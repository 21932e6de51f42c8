"""`verify` passes what is right, and finds faults that the tests plant."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import ferrule
from ferrule import _native

aten = torch.ops.aten


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 8), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.first(x).t().contiguous().t()
        hidden = functional.gelu(hidden)
        return {"scores": self.second(hidden).tanh(), "rows": 4}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("written", torch.ones(3))
        self.register_buffer("assigned", torch.ones(3))

    def forward(self, x):
        self.written += x.sin()
        self.assigned = self.assigned + x.cos()
        x[1:].exp_()
        return self.written.numel()


def failure(model, *args):
    with pytest.raises(ferrule.Error, match="differs from eager") as caught:
        ferrule.verify(model, args)
    return str(caught.value)


def culprit(message):
    """The operator and its line of code."""
    found = re.search(
        r"first operator that diverges is\n  (\S+)  test_verify.py:\d+  (.*)", message
    )
    assert found, message
    return found.groups()


def test_passes_a_right_model_and_changes_nothing():
    model, x = Stateful(), torch.zeros(3)
    assert ferrule.verify(model, (x,)) is None
    assert x.tolist() == [0, 0, 0] and model.written.tolist() == model.assigned.tolist() == [1] * 3
    ferrule.verify(Network(), (), {"x": torch.randn(4, 5)})


def test_names_the_first_of_two_wrong_lowerings():
    @ferrule.register_lowering(aten.gelu)
    def cheap_gelu(x):
        return x.relu()

    ferrule.register_lowering(aten.tanh)(torch.sigmoid)
    message = failure(Network(), torch.randn(4, 5))
    assert "result['scores']: 12 of 12 elements differ; at [0, 0]" in message
    assert culprit(message) == ("aten.gelu", "hidden = functional.gelu(hidden)")
    assert f"test_verify.py:{Network.forward.__code__.co_firstlineno + 2}" in message
    assert "with the lowering cheap_gelu (test_verify.py:" in message


def test_exported_program_with_dynamic_shapes():
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(Network(), (torch.randn(4, 5),), dynamic_shapes=shapes)
    ferrule.verify(exported, (torch.randn(6, 5),))
    ferrule.register_lowering(aten.tanh)(torch.sigmoid)
    assert culprit(failure(exported, torch.randn(6, 5)))[0] == "aten.tanh"


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("sin", "buffer 'written'"), ("cos", "buffer 'assigned'"), ("exp", "argument 'x'")],
)
def test_compares_buffers_and_arguments(name, wrong):
    ferrule.register_lowering(getattr(aten, name))(torch.neg)
    message = failure(Stateful(), torch.randn(3))
    assert re.findall(r"\n  (\w+ '\w+'):", message) == [wrong]
    operator, code = culprit(message)
    assert operator == f"aten.{name}" and name in code


def test_tolerance():
    x = torch.rand(50) + 1
    ferrule.register_lowering(aten.abs)(lambda x: x * (1 + 5e-5))
    ferrule.verify(lambda x: x.abs(), (x,))
    ferrule.register_lowering(aten.abs)(lambda x: x * (1 + 5e-4))
    assert culprit(failure(lambda x: x.abs(), x))[0] == "aten.abs"


def test_integers_and_nan_must_be_equal():
    ferrule.verify(lambda x: x.log(), (torch.tensor([-1.0, 0.0, 2.0]),))
    ferrule.register_lowering(aten.log)(lambda x: x.abs().log())
    assert "it is 0 where eager has nan" in failure(lambda x: x.log(), torch.tensor([-1.0]))
    ferrule.register_lowering(aten.neg)(lambda x: 1 - x)
    assert "-999999 where eager has -1000000" in failure(lambda x: -x, torch.tensor([10**6]))


@torch.library.custom_op("verify::cancelling", mutates_args=())
def cancelling(x: torch.Tensor) -> torch.Tensor:
    return (x + 1e6) - 1e6


cancelling.register_fake(torch.empty_like)


def test_may_be_as_far_from_float64_as_eager_is_but_no_further():
    x = torch.randn(100)
    ferrule.register_lowering(cancelling)(lambda x: x)
    ferrule.verify(lambda x: cancelling(x), (x,))
    ferrule.register_lowering(cancelling)(lambda x: x + 0.1)
    assert culprit(failure(lambda x: cancelling(x), x))[0] == "verify.cancelling"


@pytest.mark.filterwarnings("ignore:ferrule")
def test_random_numbers_are_shared_and_excuse_nothing():
    def function(x):
        return torch.rand_like(x) + x.abs()

    x = torch.rand(100)
    generator = torch.get_rng_state()
    ferrule.verify(function, (x,))
    ferrule.register_lowering(aten.abs)(lambda x: x + 0.001)
    assert culprit(failure(function, x))[0] == "aten.abs"
    assert torch.equal(torch.get_rng_state(), generator)


def test_is_not_misled_by_empty_tensors_or_strided_views():
    def function(x):
        y = torch.empty(2, 3).t()
        y[:1] = x[:1]
        y[1:] = x[1:]
        return y.as_strided((2, 2), (1, 2)).sin()

    ferrule.register_lowering(aten.sin)(torch.cos)
    assert culprit(failure(function, torch.randn(3, 2)))[0] == "aten.sin"


def test_keeps_the_overlap_of_arguments(captures):
    x = torch.arange(4.0)
    ferrule.verify(lambda a, b: a.mul_(2).sum() + b, (x[:3], x[1:]))
    assert len(captures) == 2 and x.tolist() == [0, 1, 2, 3]


def test_finds_a_fault_that_needs_fusion(monkeypatch):
    compile_text = _native.compile

    def faulty(text, *args, **kwargs):
        fused = "aten.sin" in text and text.count("\noutput ") == 1
        return compile_text(
            text.replace("aten.cos", "aten.tan") if fused else text, *args, **kwargs
        )

    monkeypatch.setattr(_native, "compile", faulty)
    monkeypatch.setenv("FERRULE_CACHE_BYTES", "0")
    message = failure(lambda x: (x + 1).sin().cos().exp().neg(), torch.randn(5))
    assert culprit(message)[0] == "aten.cos" and "only when it is fused" in message


def test_model_that_changes_under_capture():
    message = failure(lambda x: (x, x) if torch.compiler.is_compiling() else (-x,), torch.ones(2))
    assert "result[1]: only the compiled model returns it" in message
    assert "result[0]: 2 of 2" in message and "No operator diverges" in message


def test_model_that_cannot_be_compiled_does_not_pass():
    with pytest.raises(ferrule.UnsupportedError, match=r"(?s)tensor's values.*nothing to verify"):
        ferrule.verify(lambda x: x if x[0] > 0 else -x, (torch.ones(3),))
