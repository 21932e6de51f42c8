"""The torch.compile backend: live and frozen weights, Dynamo's dynamic shapes, and gradients."""

import copy

import pytest
import torch
from support import ENTRY_POINTS, assert_matches, graphs_without_ferrule, via_backend
from torch import nn

import ferrule


def network():
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))
    model[1].running_mean.normal_()
    return model.eval()


@torch.no_grad()
def test_parameters_are_live(captures):
    model, x = network(), torch.randn(4, 5)
    fast = via_backend(model)
    assert_matches(fast(x), model(x))
    model[0].weight.data.mul_(2)
    model[3].bias = nn.Parameter(torch.randn(3))
    assert_matches(fast(x), model(x))
    assert "\nweight " not in captures[0]


@torch.no_grad()
def test_weights_at_odd_addresses_as_in_some_safetensors_files():
    model, x = nn.Linear(37, 41), torch.randn(19, 37)
    for parameter in model.parameters():
        odd = torch.frombuffer(bytearray(parameter.nbytes + 1), dtype=torch.float32, offset=1)
        parameter.data = odd.view_as(parameter).copy_(parameter)
    assert model.weight.data_ptr() % 2 == 1
    assert_matches(via_backend(model)(x), model(x))


@torch.no_grad()
def test_freeze_keeps_each_modules_own_weights(captures):
    first, second, x = network(), network(), torch.randn(4, 5)
    fast = via_backend(lambda model, x: model(x), freeze=True)
    expected = [first(x), second(x)]
    assert_matches([fast(first, x), fast(second, x)], expected)
    first[0].weight.mul_(2)
    assert_matches([fast(first, x), fast(second, x)], expected)
    assert captures[0].count("\ninput ") == 1


@torch.no_grad()
def test_freeze_leaves_state_live():
    model, x = network().train(), torch.randn(4, 5)
    reference = copy.deepcopy(model)
    fast = via_backend(model, freeze=True)
    for _ in range(2):
        assert_matches(fast(x), reference(x))
    assert_matches(model.state_dict(), reference.state_dict())


@torch.no_grad()
def test_freeze_sees_a_buffer_that_other_code_writes():
    model, x = network(), torch.randn(4, 5)
    fast = via_backend(model, freeze=True)
    fast(x)
    model[1].running_mean.add_(1)
    assert_matches(fast(x), model(x))


@torch.no_grad()
def test_dynamic_shapes_and_symbolic_numbers(captures):
    def function(x, count, scale):
        return x.flatten().repeat(count) * scale / x.shape[0], x.shape[1] + count

    def run(compile):
        fast = compile(function)
        for rows, columns, count, scale in [(3, 4, 2, 0.5), (5, 2, 7, 1.25), (9, 9, 3, -3.0)]:
            x = torch.randn(rows, columns)
            assert_matches(fast(x, count, scale), function(x, count, scale))

    run(lambda model: via_backend(model, dynamic=True))
    # An old Dynamo takes a float for a constant until it has changed.
    assert len(captures) == graphs_without_ferrule(run, dynamic=True) <= 2


@torch.no_grad()
def test_numbers_that_change_between_calls():
    def function(x, shift, eps):
        return nn.functional.layer_norm(x, [4], eps=eps) + shift

    fast = via_backend(function)
    x = torch.randn(2, 4)
    for shift, eps in [(2, 0.5), (5, 0.25), (-3, 2.0), (1, 0.25), (0, 0.1)]:
        assert_matches(fast(x, shift, eps), function(x, shift, eps))


@torch.no_grad()
def test_graph_breaks(captures):
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 1

    fast = via_backend(function)
    for x in (torch.ones(3), -torch.ones(3)):
        assert_matches(fast(x), function(x))
    assert len(captures) == 3


def gradients(function, tensors, *args):
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((result * result).sum() for result in results if result.requires_grad)
    flags = [result.requires_grad for result in results]
    return results, flags, torch.autograd.grad(loss, tensors, allow_unused=True)


@pytest.mark.parametrize("freeze", [False, True])
def test_forward_and_backward_are_compiled_without_no_grad(freeze, captures):
    model, x = network(), torch.randn(4, 5, requires_grad=True)
    tensors = [x, *model.parameters()]
    actual = gradients(via_backend(model, freeze=freeze), tensors, x)
    assert_matches(actual, gradients(model, tensors, x))
    assert len(captures) == 2


def test_backward_does_not_repeat_writes_to_buffers():
    model, x = network().train(), torch.randn(4, 5)
    reference = copy.deepcopy(model)
    actual = gradients(via_backend(model), [model[0].weight], x)
    assert_matches(actual, gradients(reference, [reference[0].weight], x))
    assert_matches(model.state_dict(), reference.state_dict())


def test_a_change_of_grad_mode_outlives_the_graph():
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        via_backend(function)(torch.ones(2))
        assert not torch.is_grad_enabled()


def test_inference_mode_and_autocast():
    model, x = nn.Linear(5, 3), torch.randn(4, 5)
    fast = via_backend(model)
    with torch.inference_mode():
        assert_matches(fast(x + 1), model(x + 1))
        with torch.autocast("cpu"):
            assert fast(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "function",
    [lambda x, a: x * (a * 0 + 1), lambda x, a: x * (a - a), lambda x, a: x.add(x, alpha=-2 * a)],
)
def test_a_varying_float_is_not_taken_for_a_real_number(function):
    x = torch.randn(3)
    for numbers in ((2.0, torch.inf), (torch.inf, 3.0, torch.nan)):
        fast = via_backend(function, dynamic=True)
        for number in numbers:
            assert_matches(fast(x, number), function(x, number))


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_autocast_reaches_what_composite_operators_call(entry_point):
    gru = nn.GRU(4, 4).eval()

    def model(a, b):
        with torch.autocast("cpu", enabled=False):
            exact = torch.einsum("ij,jk->ik", a, b)
        products = torch.einsum("ij,jk->ik", a, b), torch.tensordot(a, b, 1), torch.inner(a, b)
        others = torch.linalg.multi_dot([a, b, a]), torch.einsum("ij,ij->ij", a, b), a.softmax(0)
        return exact, products, others

    a, b = torch.randint(-2, 3, (2, 4, 4)).float()
    with torch.no_grad(), torch.autocast("cpu"):
        assert_matches(entry_point(model, (a, b))(a, b), model(a, b))
        assert ferrule.optimize(gru, (a,))(a)[0].dtype == gru(a)[0].dtype
