"""Compares random results. Ferrule has its own stream, so only distributions can agree."""

import math

import torch

DRAWS = 400
_ELEMENTS = 128  # of each result, evenly spaced
_FALSE_ALARM = 1e-9  # for one result of one sample


def _is_whole(x):
    return x.double() == x.double().floor()


def _uniform(sample, x):
    ends = torch.tensor([sample.argument(1, "from", 0), sample.argument(2, "to", 1)], dtype=x.dtype)
    return (ends[0] <= x) & (x <= ends[1])


def _randint(sample, x):
    bounds = [0, *(bound for bound in sample.args if isinstance(bound, int))]
    return _is_whole(x) & (bounds[-2] <= x) & (x < bounds[-1])


def _multinomial(sample, x):
    possible = sample.args[0].gather(-1, x) > 0
    distinct = (x.sort().values.diff() != 0).all()
    return possible & (distinct | sample.argument(2, "replacement", False))


_SUPPORTS = {
    "bernoulli": lambda _, x: (x == 0) | (x == 1),
    "exponential": lambda _, x: x >= 0,
    "geometric": lambda _, x: _is_whole(x) & (x >= 1),
    "log_normal": lambda _, x: x >= 0,
    "multinomial": _multinomial,
    "rand_like": lambda _, x: (x >= 0) & (x < 1),
    "randint": _randint,
    "randint_like": _randint,
    "uniform": _uniform,
}


def is_supported(name, sample, result):
    """Whether the distribution of the named entry can give this result."""
    return name not in _SUPPORTS or bool(_SUPPORTS[name](sample, result).all())


def difference(actual, expected, exact):
    """A Kolmogorov-Smirnov test of each element, given `DRAWS` tensors from each side.

    `exact()` draws in float64. Where eager itself fails against that, a result may be as far.
    """
    if expected[0].numel() == 0:
        return None
    slack = max(1e-4, torch.finfo(expected[0].dtype).eps) if expected[0].is_floating_point() else 0
    ours, eager = _by_element(actual), _by_element(expected)
    if ours.isnan().any() and not eager.isnan().any():
        return "it has NaN where eager never does"
    limit = math.sqrt(math.log(2 * len(eager) / _FALSE_ALARM) / DRAWS)
    distance = _distance(ours, eager, slack)
    if distance <= limit:
        return None
    wide = _by_element(exact())
    eager_distance = _distance(eager, wide, slack)
    if eager_distance > limit and _distance(ours, wide, slack) <= eager_distance + limit:
        return None
    return f"its distribution is {distance:.2f} from eager's"


def _distance(draws, reference, slack):
    """Without the usual tolerance, rounding would move a value that is drawn often off its twin."""
    margin = slack * reference.nan_to_num(0, 0, 0).square().mean(0).sqrt().median()
    first, second = (side.nan_to_num().sort().values for side in (draws, reference))
    return max(_lead(first, second, margin, slack), _lead(second, first, margin, slack))


def _by_element(draws):
    stacked = torch.stack(draws)
    flat = (torch.view_as_real(stacked) if stacked.is_complex() else stacked).reshape(DRAWS, -1)
    return flat[:, :: math.ceil(flat.shape[1] / _ELEMENTS)].T.double().contiguous()


def _lead(first, second, margin, slack):
    """How far the first's distribution function rises above the second's."""
    below = torch.searchsorted(second, first + slack * first.abs() + margin, right=True)
    return (torch.arange(1, DRAWS + 1) - below).max().item() / DRAWS
