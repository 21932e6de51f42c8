"""Complex tensors and Fourier transforms against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import ENTRY_POINTS, assert_matches, assert_same_aliasing
from torch import fft

import ferrule


def noise(*sizes, dtype=torch.complex64):
    return torch.randn(sizes, dtype=dtype)


def check(function, *args, **options):
    fast = ferrule.optimize(function, args, **options)
    assert_matches(fast(*args), function(*args))
    return fast


def test_rearranging():
    def function(z, x, index):
        return (
            z.t().reshape(2, 10)[:, 1::3].flip(0).roll(1, 1),
            torch.cat([z, x, z.to(torch.complex128)]),
            F.pad(z, (1, -1), value=2),
            z.masked_fill(x > 0, 1 - 2j),
            torch.where(x > 0, z, x),
            z[index],
            z.index_put((index,), z[:3], accumulate=True),
            z.split(3, 1)[1].sum(0) + z.cumsum(1).mean(),
            torch.ones_like(z) + torch.full((5,), 1j) + torch.tensor(2 + 3j),
            z.masked_fill(x > 0, 1j).bool(),
            z[:0] * 2,
        )

    check(function, noise(4, 5), torch.randn(4, 5), torch.tensor([3, 0, 3]))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_arithmetic(dtype):
    def function(z, w, x):
        return (
            *(torch.add(z, w, alpha=2j), 1j - z, z * w.conj() * x, x / z, z**2, z @ w.mH),
            *(torch.polar(x.abs(), x), torch.complex(x, x[0]), z.sgn(), z == w, z != 0.5),
        )

    z = noise(3, 5, dtype=dtype)
    check(function, z, torch.cat([z[:1], noise(2, 5, dtype=dtype)]), torch.randn(3, 5))


def test_special_values():
    def function(z):
        others = z.flip(0), z.roll(3)
        binary = [f(z, w) for w in others for f in (torch.add, torch.sub, torch.mul, torch.div)]
        exp = [z.exp()] * follows_the_standard
        return z.abs(), z.angle(), *exp, z.log(), z.sqrt(), z.isnan(), z.isfinite(), *binary

    parts = torch.tensor([0.0, -0.0, 1.0, -2.0, 89.0, math.inf, -math.inf, math.nan])
    z = torch.complex(parts[:, None], parts).flatten()
    # Old vector code takes the schoolbook formulas, which give NaN where C's functions do not.
    follows_the_standard = torch.full([64], complex(math.inf, 0)).exp().imag.eq(0).all().item()
    strided = z if follows_the_standard else torch.stack([z, z], 1)[:, 0]
    for results in zip(ferrule.optimize(function, (z,))(z), function(strided), strict=True):
        pairs = [torch.view_as_real(x) if x.is_complex() else x for x in results]
        torch.testing.assert_close(*pairs, equal_nan=True)


@pytest.mark.parametrize("compile_", ENTRY_POINTS)
def test_rotary_embedding_with_a_complex_buffer(compile_):
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.polar(torch.ones(9, 4), torch.randn(9, 4)))

        def forward(self, x):
            pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
            return torch.view_as_real(pairs * self.turns[: x.shape[1]]).flatten(2).type_as(x)

    model, x = Rotary(), torch.randn(2, 6, 8)
    assert_matches(compile_(model, (x,))(x), model(x))


def test_results_that_are_views():
    def function(z, x):
        w = z * 2
        views = z.conj(), z.imag, z.conj().imag, w.real, w.mH, torch.view_as_real(w)
        return *views, torch.view_as_complex(x[1:])

    args = noise(5, 4)[1:, ::2], torch.randn(3, 2)
    fast = check(function, *args)
    assert_same_aliasing((args, fast(*args)), (args, function(*args)))
    lazy = args[0].conj(), args[1]
    assert_matches(fast(*lazy), function(*lazy))


def test_a_negated_argument_with_gaps():
    check(lambda x: x + 1, noise(3, 4).conj().imag)


def test_writes_through_views():
    def function(z, x):
        z.real.mul_(2)
        z.conj()[0].add_(1j)
        z.conj().imag[1] = 5
        torch.view_as_complex(x).mul_(z[0])
        before = z.conj()
        torch.view_as_real(z)[2].neg_()
        return before + 1

    z, x = noise(3, 4), torch.randn(4, 2)
    fast = ferrule.optimize(function, (z, x))
    ours = z.clone(), x.clone()
    assert_matches((fast(*ours), ours), (function(z, x), (z, x)))
    with pytest.raises(ferrule.Error, match="pass a clone"):
        fast(z.conj(), x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: z.acos(), "complex tensors are not supported"),
        (lambda z: z**2.5, "exponents"),
        (lambda z: z.conj().as_strided([2], [1]), "conjugated"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ferrule.UnsupportedError, match=message):
        ferrule.optimize(function, (noise(3),))


def test_branches_carry_complex_tensors():
    def function(z):
        return torch.cond(z.real.sum() > 0, lambda z: z * 2j, lambda z: z + 1, (z,))

    z = noise(5)
    assert_matches(check(function, z)(-z), function(-z))


def test_fallback_passes_complex_tensors_between_pieces():
    with pytest.warns(UserWarning, match="acos"):
        check(lambda z: (z * 2).conj().acos() + z, noise(5), fallback=True)


# One product, two, three, a prime that is one product, and one that is a convolution.
@pytest.mark.parametrize("length", [1, 12, 400, 2 * 31 * 67, 251, 1009])
def test_transforms_have_all_their_digits(length):
    def function(z):
        return fft.fft(z), fft.rfft(z.real, norm="ortho"), fft.irfft(z, length)

    z = noise(3, length, dtype=torch.complex128)
    actual = ferrule.optimize(function, (z,))(z)
    torch.testing.assert_close(actual, function(z), rtol=0, atol=1e-14 * length)


def test_transforms_of_several_axes():
    def function(z):
        real = fft.rfftn(z.imag, dim=(2, 0)), fft.irfft2(z, (6, 7)), fft.hfft(z, dim=0)
        return *real, fft.fftshift(fft.ifftn(z)), fft.fft2(z.real), fft.ihfft(z.real)

    check(function, noise(3, 4, 70))


def test_phases_of_real_bins():
    x = -torch.rand(8, 330)
    fast = ferrule.optimize(lambda x: fft.rfft(x).angle()[:, ::165], (x,))
    assert torch.equal(fast(x), fft.rfft(x).angle()[:, ::165])


def test_lengths_and_strides_may_vary():
    def function(z):
        return fft.irfft(fft.rfft(z.real) * 1j, z.shape[1]) + z

    fast = check(function, noise(3, 50)[:, :20], dynamic_shapes=True)
    for z in (noise(2, 40)[:, :7], noise(5, 400)[:, :333]):
        assert_matches(fast(z), function(z))


def test_short_time_transform_and_its_inverse():
    def function(x, window):
        spectrum = torch.stft(x, 80, 20, window=window, return_complex=True)
        return spectrum.abs() ** 2, torch.istft(spectrum * 1j, 80, 20, window=window)

    x = torch.randn(2, 500)
    fast = check(function, x, torch.hann_window(80))
    with pytest.raises(ferrule.Error, match="windows of istft leave gaps"):
        fast(x, (torch.arange(80) < 10).float())
