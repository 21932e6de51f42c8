"""Results have eager's strides, also where they follow from the strides of axes of size 1."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from programs.arguments import LAYOUTS, Argument
from support import assert_matches, assert_same_aliasing, via_backend

import ferrule
from ferrule import _compat, _layouts

aten = torch.ops.aten
SHAPES = [(1, 3, 1, 1), (2, 1, 3, 2), (2, 3, 1, 2), (1, 2, 2, 1), (2, 3, 1), (3, 1), (1, 1, 2)]
CALLS = {
    aten.neg.default: lambda x, y: [x],
    aten.add.Tensor: lambda x, y: [x, y],
    aten.mul.Tensor: lambda x, y: [x, 2],
    aten.rsub.Tensor: lambda x, y: [x, y[:1]],
    aten.lt.Tensor: lambda x, y: [x.double()[..., :1].expand_as(x), y],
    aten.where.self: lambda x, y: [y > 0, x, y[0]],
    aten.clamp.default: lambda x, y: [x, 0, 1],
    aten.isinf.default: lambda x, y: [x.int()],
    aten.nan_to_num.default: lambda x, y: [x],
    aten.masked_fill.Scalar: lambda x, y: [x, y > 0, 1],
    aten.flip.default: lambda x, y: [x, [0]],
    aten.roll.default: lambda x, y: [x, [1], [1]],
    aten.cat.default: lambda x, y: [[x, y], 1],
    aten.stack.default: lambda x, y: [[x, y], 0],
    aten.floor_divide.default: lambda x, y: [x, y],
    aten.index_fill.int_Scalar: lambda x, y: [x, 0, ROWS, 1],
}
ROWS, GRID = torch.zeros(3, dtype=torch.int64), torch.zeros(3, 2, dtype=torch.int64).T
INDICES = [[ROWS], [None, ROWS], [GRID], [None, GRID], [ROWS, GRID], [GRID, None, ROWS], [ROWS[0]]]


def tensor(shape, layout):
    argument = Argument(torch.float32, shape, layout)
    return argument.within(torch.randn(argument.end()))


@pytest.mark.parametrize("operator", CALLS, ids=str)
def test_a_rule_gives_the_strides_of_eager(operator):
    fakes = _compat.Fakes()
    for shape, first, second in itertools.product(SHAPES, LAYOUTS, LAYOUTS):
        args = CALLS[operator](tensor(shape, first), tensor(shape, second))
        result = operator(*args)
        # A result is replaced only if the rule disagrees with it.
        assert _layouts.corrected(fakes, operator, args, {}, result) is result, (shape, first)


@pytest.mark.parametrize("indices", INDICES)
def test_indexing_has_the_strides_of_eager(indices):
    fakes = _compat.Fakes()
    for shape, layout in itertools.product([*SHAPES[:5], (2, 3, 4, 5)], LAYOUTS):
        args = [tensor(shape, layout), indices]
        result = aten.index.Tensor(*args)
        assert _layouts.corrected(fakes, aten.index.Tensor, args, {}, result) is result, shape


@pytest.mark.parametrize("dynamic", [False, True])
def test_indexed_results_keep_the_order_of_their_axes(dynamic):
    def function(x, mask, grid):
        return x[mask], x[grid], x[:, :, grid]

    x = tensor((3, 5, 4, 6), "channels_last")
    fast = ferrule.optimize(function, (x, ROWS == 0, GRID), dynamic_shapes=dynamic)
    for mask in ([True, False, True], [False, True, False], [False] * 3):
        args = x, torch.tensor(mask), GRID
        assert_matches(fast(*args), function(*args))
        assert_same_aliasing(fast(*args), function(*args))


def normalized(x):
    return F.batch_norm(x, torch.zeros(x.shape[1]), torch.ones(x.shape[1]))


MISJUDGED = {
    "index_fill": lambda x: x.index_fill(0, ROWS, 1),
    "floor_divide": lambda x: x // 2,
    "batch_norm": normalized,
    "instance_norm": F.instance_norm,
    "logsigmoid": F.logsigmoid,
    "normal": lambda x: torch.normal(x, x * 0),
    "nll_loss": lambda x: F.nll_loss(x[..., 0], (x[:, 0, ..., 0] > 0).long(), reduction="none"),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "reflection": lambda x: F.pad(x, [1] * 6, "reflect"),
    "replication": lambda x: F.pad(x, [1] * 6, "replicate"),
}


@pytest.mark.parametrize("name", MISJUDGED)
def test_results_of_permuted_arguments_with_gaps(name):
    reversed_axes = torch.randn(2, 3, 3, 4, 3).permute(4, 3, 2, 1, 0)[1:]
    channels_last = torch.randn(2, 3, 3, 2, 6).movedim(-1, 1)[:, :4]
    function = MISJUDGED[name]
    for x in (reversed_axes, channels_last):
        fast = ferrule.optimize(lambda x: function(x), (x,))
        assert_matches(fast(x), function(x))
        assert_same_aliasing(fast(x), function(x))


def test_training_through_a_batch_norm_between_transposes():
    def function(x, weight):
        mean, variance = torch.zeros(4), torch.ones(4)
        normal = F.batch_norm(x.transpose(1, 2), mean, variance, training=True)
        return F.logsigmoid(normal).transpose(1, 2) @ weight + normal.transpose(1, 2) @ weight

    args = torch.randn(3, 5, 4, requires_grad=True), torch.randn(4, 2, requires_grad=True)
    seed = torch.randn(3, 5, 2)
    actual, expected = via_backend(function)(*args), function(*args)
    assert_matches(actual, expected)
    assert_matches(*(torch.autograd.grad(y, args, seed) for y in (actual, expected)))


def after_elements(x):
    padded = F.pad(x.relu(), (2, -1))
    return padded, F.pad(x.masked_fill(x > 0, 3), (1, 1)), F.pad(x * 2, (1, 1))


def upsampled(x):
    return F.interpolate(x[:, :, 0].transpose(0, 1), scale_factor=2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [after_elements, upsampled])
def test_arguments_that_differ_only_on_axes_of_size_one(function, dynamic):
    fast = ferrule.optimize(function, (torch.randn(2, 5, 1, 1),), dynamic_shapes=dynamic)
    for layout in ("contiguous", "channels_last"):
        x = tensor((2, 5, 1, 1), layout)
        assert_matches(fast(x), function(x))
        assert_same_aliasing(fast(x), function(x))


def test_a_grey_image_can_be_flattened_after_a_convolution():
    weight = torch.randn(4, 1, 3, 3)

    def function(image):
        return F.conv2d(image.permute(0, 3, 1, 2).relu(), weight).view(2, -1)

    image = torch.randn(2, 5, 5, 1)
    assert_matches(ferrule.optimize(function, (image,))(image), function(image))
