"""Factorizations, and what is computed from them, against eager PyTorch."""

import pytest
import torch
from support import assert_matches, via_backend
from torch import linalg

import ferrule

INF = float("inf")


def system(order, dtype=torch.float32):
    """Well conditioned, but with its large elements off the diagonal, so that it needs pivots."""
    torch.manual_seed(order)
    a = torch.randn(2, order, order) + 4 * order**0.5 * torch.eye(order)[torch.randperm(order)]
    return a.to(dtype), torch.randn(2, order, 3).to(dtype)


def by_lu(a, b):
    packed, pivots = linalg.lu_factor(a)
    return {
        "factors": (packed, pivots, *linalg.lu(b), *torch.lu_unpack(*linalg.lu_factor(b.mT))),
        "solve": (linalg.solve(a, b), linalg.solve(a[0], b), linalg.solve(a, b[0, :, 0])),
        "right": linalg.solve(a, b.mT, left=False),
        "adjoint": linalg.lu_solve(packed, pivots, b, adjoint=True),
        "inverse": linalg.inv(a),
        "determinant": (linalg.det(a / a.norm(dim=1).mean()), *linalg.slogdet(a)),
    }


def by_triangles(a, b):
    square = a @ a.mT
    root = linalg.cholesky(square.tril())
    return {
        "roots": (root, linalg.cholesky(square.triu(), upper=True)),
        "solve": (torch.cholesky_solve(b, root), torch.cholesky_inverse(root.mT, upper=True)),
        "lower": linalg.solve_triangular(square, b[0], upper=False),
        "unit": linalg.solve_triangular(a / 99, b.mT, upper=True, left=False, unitriangular=True),
    }


def by_reflectors(a, b):
    packed, scales = torch.geqrf(b)
    return {
        "qr": (*linalg.qr(a), *linalg.qr(b.mT), *linalg.qr(b, "complete"), *linalg.qr(a.triu())),
        "product": linalg.householder_product(packed, scales),
        "applied": (torch.ormqr(packed, scales, a), torch.ormqr(packed, scales, a, left=False)),
    }


def exponentials(a, b):
    return [linalg.matrix_exp(x) for x in (a / 100, (a - a.mT) * 3, a * INF, b[:, :1, :1] - INF)]


FAMILIES = [by_lu, by_triangles, by_reflectors, exponentials]


@pytest.mark.parametrize("family", FAMILIES)
def test_one_program_serves_every_order(family):
    order = torch.export.Dim.DYNAMIC
    shapes = ({1: order, 2: order}, {1: order})
    fast = ferrule.optimize(family, system(5), dynamic_shapes=shapes)
    for args in map(system, (5, 4, 75)):
        assert_matches(fast(*args), family(*args))


def test_float64_keeps_its_precision():
    def compute(a, b):
        return linalg.solve(a, b), linalg.matrix_exp(a), linalg.qr(b * 1e200).Q

    args = system(9, torch.float64)
    actual = ferrule.optimize(compute, args)(*args)
    torch.testing.assert_close(actual, compute(*args), rtol=1e-11, atol=1e-13)


def test_empty_matrices():
    def compute(a, b):
        return linalg.inv(a), linalg.det(a), linalg.cholesky_ex(a).info, linalg.qr(b, "complete").Q

    args = torch.empty(2, 0, 0), torch.empty(3, 0)
    assert_matches(ferrule.optimize(compute, args)(*args), compute(*args))


SINGULAR = torch.tensor([[[2.0, 1], [1, 2]], [[1, 2], [2, 4]]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.inv, "linalg.inv: the matrix is singular"),
        (lambda a: linalg.solve(a, a)[0], "linalg.solve: the matrix is singular"),
        (lambda a: linalg.lu_factor_ex(a, check_errors=True).pivots, "singular"),
        (linalg.cholesky, "linalg.cholesky: the matrix is not positive-definite"),
        (lambda a: torch.cholesky_inverse(a - 1), "singular"),
        (lambda a: linalg.lu_solve(a, a[:, 1].int(), a), "pivot out of range"),
    ],
)
def test_raises_where_eager_does(function, message):
    good = SINGULAR[[0, 0]]
    fast = ferrule.optimize(lambda a: function(a), (good,))
    with pytest.raises(RuntimeError):
        function(SINGULAR)
    with pytest.raises(ferrule.Error, match=message):
        fast(SINGULAR)
    assert_matches(fast(good), function(good))


def test_failures_are_reported_without_raising():
    def compute(a):
        statuses = linalg.inv_ex(a).info, linalg.cholesky_ex(a).info, linalg.cholesky_ex(-a).info
        return *statuses, *linalg.lu_factor_ex(a), *linalg.slogdet(a)

    assert_matches(ferrule.optimize(compute, (SINGULAR,))(SINGULAR), compute(SINGULAR))


def test_gradients_agree_with_the_factors_that_eager_saves():
    def loss(a, b):
        determinants = linalg.slogdet(a).logabsdet + linalg.det(a.mT / 8)
        return linalg.solve(a, b).square().sum() + determinants.sum()

    args = [x.requires_grad_() for x in system(4)]
    fast = via_backend(loss)
    assert_matches(torch.autograd.grad(fast(*args), args), torch.autograd.grad(loss(*args), args))
    with pytest.raises(ferrule.Error, match="singular"):
        fast(torch.zeros_like(args[0], requires_grad=True), args[1])


def test_refuses_half_precision():
    with pytest.raises(ferrule.UnsupportedError, match="convert it to float32"):
        ferrule.optimize(lambda a: linalg.matrix_exp(a), (SINGULAR.bfloat16(),))


def test_determinants_return_the_factors_that_eager_does():
    def compute(a):
        operators = torch.ops.aten._linalg_det, torch.ops.aten._linalg_slogdet
        return [operator(x) for operator in operators for x in (a, a.mT, a[:, 1:, 1:])]

    a, _ = system(4)
    assert_matches(ferrule.optimize(compute, (a,))(a), compute(a))
