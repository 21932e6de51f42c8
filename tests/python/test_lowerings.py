"""Operators that the user defines with `register_lowering`, and custom operators without one."""

import warnings

import pytest
import torch
from support import ENTRY_POINTS, assert_matches, assert_same_aliasing, via_backend, via_optimize
from torch.nn import functional

import ferrule

aten = torch.ops.aten


@torch.library.custom_op("lowerings::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float = 2.0, *, shift: float = 1.0) -> torch.Tensor:
    return (x * factor + shift).contiguous()


@scale.register_fake
def _(x, factor=2.0, *, shift=1.0):
    return x.new_empty(x.shape)


@torch.library.custom_op("lowerings::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return total.add_(x) * 2


accumulate.register_fake(lambda total, x: torch.empty_like(total))


@torch.library.custom_op("lowerings::shapeless", mutates_args=())
def shapeless(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def scaled(x):
    return scale(x.t()), scale(x, 3.0, shift=0.5).sin()


def accumulated(totals, x):
    doubled = accumulate(totals[1], x.cos())
    accumulate(totals[:, 0], x[:2])
    return doubled + totals.sum()


@pytest.mark.parametrize("via", ENTRY_POINTS)
@pytest.mark.parametrize(
    "op", [scale, torch.ops.lowerings.scale, torch.ops.lowerings.scale.default]
)
def test_supplies_a_custom_operator_with_its_defaults_and_strides(via, op):
    def lowering(x, factor, shift=99.0):
        return x * factor + shift

    assert ferrule.register_lowering(op)(lowering) is lowering
    x = torch.randn(3, 4)
    actual = via(scaled, (x,))(x)
    assert_matches(actual, scaled(x))
    assert_same_aliasing(actual, scaled(x))


@pytest.mark.parametrize("via", ENTRY_POINTS)
def test_overrides_a_native_operator_in_all_its_forms(via):
    ferrule.register_lowering(aten.sin)(lambda x: x.sin() + 1)

    def function(x):
        return x.sin(), x.clone().sin_(), torch.sin(x, out=torch.empty(5))

    x = torch.randn(5)
    assert_matches(via(function, (x,))(x), (x.sin() + 1,) * 3)


def test_supplies_an_operator_with_several_results_for_all_sizes(captures):
    @ferrule.register_lowering(aten.aminmax.default)
    def aminmax(x, dim, keepdim):
        return x.amin(dim, keepdim) - 1, x.amax(dim, keepdim)

    def function(x):
        return tuple(torch.aminmax(x, dim=1))

    fast = ferrule.optimize(function, (torch.randn(3, 4),), dynamic_shapes=True)
    count, x = len(captures), torch.randn(6, 7)
    assert_matches(fast(x), (x.amin(1) - 1, x.amax(1)))
    assert len(captures) == count


def test_not_implemented_leaves_a_call_to_ferrule():
    @ferrule.register_lowering(aten.gelu.default)
    def gelu(x, approximate):
        return x.relu() if approximate == "tanh" else NotImplemented

    def function(x):
        return functional.gelu(x), functional.gelu(x, approximate="tanh")

    x = torch.randn(5)
    assert_matches(via_optimize(function, (x,))(x), (functional.gelu(x), x.relu()))


def test_result_never_aliases_the_operand():
    ferrule.register_lowering(aten.abs)(lambda x: x)
    x = torch.ones(3)
    assert via_optimize(lambda x: x.abs().add_(1), (x,))(x).tolist() == [2, 2, 2]
    assert x.tolist() == [1, 1, 1]


def test_module_keeps_the_lowerings_that_it_was_made_with():
    x = torch.randn(3, 4)
    ferrule.register_lowering(aten.sin)(lambda x: x + 1)
    first = via_optimize(torch.sin, (x,))
    ferrule.register_lowering(aten.sin)(lambda x: x + 2)
    other_strides = x.t().contiguous().t()
    assert_matches(first(other_strides), x + 1)
    assert_matches(via_optimize(torch.sin, (x,))(x), x + 2)


def check_accumulated(compile_it):
    totals, x = torch.randn(2, 3), torch.randn(3)
    expected_totals = totals.clone()
    actual = compile_it(accumulated, (totals, x))(totals, x)
    assert_matches((actual, totals), (accumulated(expected_totals, x), expected_totals))


@pytest.mark.parametrize("via", ENTRY_POINTS)
def test_supplies_an_operator_that_writes(via):
    ferrule.register_lowering(accumulate)(lambda total, x: total.add_(x) * 2)
    check_accumulated(via)


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda x: x.sum(0), r"returns float32\[4\], but the operator returns float32\[3, 4\]"),
        (lambda x: x.double(), r"returns float64\[3, 4\], but"),
        (lambda x: (x, x), "returns 2 results, but the operator returns 1"),
        (lambda x: None, "returns 0 results"),
        (lambda x: 1.5, "returns a float"),
        (lambda x: x.mul_(2), "changes an argument"),
        (lambda x: x.unsqueeze_(0)[0], "changes an argument"),
        (lambda x: x.missing, "raised AttributeError"),
        (lambda: None, "raised TypeError"),
    ],
)
def test_faulty_lowering_is_an_error_even_with_fallback(lowering, message):
    def function(x):
        try:
            return scale(x + 1)
        except RuntimeError:
            return x

    ferrule.register_lowering(scale)(lowering)
    with pytest.raises(ferrule.Error, match=message) as caught:
        ferrule.optimize(function, (torch.randn(3, 4),), fallback=True)
    definition, call = str(caught.value).splitlines()
    assert (
        f"(test_lowerings.py:{lowering.__code__.co_firstlineno}) of lowerings.scale" in definition
    )
    assert call.endswith(f":{function.__code__.co_firstlineno + 2}  return scale(x + 1)")


def test_faulty_lowering_is_an_error_under_torch_compile():
    ferrule.register_lowering(scale)(lambda x: x.sum())
    with pytest.raises(ferrule.Error, match="the lowering <lambda>"):
        via_backend(lambda x: scale(x), fallback=True)(torch.ones(3))


def test_argument_that_the_lowering_lacks_is_not_ignored():
    ferrule.register_lowering(scale)(lambda x: x * 2 + 1)
    with pytest.raises(ferrule.Error, match="unexpected keyword argument 'shift'"):
        via_optimize(lambda x: scale(x, shift=3.0), (torch.ones(3),))


def test_lowering_needs_a_shape_function():
    ferrule.register_lowering(shapeless)(lambda x: x + 1)
    with pytest.raises(ferrule.Error, match=r"cannot be checked.*fake"):
        via_optimize(lambda x: shapeless(x), (torch.ones(3),))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (torch.sin, "takes an operator"),
        ("aten.sin", "takes an operator"),
        (aten.sin_, "out-of-place form"),
        (aten.permute.default, "share memory"),
    ],
)
def test_refuses_what_cannot_have_a_lowering(op, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.register_lowering(op)


FALLING_BACK = [
    lambda model, args: ferrule.optimize(model, args, fallback=True),
    lambda model, args: via_backend(model, fallback=True),
]


@pytest.mark.parametrize("via", FALLING_BACK, ids=["optimize", "backend"])
def test_custom_operator_falls_back_alone_with_one_warning(via):
    x = torch.randn(3, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = via(scaled, (x,))
        assert_matches([fast(x), fast(-x)], [scaled(x), scaled(-x)])
    (message,) = [str(item.message) for item in caught if "ferrule" in str(item.message)]
    assert "part of the graph" in message and "1 operator" in message
    assert "lowerings.scale" in message


@pytest.mark.parametrize("via", FALLING_BACK, ids=["optimize", "backend"])
def test_custom_operator_that_writes_falls_back_alone(via):
    with pytest.warns(UserWarning, match=r"(?s)part of the graph.*lowerings\.accumulate"):
        check_accumulated(via)


def test_custom_operator_that_writes_to_shared_memory_is_refused():
    with pytest.raises(ferrule.UnsupportedError, match="another of its arguments shares"):
        via_optimize(lambda x: accumulate(x, x), (torch.ones(3),))
