"""`torch.special` and its kin against eager, relative to each element's own size."""

import math

import pytest
import scipy.special
import torch
from torch import special

import ferrule

EXTREMES = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -2.5, math.inf, -math.inf, math.nan, 1e-30, 1e30]
FLOATS = [torch.float32, torch.float64]
RTOL = {torch.float32: 1e-5, torch.float64: 1e-12}


def spread(dtype):
    wide = torch.logspace(-8, 3, 150, dtype=torch.float64)
    parts = [torch.tensor(EXTREMES), wide, -wide, torch.linspace(-11.9, 12.3, 400)]
    return torch.cat(parts).to(dtype)


def grid(first, second, dtype):
    return torch.tensor(first, dtype=dtype)[:, None], torch.tensor(second, dtype=dtype)


def assert_each_close(functions, args, *, rtol=None, zeros=False):
    """Functions with `zeros` are compared relative to 1 where they are smaller."""

    def compute(*args):
        return {name: function(*args) for name, function in functions.items()}

    rtol = RTOL[args[0].dtype] if rtol is None else rtol
    atol = rtol if zeros else 100 * torch.finfo(args[0].dtype).tiny
    actual = ferrule.optimize(compute, args)(*args)
    torch.testing.assert_close(actual, compute(*args), rtol=rtol, atol=atol, equal_nan=True)


def assert_identical(function, *args):
    actual, expected = ferrule.optimize(function, args)(*args), function(*args)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return actual, expected


def named(names):
    return {name: getattr(special, name) for name in names.split()}


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_without_zeros_are_accurate_in_their_tails(dtype):
    names = "i0 i0e i1 i1e erfcx log_ndtr modified_bessel_k0 modified_bessel_k1"
    scaled = " scaled_modified_bessel_k0 scaled_modified_bessel_k1"
    assert_each_close(named(names + scaled), (spread(dtype),))


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_with_zeros(dtype):
    names = "bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0 airy_ai digamma"
    x = torch.linspace(-30, 30, 99, dtype=torch.float64)
    eager_error = (special.airy_ai(x) - torch.from_numpy(scipy.special.airy(x.numpy())[0])).abs()
    if dtype == torch.float64 and eager_error.max() > 1e-9:
        names = "spherical_bessel_j0 digamma"  # old versions give the others float32's accuracy
    assert_each_close(named(names), (spread(dtype),), zeros=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantiles(dtype):
    tails = torch.logspace(math.log10(torch.finfo(dtype).tiny) - 3, 0, 300, dtype=dtype)
    near_one = 1 - torch.logspace(-16, 0, 100, dtype=dtype)
    x = torch.cat([spread(dtype), tails, near_one, -near_one, torch.rand(200, dtype=dtype)])
    assert_each_close(named("erfinv ndtri"), (x,))


@pytest.mark.parametrize("dtype", FLOATS)
def test_polygamma(dtype):
    x = spread(dtype)
    x = x[~((x < -50) & x.isfinite())]
    orders = {n: lambda x, n=n: torch.polygamma(n, x) for n in (2, 3, 7)}
    assert_each_close(orders, (x,), zeros=True)
    # Eager's series for order 1 has nine digits.
    assert_each_close({1: lambda x: torch.polygamma(1, x)}, (x,), rtol=max(RTOL[dtype], 1e-8))


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeta(dtype):
    exponents = [0.5, 1, 1.001, 1.5, 2, 3, 4.25, 8, 15, 40, 300, math.nan]
    shifts = [-7.3, -2, -0.25, 0, 1e-3, 0.5, 1, 2.5, 9, 20, 77, 1e4, math.nan]
    assert_each_close({"zeta": special.zeta}, grid(exponents, shifts, dtype))
    assert_identical(special.zeta, *grid([math.inf], [0.5, 1, 2, math.inf], dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_incomplete_gamma(dtype):
    def both(a, x):
        return torch.igamma(a, x), torch.igammac(a, x)

    edges = [0, -1, math.inf, math.nan]
    values = [*edges, 0.01, 0.3, 0.99, 1, 1.5, 3.9, 4, 4.1, 8.9, 9, 17, 30, 33, 250, 260]
    args = grid(values, values, dtype)
    # In float32 eager is the less accurate, and in float64 it has eight digits near the mode.
    exact = [x.to(dtype) for x in both(*(x.double() for x in args))]
    rtol = max(RTOL[dtype], 1e-8)
    actual = ferrule.optimize(both, args)(*args)
    torch.testing.assert_close(list(actual), exact, rtol=rtol, atol=1e-37, equal_nan=True)


def test_incomplete_gamma_has_all_its_digits_near_the_mode():
    a, x = grid([5, 30, 200], [4.5, 29, 31, 190, 205], torch.float64)
    k = torch.arange(200, dtype=torch.float64)[:, None, None]
    poisson = ((k * x.log() - x - (k + 1).lgamma()).exp() * (k < a)).sum(0)
    actual = ferrule.optimize(torch.igammac, (a, x))(a, x)
    torch.testing.assert_close(actual, poisson, rtol=1e-12, atol=0)


POINTS = [-30, -1.5, -1, -0.7, 0, 0.2, 0.9, 1, 1.01, 4, math.inf, math.nan]


@pytest.mark.parametrize("dtype", FLOATS)
def test_chebyshev_polynomials(dtype):
    names = " ".join(f"chebyshev_polynomial_{kind}" for kind in "tuvw")
    degrees = [-2, -0.5, 0, 1, 2.7, 7, 8, 9, 10, 21, 22, 23, 24, 25]
    functions = named(names + " shifted_chebyshev_polynomial_v")
    assert_each_close(functions, grid(POINTS, degrees, dtype), zeros=True)


def test_polynomials_by_recurrence():
    names = "hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p"
    args = grid(POINTS, [-2, 0, 1, 2.7, 9, 30, 64], torch.float64)
    assert_each_close(named(names), args)
    assert_each_close({70: lambda x: special.legendre_polynomial_p(x, 70)}, args[:1])


def test_degrees_past_the_limit_are_errors():
    x = torch.rand(3)
    fast = ferrule.optimize(special.laguerre_polynomial_l, (x, torch.ones(3)))
    with pytest.raises(ferrule.Error, match="a degree above 64"):
        fast(x, torch.tensor([1.0, 65.0, 2.0]))
    with pytest.raises(ferrule.UnsupportedError, match="degrees above 512"):
        ferrule.optimize(lambda x: special.legendre_polynomial_p(x, 10**6), (x,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FLOATS])
def test_neighbours_and_exponents_are_exact(dtype):
    limits = torch.finfo(dtype)
    powers = [limits.tiny * factor for factor in (limits.eps, 0.5, 1, 2, 4)] + [1, 1024, limits.max]
    x = torch.cat([spread(dtype), torch.tensor(powers, dtype=dtype)])
    x = torch.cat([x, -x, x.nextafter(torch.zeros_like(x))])
    goals = torch.tensor([[0.0], [-math.inf], [math.inf], [math.nan]], dtype=dtype)
    actual, expected = assert_identical(lambda x, y: (x.nextafter(y), *x.frexp()), x, goals)
    known = ~expected[0].isnan()
    assert torch.equal(actual[0].signbit()[known], expected[0].signbit()[known])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
def test_common_divisors_and_multiples(dtype):
    limits, fibonacci = torch.iinfo(dtype), [0, 1]
    while sum(fibonacci[-2:]) <= limits.max:
        fibonacci.append(sum(fibonacci[-2:]))
    values = [0, 6, 12, 100, limits.max, limits.min // 2, *fibonacci[-2:]]
    assert_identical(lambda a, b: (a.gcd(b), a.lcm(b)), *grid(values, values, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, *FLOATS])
def test_ldexp_where_the_power_alone_is_out_of_range(dtype):
    exponents = torch.tensor([0, -1, 128, 200, -149, -200, 1030, -1074, 2090, 2**31 - 1])
    x = torch.tensor([*EXTREMES, 1e-40, 5e-324, 1e308], dtype=dtype)[:, None].repeat(1, 10)
    assert_identical(lambda x, n: (x.ldexp(n), x.ldexp(n.float())), x, exponents)
