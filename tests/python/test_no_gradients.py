"""A backward pass through what `optimize` returns fails clearly, and harms nothing else."""

import pytest
import torch
from support import assert_matches, assert_same_aliasing
from torch import nn

import ferrule


def assert_refuses_gradients(loss):
    with pytest.raises(ferrule.Error, match=r"for inference.*torch\.compile"):
        loss.sum().backward()


@pytest.mark.parametrize("make", [torch.Tensor.requires_grad_, nn.Parameter])
def test_gradient_is_refused_rather_than_incomplete(make):
    model, x = nn.Linear(3, 3), make(torch.randn(2, 3))
    fast = ferrule.optimize(model, (x,))
    assert_matches(fast(x), model(x))
    assert_refuses_gradients(fast(x) + x)
    (fast(x).detach() + x).sum().backward()
    with torch.no_grad():
        assert not fast(x).requires_grad


def test_results_keep_their_aliasing_and_untouched_arguments_stay_plain():
    def function(x, other):
        y = x * 2
        return y, y[1:], x.argmax(), other, x[1:]

    x, other = torch.randn(3, requires_grad=True), torch.randn(3)
    fast = ferrule.optimize(function, (x, other))
    results = fast(x, other)
    assert_same_aliasing((x, other, results), (x, other, function(x, other)))
    assert [result.requires_grad for result in results] == [True, True, False, False, True]
    assert_refuses_gradients(results[1])
    assert_refuses_gradients(results[4])
    assert results[3] is other and x.is_leaf


def test_gradient_through_a_written_argument_is_refused():
    x = torch.randn(3, requires_grad=True)
    fast = ferrule.optimize(lambda y: y.mul_(2), (torch.ones(3),))
    y = x + 1
    fast(y)
    assert_refuses_gradients(y)


def test_state_stays_plain():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x)

    x = torch.ones(3, requires_grad=True)
    fast = ferrule.optimize(Total(), (x,))
    fast(x)
    assert fast.total.tolist() == [1, 1, 1] and not fast.total.requires_grad


def test_fallback_refuses_gradients_too():
    x = torch.randn(3, requires_grad=True)
    with pytest.warns(UserWarning, match="whole graph"):
        fast = ferrule.optimize(lambda x: (x * (2 if x.max() > -9 else 3))[1:], (x,), fallback=True)
    assert_refuses_gradients(fast(x))


def test_module_can_feed_a_layer_that_trains():
    x, head = torch.randn(2, 3), nn.Linear(3, 1)
    features = ferrule.optimize(nn.Linear(3, 3), (x,))(x)
    head(features).sum().backward()
    assert_matches(head.weight.grad[0], features.sum(0))
