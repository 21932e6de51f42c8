"""The operator table against eager PyTorch: values, run-time errors and refusals."""

import pytest
import torch
import torch.nn.functional as F
from operator_cases import GROUPS
from support import assert_matches

import ferrule


@pytest.mark.parametrize("name", GROUPS)
def test_matches_eager(name):
    group = GROUPS[name]
    args = group.make(3)
    assert_matches(ferrule.optimize(group.compute, args)(*args), group.compute(*args))


@pytest.mark.parametrize(
    "name", ["views", "assembly", "indexing", "pools", "resampling", "antialiasing", "sorts"]
)
def test_matches_eager_as_a_size_varies(name):
    group = GROUPS[name]
    example = group.make(7)
    fast = ferrule.optimize(group.compute, example, dynamic_shapes=group.varying_axes())
    for size in (7, 4, 10):
        args = group.make(size)
        assert_matches(fast(*args), group.compute(*args))


def test_long_rows_of_integers_are_sorted_stably():
    def orders(x):
        keys = (x, x.int(), x.to(torch.uint8), x > 0)
        return [k.argsort(stable=True, descending=down) for k in keys for down in (False, True)]

    limits = torch.iinfo(torch.int64)
    example = torch.zeros(5, 300, dtype=torch.int64)
    fast = ferrule.optimize(orders, (example,), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    for length in (255, 256, 257, 5000):
        wide = torch.randint(limits.min, limits.max, (length,))
        wide[:4] = torch.tensor([limits.max, limits.min, limits.max, limits.min])
        ties = torch.randint(-40, 40, (length,))
        ordered = ties.sort().values
        x = torch.stack([wide, ties, ties << 50, ordered, ordered.roll(-1)])
        assert_matches(fast(x), orders(x))


@pytest.mark.parametrize("dynamic_shapes", [None, True])
def test_scatters_touch_nothing_else_in_a_partial_vector(dynamic_shapes):
    def scatter(x, rows):
        marked = x.clone()
        marked[rows[0], torch.arange(x.shape[1])] = 1
        return x.scatter(0, rows, 5.0), x.scatter_add(0, rows, x[:1]), marked

    for width in (7, 21):
        args = torch.randn(4, width), torch.randint(1, 4, (1, width))
        fast = ferrule.optimize(scatter, args, dynamic_shapes=dynamic_shapes)
        assert_matches(fast(*args), scatter(*args))


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, i: x[i], -5, "index out of range in aten.index"),
        (lambda x, i: F.embedding(i, x), -1, "index out of range in aten.embedding"),
        (lambda x, i: x.gather(0, i[:, None]), 4, "index out of range in aten.gather"),
        (lambda x, i: x.index_add(0, i, x[:2]), 2**40, "index out of range in aten.index_add"),
        (lambda x, i: x.long() // i, 0, "integer division by zero in aten.floor_divide"),
        (lambda x, i: F.binary_cross_entropy(i / 4, x[0].sigmoid()), 5, "between 0 and 1"),
        (lambda x, i: torch.segment_reduce(x, "sum", lengths=i), 2, "lengths do not add up"),
        (lambda x, i: torch.segment_reduce(x, "max", offsets=i), 0, "negative length"),
        (lambda x, i: F.one_hot(i, 4), 4, "smaller than num_classes"),
        (lambda x, i: 7 % i, 0, "integer division by zero in aten.remainder"),
    ],
)
def test_bad_values_raise_and_the_next_call_works(function, bad, message):
    x, good = torch.randn(4, 2) * 9, torch.tensor([1, 3])
    fast = ferrule.optimize(function, (x, good))
    with pytest.raises(ferrule.Error, match=message + r".* at .*test_operators\.py"):
        fast(x, torch.tensor([1, bad]))
    assert_matches(fast(x, good), function(x, good))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.eigvals(x[..., :3]), "aten.linalg_eig"),
        (lambda x: x.to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (lambda x: F.interpolate(x.byte()[None], 5, mode="bilinear"), "interpolation of u8"),
    ],
)
def test_refuses_what_it_cannot_compile_exactly(function, message):
    with pytest.raises(ferrule.UnsupportedError, match=message):
        ferrule.optimize(function, (torch.rand(2, 3, 4),))


@pytest.mark.parametrize("dynamic_shapes", [None, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_few_terms_cancel_as_in_eager(dtype, dynamic_shapes):
    def function(x, scale):
        return x.sum(1), x.mean(1), x[0].sum(), (x[0, :, None] * scale).sum(0)

    for terms in ([0.42, -0.5, 0.08], [1e20, -1e20, 1, 0], [1, 1e20, -1e20, 2]):
        args = torch.tensor([terms] * 2, dtype=dtype), torch.ones(2, dtype=dtype)
        fast = ferrule.optimize(function, args, dynamic_shapes=dynamic_shapes)
        assert_matches(fast(*args), function(*args))


def test_a_deep_product_keeps_terms_that_follow_a_large_one():
    x, weight = torch.zeros(7, 510), torch.ones(510, 70)
    x[:, 0], x[:, 256:] = 2**24, 1  # adding 1 to this changes nothing in float32
    for function, args in [(torch.mm, (x, weight)), (lambda x: x @ weight, (x,))]:
        assert (ferrule.optimize(function, args)(*args) == 2**24 + 254).all()
