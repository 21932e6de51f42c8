"""Order statistics and histograms against eager PyTorch."""

import pytest
import torch
from support import assert_matches

import ferrule

INF, NAN = float("inf"), float("nan")
METHODS = ["linear", "lower", "higher", "midpoint", "nearest"]


def rows(length):
    """One plain row, one of many ties, one with infinities and one with NaNs."""
    torch.manual_seed(length)
    x = torch.randn(4, length)
    x[1] = x[1].round()
    x[2, :3] = torch.tensor([-INF, -INF, INF])
    x[3, 1::3] = NAN
    return x


def order_statistics(x):
    whole = x[:2].long()
    return {
        "median": (*x.median(1), *x.nanmedian(1, True), x.median(), x.nanmedian(), whole.median()),
        "kth": (x.kthvalue(2).values, *x[0].kthvalue(x.shape[1]), x.half().kthvalue(1, 0).values),
        "mode": (*x[:3].mode(1), (whole > 0).mode(1).values),
        "scalar": (*x[0, 0].median(0), *x[0, 0].mode(), x[:0].median()),
    }


def quantiles(x):
    q = torch.tensor([0, 0.3, 0.5, 1])
    return [
        *(x.quantile(q, 1, interpolation=method) for method in METHODS),
        *(x.nanquantile(q, 1, keepdim=True), x.nanquantile(0.6), x[:2].quantile(0.25, 0)),
    ]


def running_sums(x):
    return x.logcumsumexp(1), (x * 1000).logcumsumexp(0), x[0, 0].logcumsumexp(0)


def histograms(x):
    edges, finite = torch.tensor([-1, 0, 0, 0.25, 1]), x[:2]
    counts, corners = torch.histogramdd(finite.T, [2, 3], weight=x[0].abs(), density=True)
    return {
        "histc": (x.histc(4, -1, 1), finite.histc(7), (finite * 0).histc(3)),
        "counted": (*finite.histogram(5), *x.histogram(4, range=(-2, 2))),
        "given": x.histogram(edges, weight=x[:1].expand_as(x), density=True).hist,
        "points": (counts, *corners),
    }


def nonzeros(x):
    return [(x > 0).nonzero_static(size=size, fill_value=-7) for size in (3, 40)]


@pytest.mark.parametrize(
    "family", [order_statistics, quantiles, running_sums, histograms, nonzeros]
)
def test_matches_eager_as_the_length_varies(family):
    fast = ferrule.optimize(family, (rows(7),), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    for x in map(rows, (7, 12)):
        assert_matches(fast(x), family(x))


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x: x.quantile(x / 2), 3, "between 0 and 1"),
        (lambda x: x.histc(3), INF, "must be finite"),
        (lambda x: x.histogram(3).hist, NAN, "must be finite"),
    ],
)
def test_raises_where_eager_does(function, bad, message):
    good, bad = torch.ones(2), torch.tensor([1.0, bad])
    fast = ferrule.optimize(function, (good,))
    with pytest.raises(RuntimeError):
        function(bad)
    with pytest.raises(ferrule.Error, match=message):
        fast(bad)
    assert_matches(fast(good), function(good))


def test_a_selection_may_turn_out_empty():
    def compute(x):
        chosen = x[x > 0]
        return chosen.median(), chosen.histc(3), chosen.logcumsumexp(0)

    x = torch.arange(-2.0, 4)
    fast = ferrule.optimize(compute, (x,))
    for given in (x, x - 9):
        assert_matches(fast(given), compute(given))
