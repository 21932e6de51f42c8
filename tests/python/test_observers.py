"""Tracers and forward-mode AD cannot see into compiled code, and never get a wrong result."""

import pytest
import torch
from support import assert_matches, via_backend
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import ferrule

X = torch.arange(4.0)
TRACERS = {
    "make_fx": lambda function: make_fx(lambda x: function(x))(X),
    "pre_dispatch": lambda function: make_fx(lambda x: function(x), pre_dispatch=True)(X),
}
if hasattr(torch.jit, "trace"):
    TRACERS["jit"] = lambda function: torch.jit.trace(lambda x: function(x), X, check_trace=False)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Affine(nn.Module):
    def forward(self, x):
        return x * 2 + 1


def optimized(folder):
    return ferrule.optimize(Affine().eval(), (X,))


def loaded(folder):
    optimized(folder).save(folder / "model.ferrule")
    return ferrule.load(folder / "model.ferrule")


def kernel(folder):
    return ferrule.kernel(lambda x: x * 2 + 1, (X,))


def accelerated(folder):
    return ferrule.accelerate(Affine().eval())


def backend(folder):
    return via_backend(Affine())


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("make", [optimized, loaded])
def test_a_tracer_is_refused(make, tracer, tmp_path):
    fast = make(tmp_path)
    with pytest.raises(ferrule.Error, match="cannot be traced"):
        TRACERS[tracer](fast)
    with torch.device("cpu"):  # a mode that traces nothing
        assert_matches(fast(X), X * 2 + 1)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("make", [kernel, accelerated])
def test_a_tracer_sees_the_original(make, tracer, tmp_path):
    traced = TRACERS[tracer](make(tmp_path))
    assert_matches(traced(X + 1), X * 2 + 3)


@pytest.mark.parametrize("make", [optimized, loaded, kernel, accelerated, backend])
def test_a_dual_tensor_is_refused(make, tmp_path):
    fast = make(tmp_path)
    with forward_ad.dual_level():
        assert_matches(fast(X), X * 2 + 1)
        with pytest.raises(ferrule.Error, match="dual tensor"):
            fast(forward_ad.make_dual(X, torch.ones(4)))


def test_with_fallback_a_dual_tensor_runs_in_pytorch():
    fast = via_backend(Affine(), fallback=True)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="dual tensors"):
        fast(X)  # some versions of Dynamo compile nothing for a dual tensor
        result = forward_ad.unpack_dual(fast(forward_ad.make_dual(X, torch.ones(4))))
    assert_matches(result.tangent, torch.full((4,), 2.0))
