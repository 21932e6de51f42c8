"""Reads at computed positions against eager PyTorch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches

import ferrule

INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    ("spatial", "mode"),
    [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest")],
)
def test_grid_sample(spatial, mode):
    def sample(image, grid):
        settings = itertools.product(["zeros", "border", "reflection"], [False, True])
        return {str(each): F.grid_sample(image, grid, mode, *each) for each in settings}

    torch.manual_seed(0)
    image = torch.randn(2, 3, *[4, 5, 1][:spatial])
    grid = torch.randn(2, *[3, 8, 1][:spatial], spatial) * 1.5
    grid[0] = (grid[0] * 4).round() / 4  # edges, and ties for the nearest pixel
    fast = ferrule.optimize(sample, (image, grid))
    assert_matches(fast(image, grid), sample(image, grid))
    for far in (NAN, INF, -INF, 1e30):
        grid[1, 0, 0, ..., 0] = far
        actual, expected = fast(image, grid), sample(image, grid)
        for setting in expected:
            # So far out, a reflection depends on rounding alone.
            if "reflection" not in setting and not (mode == "bicubic" and far == 1e30):
                assert_matches(actual[setting], expected[setting], where=f"{setting} at {far}")


def test_fractional_pools():
    def pool(x, samples):
        options = {"return_indices": True, "_random_samples": samples[..., :2].contiguous()}
        return (
            F.fractional_max_pool2d(x[:, :, 0], (2, 3), (4, 3), **options),
            F.fractional_max_pool2d(x[0, :, 0], 2, (1, 5), **options),
            F.fractional_max_pool3d(x, (2, 2, 3), (2, 4, 3), None, True, samples),
        )

    torch.manual_seed(0)
    x, samples = torch.randn(2, 3, 5, 7, 9).round(), torch.rand(2, 3, 3)
    x[0, 0, :, :, 1:3], x[1, 0] = NAN, -INF
    fast = ferrule.optimize(pool, (x, samples))
    assert_matches(fast(x, samples), pool(x, samples))
