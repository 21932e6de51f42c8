"""Fits the float32 coefficients of src/kernel/math_f32.cpp and prints them as C++."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyval, polyvander
from numpy.typing import NDArray

Array = NDArray[np.float64]

HALF_LN2 = math.log(2) / 2
# Range reduction rounds its quotient in float32, so an argument can overshoot by a little.
QUARTER_PI_SQUARED = (1.01 * math.pi / 4) ** 2
ERF_LIMIT_SQUARED = 14.5


@dataclass(frozen=True)
class Problem:
    """Approximate `function` by P / Q, with Q(0) = 1. `scale` makes the error relative."""

    name: str
    function: Callable[[Array], Array]
    scale: Callable[[Array], Array]
    interval: tuple[float, float]
    degree: int
    denominator_degree: int = 0


def erf_over_root(square: Array) -> Array:
    return np.array([math.erf(x) / x for x in np.sqrt(square)])


PROBLEMS = [
    # exp(r) = 1 + r P(r)
    Problem("kExp", lambda r: np.expm1(r) / r, lambda r: r / np.exp(r), (-HALF_LN2, HALF_LN2), 4),
    # expm1(r) = r + r^2 P(r)
    Problem(
        "kExpm1",
        lambda r: (np.expm1(r) - r) / r**2,
        lambda r: r**2 / np.expm1(r),
        (-HALF_LN2, HALF_LN2),
        4,
    ),
    # log(1 + f) = f + f^2 P(f)
    Problem(
        "kLog",
        lambda f: (np.log1p(f) - f) / f**2,
        lambda f: f**2 / np.log1p(f),
        (math.sqrt(0.5) - 1, math.sqrt(2) - 1),
        7,
    ),
    # sin(r) = r + r s P(s), with s = r^2
    Problem(
        "kSin",
        lambda s: (np.sin(np.sqrt(s)) / np.sqrt(s) - 1) / s,
        lambda s: s * np.sqrt(s) / np.sin(np.sqrt(s)),
        (0, QUARTER_PI_SQUARED),
        2,
    ),
    # cos(r) = 1 + s P(s)
    Problem(
        "kCos",
        lambda s: (np.cos(np.sqrt(s)) - 1) / s,
        lambda s: s / np.cos(np.sqrt(s)),
        (0, QUARTER_PI_SQUARED),
        3,
    ),
    # erf(x) = x P(s) / Q(s), with s = x^2
    Problem("kErf", erf_over_root, lambda s: 1 / erf_over_root(s), (0, ERF_LIMIT_SQUARED), 4, 6),
]


def minimize(
    problem: Problem, x: Array, fixed: list[float], order: list[int]
) -> tuple[Array, float]:
    """Lawson's reweighted least squares. The first coefficients in `order` are `fixed`."""
    y, scale = problem.function(x), np.abs(problem.scale(x))
    split = problem.degree + 1
    powers = polyvander(x, problem.denominator_degree)[:, 1:]
    columns = np.hstack([polyvander(x, problem.degree), -y[:, None] * powers])
    known, free = order[: len(fixed)], order[len(fixed) :]
    coefficients = np.zeros(len(order))
    coefficients[known] = fixed
    weights, denominator = np.ones_like(x), np.ones_like(x)
    for _ in range(200):
        rows = np.sqrt(weights) * scale / denominator
        matrix = columns[:, free] * rows[:, None]
        norms = np.linalg.norm(matrix, axis=0)
        rest = (y - columns[:, known] @ coefficients[known]) * rows
        coefficients[free] = np.linalg.lstsq(matrix / norms, rest, rcond=None)[0] / norms
        denominator = 1 + powers @ coefficients[split:]
        error = np.abs(polyval(x, coefficients[:split]) / denominator - y) * scale
        weights = weights * (error / error.max() + 1e-3)
        weights /= weights.max()
    return coefficients, float(error.max())


def fit(problem: Problem) -> tuple[list[float], float]:
    """Rounds one coefficient at a time to float32, so that the later ones make up for it."""
    low, high = problem.interval
    x = low + (high - low) * (1 - np.cos(np.pi * (np.arange(500) + 0.5) / 500)) / 2
    degrees = [*range(problem.degree + 1), *range(1, problem.denominator_degree + 1)]
    order = sorted(range(len(degrees)), key=degrees.__getitem__)
    fixed: list[float] = []
    for position in order:
        coefficients, error = minimize(problem, x, fixed, order)
        fixed.append(float(np.float32(coefficients[position])))
    return [fixed[order.index(position)] for position in range(len(order))], error


def print_table(name: str, coefficients: list[float]) -> None:
    literals = ", ".join(f"{value:.8e}F" for value in coefficients)
    print(f"constexpr std::array {name} = {{{literals}}};")


def main() -> None:
    for problem in PROBLEMS:
        coefficients, error = fit(problem)
        split = problem.degree + 1
        print(f"// Relative error {error:.1e}")
        print_table(problem.name, coefficients[:split])
        if problem.denominator_degree:
            print_table(f"{problem.name}Denominator", [1.0, *coefficients[split:]])


if __name__ == "__main__":
    main()
