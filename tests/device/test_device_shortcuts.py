"""A repeated call runs no Python, and still tells apart all that changes its result."""

import sys

import pytest
import torch
from support import assert_matches


def both(function, *args):
    actual = function(*(x.to("ferrule") if isinstance(x, torch.Tensor) else x for x in args))
    return actual.cpu(), function(*args)


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="needs DLPack's C table"
)
def test_a_repeated_call_runs_no_python():
    x, calls = torch.ones(2, 3).to("ferrule"), []
    for scale in (2.0, 3.0):
        calls.clear()
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        result = x.mul_(scale).max(1)
        sys.setprofile(None)
    assert not calls and result.values.tolist() == [6, 6]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_numbers(dtype):
    x = torch.arange(1, 7).to(dtype)
    for number in 2 * [2, -3, 2**40, 0.5, 0.0, -0.0, float("inf"), float("nan"), 1e39, True]:
        actual, expected = both(torch.mul, x, number)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert actual.nan_to_num().signbit().equal(expected.nan_to_num().signbit())


def test_layouts_options_and_lazy_values():
    x = torch.arange(9.0).view(3, 3)
    for function in 2 * [
        lambda x: x.sum(0),
        lambda x: x.sum(1),
        lambda x: x.T.sum(1),
        lambda x: x[1:].sum(1),
        lambda x: x[:2].sum(1),
        lambda x: x.sum(1, keepdim=True),
        lambda x: x.sum(1, dtype=torch.float64),
        lambda x: torch._neg_view(x).sum(1),
        lambda x: torch.div(x, 2, rounding_mode="floor"),
        lambda x: torch.div(x, 2, rounding_mode=None),
        lambda x: torch.neg(x, out=x.new_empty(0)),
    ]:
        assert_matches(*both(function, x))


def test_the_default_dtype():
    x = torch.arange(4)
    assert_matches(*both(torch.sin, x))
    torch.set_default_dtype(torch.float64)
    try:
        assert_matches(*both(torch.sin, x))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_call_like_a_good_one_may_overlap_or_fail():
    x, y = torch.ones(2, 4).to("ferrule")
    assert x.add_(y).add_(x).tolist() == [4] * 4
    assert x[torch.tensor([1]).to("ferrule")].item() == 4
    with pytest.raises(IndexError, match="out of bounds"):
        x[torch.tensor([4]).to("ferrule")]
    with pytest.raises(RuntimeError, match="same device"):
        x.add_(torch.ones(4))
