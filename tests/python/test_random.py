"""Random operators follow torch.manual_seed, and have eager's distributions."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import ENTRY_POINTS, assert_matches, via_backend
from torch import nn

import ferrule

COUNT = 20_000
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def assert_same_distribution(actual, expected, name):
    """Kolmogorov and Smirnov's test. Equal distributions fail it once in a million times."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    assert actual.stride() == expected.stride(), name
    ours, eager = (x.flatten().double().sort().values for x in (actual, expected))
    points = torch.cat([ours, eager])
    below = [torch.searchsorted(x, points, right=True) for x in (ours, eager)]
    distance = (below[0] - below[1]).abs().max() / len(ours)
    assert distance < math.sqrt(math.log(2e6) / len(ours)), name


def samples(x):
    """`x` is full of 0.25."""
    new, rows = x.clone, x.view(-1, 10, 10)
    return {
        "rand": torch.rand(x.shape, dtype=x.dtype),
        "rand_like": torch.rand_like(rows.mT),
        "randn": torch.randn(x.shape, dtype=x.dtype),
        "uniform_": new().uniform_(-3, 5),
        "normal_": new().normal_(2, 3),
        "normal of tensors": torch.normal(x, x * 8),
        "normal of a mean": torch.normal(x, 2.0),
        "normal of a deviation": torch.normal(1.0, x),
        "exponential_": new().exponential_(3),
        "geometric_": new().geometric_(0.2),
        "cauchy_": new().cauchy_(1, 2),
        "log_normal_": new().log_normal_(0.5, 0.7),
        "bernoulli": torch.bernoulli(x),
        "bernoulli_": new().bernoulli_(0.9),
        "bernoulli_ of a tensor": new().bernoulli_(x * 3),
        "random_": new().random_(),
        "randint_like": torch.randint_like(x, -3, 4),
        "dropout": F.dropout(x, 0.5),
        "native_dropout": torch.native_dropout(x, 0.75, True)[0],
        "rrelu": F.rrelu(-x.float(), 0.1, 0.9, training=True),
    }


@pytest.mark.parametrize("dtype", FLOATS)
def test_distributions(dtype):
    x = torch.full((COUNT,), 0.25, dtype=dtype)
    actual, expected = ferrule.optimize(samples, (x,))(x), samples(x)
    for name in expected:
        assert_same_distribution(actual[name], expected[name], name)
    assert actual["rand"].min() >= 0 and actual["rand"].max() < 1
    assert actual["uniform_"].min() >= -3 and actual["uniform_"].max() < 5


def integer_samples(x):
    weights = torch.tensor([0, 3, 0, 1, 0.5, 2, 0])
    return {
        "randint": torch.randint(-5, 12, x.shape),
        "up to a size": torch.randint(x.shape[0], x.shape),
        "wide": torch.randint(-(2**62), 2**62 + 2**61, x.shape),
        "random_": x.clone().random_(),
        "all bits": x.clone().random_(-(2**63), None),
        "int8": x.to(torch.int8).random_(-100, None),
        "uint8": x.byte().random_(),
        "bool": x.bool().random_(),
        "out": torch.randint(9, x.shape, out=torch.empty_like(x)),
        "with replacement": torch.multinomial(weights, x.shape[0], True),
        "one": torch.multinomial(weights.expand(x.shape[0], -1), 1),
        "third": torch.multinomial(weights.expand(x.shape[0], -1), 3)[:, 2].clone(),
        "gumbel": F.gumbel_softmax(weights.expand(x.shape[0], -1), hard=True).argmax(1),
    }


def test_integer_distributions_with_sizes_that_vary():
    example, x = torch.zeros(5, dtype=torch.int64), torch.zeros(COUNT, dtype=torch.int64)
    fast = ferrule.optimize(integer_samples, (example,), dynamic_shapes=True)
    actual, expected = fast(x), integer_samples(x)
    for name in expected:
        assert_same_distribution(actual[name], expected[name], name)
    for name in ("with replacement", "one", "third"):
        assert actual[name].unique().tolist() == [1, 3, 4, 5]


def test_permutations_are_equally_likely():
    fast = ferrule.optimize(lambda: torch.randperm(3, dtype=torch.int16), ())
    orders, counts = torch.stack([fast() for _ in range(3000)]).unique(dim=0, return_counts=True)
    assert orders.sort().values.tolist() == [[0, 1, 2]] * 6
    assert (counts - 500).abs().max() < 100


def test_elements_operators_and_calls_are_independent():
    fast = ferrule.optimize(lambda: (torch.rand(COUNT), torch.rand(COUNT)), ())
    draws = [*fast(), *fast()]
    series = torch.stack([x.roll(shift) for x in draws for shift in (0, 1, 2, 16)])
    assert (torch.corrcoef(series) - torch.eye(16)).abs().max() < 5 / math.sqrt(COUNT)


def test_a_result_is_drawn_once_however_it_is_used():
    def function(x):
        noise = torch.rand(50, 1)
        return noise.t() + x, (noise + x).t(), noise.sum()

    rows, columns, total = ferrule.optimize(function, (x := torch.zeros(50, 50),))(x)
    assert_matches((rows, rows[7].sum()), (columns, total))


@pytest.mark.parametrize("via", ENTRY_POINTS)
def test_the_seed_decides_whatever_was_compiled_before(via):
    def two_calls(x, threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        torch.manual_seed(7)
        try:
            return torch.stack([fast(x), fast(x)])
        finally:
            torch.set_num_threads(before)

    x = torch.zeros(300, 300)
    fast = via(lambda x: x + torch.randn(x.shape), (x,))
    first = two_calls(x, 1)
    assert not torch.equal(*first)
    for layout, threads in ((x.t(), 1), (x, 2), (x.t(), 3)):
        assert torch.equal(two_calls(layout, threads), first)


def test_each_round_of_a_loop_draws_anew():
    def repeat(step, history):
        def body(count, history):
            return count + 1, step(history)

        return torch.while_loop(lambda count, _: count < 3, body, (torch.tensor(0), history))[1]

    def push(history):
        return torch.cat([history[1:], torch.rand(1)])

    def function(history):
        return push(repeat(lambda outer: repeat(push, push(outer)), history))

    x = torch.zeros(13)
    fast = ferrule.optimize(function, (x,))
    assert len(torch.cat([fast(x), fast(x)]).unique()) == 26
    with pytest.raises(ferrule.UnsupportedError, match="while_loop draws"):
        ferrule.verify(function, (x,))


def test_dropout_family():
    def function(x):
        values = torch.eye(8).expand(40, 5, 8, 8)
        return (
            F.dropout2d(x, 0.5),
            F.alpha_dropout(x, 0.3, training=True),
            F.scaled_dot_product_attention(x, x, values, dropout_p=0.5) * 4,
            *torch.native_dropout(x, 0.25, True),
            F.dropout(x, 1.0),
        )

    x = torch.ones(40, 5, 8, 8)
    planes, alpha, attention, dropped, kept, nothing = ferrule.optimize(function, (x,))(x)
    assert planes.sum((2, 3)).unique().tolist() == [0, 128]
    assert_matches(alpha.unique(), function(x)[1].unique())
    assert_same_distribution(attention.round(), function(x)[2].round(), "attention")
    assert_matches(dropped, kept / 0.75)
    assert not nothing.any()


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (torch.bernoulli, 1.5),
        (lambda x: torch.normal(0.0, x), -1),
        (lambda x: torch.multinomial(x, 2), 0),
        (lambda x: torch.multinomial(x, 2, True), math.nan),
    ],
)
def test_bad_parameters_raise(function, value):
    fast = ferrule.optimize(function, (torch.ones(3),))
    with pytest.raises(ferrule.Error, match="must be"):
        fast(torch.full((3,), float(value)))


def reseeds(x):
    torch.manual_seed(0)
    return torch.rand_like(x)


def forks(x):
    with torch.random.fork_rng(devices=[]):
        return torch.rand_like(x)


def reseeds_the_generator(x):
    torch.default_generator.manual_seed(0)
    return torch.rand_like(x)


def has_its_own_generator(x):
    return x + torch.rand(3, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("function", [reseeds, forks, reseeds_the_generator, has_its_own_generator])
@pytest.mark.filterwarnings("ignore")
def test_seeding_inside_the_model_is_refused_or_honoured(function):
    x = torch.zeros(3)
    with pytest.raises(ferrule.UnsupportedError, match="generator"):
        ferrule.optimize(function, (x,))
    fast = via_backend(function, fallback=True)
    assert torch.equal(fast(x), fast(x))


def test_random_numbers_that_are_kept_are_state():
    kept = {}

    def keeps(x):
        if not kept:
            kept["noise"] = torch.rand(3)
        return x + kept["noise"]

    def only_records(x):
        kept["noise"] = torch.rand(3)
        return x + kept["noise"]

    x = torch.zeros(3)
    with pytest.raises(ferrule.UnsupportedError, match=r"assigns to 'kept\.noise'"):
        ferrule.optimize(keeps, (x,))
    fast = ferrule.optimize(only_records, (x,))
    assert not torch.equal(fast(x), fast(x))


@pytest.mark.parametrize(
    "make",
    [
        nn.Dropout1d,
        nn.RReLU,
        lambda: nn.BatchNorm1d(4),
        lambda: nn.InstanceNorm1d(4, track_running_stats=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 4),
    ],
)
def test_optimize_refuses_training_mode(make):
    model, x = make(), torch.randn(3, 4, 4)
    for callable_ in (model, lambda x: model(x)):
        with pytest.raises(ferrule.UnsupportedError, match=r"training mode.*eval\(\)"):
            ferrule.optimize(callable_, (x,))
    assert_matches(ferrule.optimize(model.eval(), (x,))(x), model(x))


def test_dropout_that_is_asked_for_is_compiled():
    class MonteCarlo(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5, training=True)

    x = torch.ones(100)
    assert ferrule.optimize(MonteCarlo().eval(), (x,))(x).unique().tolist() == [0, 2]
    assert via_backend(nn.Dropout())(x).unique().tolist() == [0, 2]


def test_gradient_uses_the_mask_of_the_forward():
    x = torch.ones(100, requires_grad=True)
    y = via_backend(nn.Dropout())(x)
    y.sum().backward()
    assert_matches(x.grad, y.detach())


@pytest.mark.filterwarnings("ignore:ferrule")
def test_verify_shares_the_numbers_of_every_kind_of_draw():
    def function(x):
        torch.rand(2)
        x[::2].normal_()
        noise = torch.poisson(x.abs()) + torch.randperm(40)
        return F.dropout(x + noise) + F.rrelu(x, training=True)

    ferrule.verify(function, (torch.ones(40),))
    ferrule.register_lowering(torch.ops.aten.abs)(lambda x: x * x)
    with pytest.raises(ferrule.Error, match=r"diverges is\s+aten\.abs"):
        ferrule.verify(function, (torch.ones(40),))
