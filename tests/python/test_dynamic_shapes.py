"""Sizes that vary between calls: what is captured when, and that every size is right."""

import math
import numbers

import pytest
import torch
from support import assert_matches, assert_same_aliasing, via_backend
from torch import nn
from torch.export import Dim

import ferrule
from ferrule import _specializer

BATCH, LENGTH = Dim("batch"), Dim("length", max=64)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 8)
        self.positions = nn.Parameter(torch.randn(64, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, ids, padding):
        hidden = self.tokens(ids) + self.positions[: ids.shape[1]]
        return self.layer(hidden, src_key_padding_mask=padding)


def padded(batch, length):
    padding = torch.arange(length) >= torch.randint(1, length + 1, (batch, 1))
    return torch.randint(11, (batch, length)), padding


@pytest.mark.parametrize("example_batch", [1, 5])
@pytest.mark.parametrize(
    "spec",
    [
        True,
        {"ids": {0: BATCH, 1: LENGTH}, "padding": (BATCH, LENGTH)},
        ((Dim.DYNAMIC, Dim.AUTO), {0: Dim.AUTO, 1: Dim.DYNAMIC}),
    ],
    ids=["true", "named", "hints"],
)
def test_batch_and_length_vary_without_capturing_again(spec, example_batch, captures):
    model = Encoder().eval()
    fast = ferrule.optimize(model, padded(example_batch, 5), dynamic_shapes=spec)
    for sizes in [(1, 5), (1, 33), (2, 2), (3, 17), (17, 3), (8, 8), (2, 63)]:
        args = padded(*sizes)
        assert_matches(fast(*args), model(*args))
    assert len(captures) == 2


def test_convolution_takes_any_batch_and_keeps_a_channel_of_one(captures):
    model = nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.ReLU(True), nn.Conv2d(4, 3, 1)).eval()
    fast = ferrule.optimize(model, (torch.randn(1, 1, 9, 9),), dynamic_shapes=True)
    for sizes in [(1, 1, 200, 150), (2, 1, 9, 12), (40, 1, 7, 7)]:
        x = torch.randn(sizes)
        assert_matches(fast(x), model(x))
    assert len(captures) == 2
    with pytest.raises(ferrule.Error, match=r"'input' has shape \[2, 3, 9, 9\]"):
        fast(torch.randn(2, 3, 9, 9))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.shape[0] == 1 else x - 1,
        lambda x: x + 1 if x.shape[0] > x.shape[1] else x - 1,
        lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1,
        lambda x: x + 1 if x.shape[0] ** 0.5 > 2 else x - 1,
        lambda x: x.squeeze(),
        lambda x: x[:4].sum(0) * len(x),
        lambda x: x.new_ones(int(x.shape[0] * 1.7)),
        lambda x: (x.t()[1:], x.shape, x.shape[0] / 2, x.shape[0] > 3),
    ],
)
def test_code_that_depends_on_sizes_is_right_at_every_size(function):
    fast = ferrule.optimize(function, (torch.randn(3, 3),), dynamic_shapes=True)
    for sizes in [(3, 3), (1, 3), (5, 3), (6, 7), (2, 1), (0, 3), (3, 3)]:
        x = torch.randn(sizes)
        assert_matches(fast(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[0],
        lambda x: x * (1 / math.sqrt(x.shape[0])),
        lambda x: x.shape[0] ** -0.5 - x,
        lambda x: x.long() * (x.shape[0] / 3),
        lambda x: x * torch.tensor(x.shape[0]),
        lambda x: torch.full_like(x, x.shape[0]) + torch.full([], x.shape[0] / 7),
    ],
)
def test_numbers_computed_from_sizes_stay_symbolic(function, captures):
    fast = ferrule.optimize(function, (torch.randn(3),), dynamic_shapes=[[Dim("n", min=2)]])
    for size in (3, 4, 50):
        x = torch.randn(size) * 5
        assert_matches(fast(x), function(x))
    assert len(captures) == 1


def test_sizes_that_are_equal_by_accident_stay_independent(captures):
    def function(a, b):
        return a[:, None] * b

    fast = ferrule.optimize(function, (torch.randn(4), torch.randn(4)), dynamic_shapes=True)
    count = len(captures)
    a, b = torch.randn(3), torch.randn(9)
    assert_matches(fast(a, b), function(a, b))
    assert len(captures) == count


def test_slices_of_a_larger_tensor_share_one_capture(captures):
    def function(x):
        return x * 2, x[:, 1:]

    fast = ferrule.optimize(function, (torch.randn(4, 9)[:, :5],), dynamic_shapes=True)
    count = len(captures)
    for x in (torch.randn(3, 20)[:, 2:9], torch.randn(6, 7)[1:, :4]):
        assert_matches(fast(x), function(x))
        assert_same_aliasing((x, fast(x)), (x, function(x)))
    assert len(captures) == count


def test_an_int_may_vary(captures):
    def function(x, count):
        return x.repeat(count) + count

    x = torch.randn(3)
    fast = ferrule.optimize(function, (x, 4), dynamic_shapes=(None, Dim.DYNAMIC))
    for count in (4, 7, 2, 1, 0):
        assert_matches(fast(x, count), function(x, count))
    assert len(captures) == 3


def test_declared_ranges_and_ties_are_enforced():
    half = Dim("half", min=2, max=9)

    def function(a, b):
        return a.sum() + b.sum()

    spec = {"a": {0: 2 * half}, "b": {0: half + 1}}
    fast = ferrule.optimize(function, (torch.ones(6), torch.ones(4, 2)), dynamic_shapes=spec)
    assert fast(torch.ones(18), torch.ones(10, 2)) == 38
    for a, b, message in [
        (6, (5, 2), r"'b' must have shape \[half\+1, 2\], but got \[5, 2\].*makes half 3"),
        (7, (4, 2), r"'a' must have shape \[2\*half\], but got \[7\]"),
        (20, (11, 2), "half must be at least 2 and at most 9"),
        (2, (2, 2), "half must be at least 2"),
        (6, (4, 3), r"to let b.shape\[1\] vary"),
    ]:
        with pytest.raises(ferrule.Error, match=message):
            fast(torch.ones(a), torch.ones(b))


def test_a_named_size_that_the_model_fixes_is_refused():
    with pytest.raises(ferrule.UnsupportedError, match=r"lets x.shape\[0\] vary; the model fixes"):
        ferrule.optimize(lambda x: x.view(2, 3), (torch.ones(6),), dynamic_shapes=[{0: BATCH}])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"y": {0: BATCH}}, "names 'y', but the arguments are"),
        ({"x": {2: BATCH}}, "each of its 1 axes"),
        ({"x": {0: "batch"}}, "use a torch.export.Dim"),
        ((None, None), "has 2 entries"),
        ({"x": {0: Dim("n", min=4)}}, "n must be at least 4"),
        ("all", "must be a dict, a tuple or True"),
    ],
)
def test_malformed_dynamic_shapes(spec, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.optimize(lambda x: x + 1, (torch.ones(3),), dynamic_shapes=spec)


def test_the_number_of_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(_specializer, "VARIANT_LIMIT", 3)
    fast = ferrule.optimize(lambda x: x * len(x), (torch.ones(2),), dynamic_shapes=True)
    with pytest.warns(UserWarning, match="more than 3 programs"):
        assert [fast(torch.ones(size))[0] for size in (3, 4, 5, 2)] == [3, 4, 5, 2]
    assert len(fast._specializer.variants) == 3


def test_sizes_that_the_model_rejects_name_the_argument_and_what_was_expected():
    example = torch.ones(1, 4), torch.ones(1, 4)
    fast = ferrule.optimize(lambda ids, mask: ids * mask, example, dynamic_shapes=True)
    with pytest.raises(ferrule.Error, match=r"argument '\w+': expected sizes \[2, \d\], got"):
        fast(torch.ones(2, 8), torch.ones(2, 5))


def test_a_convolution_fixes_the_taps_of_a_weight_that_is_an_argument():
    convolve = torch.nn.functional.conv2d
    args = torch.randn(2, 3, 9, 9), torch.randn(4, 3, 3, 3)
    fast = ferrule.optimize(lambda x, w: convolve(x, w), args, dynamic_shapes=True)
    args = torch.randn(3, 3, 7, 12), torch.randn(5, 3, 3, 3)
    assert_matches(fast(*args), convolve(*args))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
@pytest.mark.parametrize("entry", ["optimize", "backend"])
def test_true_division_of_integers_gives_floats_at_every_size(entry, dtype):
    def quotients(a, b):
        ratio = a / b
        return ratio, a / 4, ratio.long(), torch.ones(2, dtype=ratio.dtype)

    def operands(size):
        return torch.arange(size).to(dtype), torch.full((size,), 3).to(dtype)

    if entry == "optimize":
        fast = ferrule.optimize(quotients, operands(5), dynamic_shapes=True)
    else:
        fast = via_backend(quotients, dynamic=True)
    for size in (5, 9):
        assert_matches(fast(*operands(size)), quotients(*operands(size)))


@pytest.mark.parametrize("divisor", [lambda n: -2, lambda n: 9 - n, lambda n: n - 9])
def test_a_quotient_divided_by_a_negative_number(divisor):
    def function(x):
        return x * (x.shape[0] // 7 // divisor(x.shape[0]))

    fast = ferrule.optimize(function, (torch.ones(11),), dynamic_shapes=True)
    for size in (11, 5, 8, 15, 30):
        assert_matches(fast(torch.ones(size)), function(torch.ones(size)))


def test_a_program_that_was_exported_with_an_integer_quotient_is_refused():
    class Ratio(nn.Module):
        def forward(self, a):
            return a / 3, torch.div(a, 3, rounding_mode="floor")

    a = torch.arange(5)
    program = torch.export.export(Ratio(), (a,))
    assert_matches(ferrule.optimize(program, (a,))(a), Ratio()(a))
    division = next(node for node in program.graph.nodes if node.op == "call_function")
    division.meta["val"] = a
    with pytest.raises(ferrule.Error, match=r"true division .* torch\.int64"):
        ferrule.optimize(program, (a,))


@pytest.mark.parametrize(
    "number, kinds",
    [
        (lambda n: n * 2, (int, numbers.Integral)),
        (lambda n: n / 2, (float, numbers.Real)),
        (lambda n: n > 2, (bool, int)),
    ],
)
def test_a_varying_number_passes_for_a_plain_one(number, kinds):
    def model(x):
        value = number(x.shape[0])
        return x + [isinstance(value, kind) for kind in (*kinds, str, torch.Tensor)].count(True)

    fast = ferrule.optimize(model, (torch.ones(4),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_matches(fast(torch.ones(7)), torch.full((7,), 3.0))
    assert "__getattribute__" not in vars(torch.SymInt)
