"""When a compiled result counts as equal to eager's."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule._sparse.form import Form, is_sparse, map_arrays
from ferrule._sparse.pattern import Pattern

_TOLERANCE = 1e-4
# Of the norm of a whole tensor's error, relative to its own: cosines of 0.999 and 0.99.
_NARROW_TOLERANCES = {"bf16": 0.045, "int8": 0.14}


class Reference:
    """Eager's results by key and, if they are needed, the same computed in float64."""

    def __init__(
        self,
        run: Callable[[bool], Mapping[Any, Any]],
        double_tolerance: float = _TOLERANCE,
        precision: str | None = None,
    ) -> None:
        """`run(wide)` computes the results, in float64 if `wide`."""
        self._double_tolerance = double_tolerance
        self._precision = precision
        self._run = run
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            self.results = run(False)
            self._is_random = not torch.equal(before, torch.get_rng_state())

    def difference(self, key: Any, actual: Any) -> str | None:
        """How `actual` differs from eager's result, if it does."""
        expected = self.results[key]
        if not isinstance(expected, torch.Tensor) or not isinstance(actual, torch.Tensor):
            same = type(actual) is type(expected) and repr(actual) == repr(expected)
            return None if same else f"it is {actual!r} where eager has {expected!r}"
        if _kind(actual) != _kind(expected):
            return f"it is {_kind(actual)} where eager has {_kind(expected)}"

        def exact(arrange: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor | None:
            wide = self._exact.get(key)
            fits = isinstance(wide, torch.Tensor) and wide.shape == expected.shape
            return arrange(wide) if fits else None  # type: ignore[arg-type]

        if not is_sparse(expected):
            return self._compare(actual, expected, lambda: exact(torch.clone), list)
        pattern = Pattern([actual, expected])
        found, wanted = pattern.values(actual), pattern.values(expected)
        return self._compare(found, wanted, lambda: exact(pattern.values), pattern.position)

    def _compare(
        self,
        actual: torch.Tensor,
        expected: torch.Tensor,
        exact: Callable[[], torch.Tensor | None],
        position: Callable[[Sequence[int]], list[int]],
    ) -> str | None:
        if torch.equal(actual, expected):
            return None
        if self._precision is not None and (expected.is_floating_point() or expected.is_complex()):
            return _narrow_difference(widen(actual), widen(expected), self._precision)
        good = self._agreement(actual, expected, exact)
        if good.all():
            return None
        first = tuple((~good).nonzero()[0].tolist())
        return (
            f"{int((~good).sum())} of {good.numel()} elements differ; at {position(first)} it is "
            f"{_number(actual[first])} where eager has {_number(expected[first])}"
        )

    def _agreement(
        self, actual: torch.Tensor, expected: torch.Tensor, wide: Callable[[], torch.Tensor | None]
    ) -> torch.Tensor:
        if not (expected.is_floating_point() or expected.is_complex()):
            return actual == expected
        limits = torch.finfo(expected.dtype)
        rtol = self._double_tolerance if limits.bits == 64 else max(_TOLERANCE, limits.eps)
        actual, expected = widen(actual), widen(expected)
        atol = rtol * _root_mean_square(expected[expected.isfinite()].abs())
        good = torch.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        exact = None if good.all() else wide()
        if exact is not None:
            eager_error = (expected - exact).abs()
            good |= eager_error.isfinite() & ((actual - exact).abs() <= eager_error)
            # Where eager itself is beyond the tolerance, a result may be as far, but no further.
            beyond = eager_error.isfinite() & (eager_error > atol + rtol * exact.abs())
            if beyond.any():
                good |= (actual - exact).abs() <= eager_error[beyond].max()
        return good

    @functools.cached_property
    def _exact(self) -> Mapping[Any, Any]:
        """Empty if the model cannot run in float64, or would draw other random numbers there."""
        if not self._is_random:
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
                return self._run(True)
        return {}


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, in double precision unless it holds integers."""
    if is_sparse(tensor):
        return map_arrays(tensor, widen)
    inexact = tensor.is_floating_point() or tensor.is_complex()
    dtype = torch.promote_types(tensor.dtype, torch.float64) if inexact else tensor.dtype
    return tensor.detach().to(dtype, copy=True)


def _narrow_difference(actual: torch.Tensor, expected: torch.Tensor, precision: str) -> str | None:
    finite = actual.isfinite() & expected.isfinite()
    if wrong := int((~finite & ~torch.isclose(actual, expected, equal_nan=True)).sum()):
        return f"{wrong} of {finite.numel()} elements differ, and are not finite here or in eager"
    error = _root_mean_square((actual - expected)[finite].abs())
    size, limit = _root_mean_square(expected[finite].abs()), _NARROW_TOLERANCES[precision]
    if error <= limit * size:
        return None
    return (
        f"its error has a root mean square of {error:.3g}, and {precision} allows "
        f"{limit:.1%} of eager's {size:.3g}"
    )


def _kind(tensor: torch.Tensor) -> str:
    text = f"{tensor.dtype} of shape {[*tensor.shape]}"
    if not is_sparse(tensor):
        return text
    return f"{text} and layout {Form.of(tensor)._replace(coalesced=True).levels()}"


def _root_mean_square(magnitudes: torch.Tensor) -> float:
    largest = magnitudes.max().item() if magnitudes.numel() else 0.0
    # Scaled, since the squares of float64's largest values overflow.
    return largest * (magnitudes / largest).square().mean().sqrt().item() if largest else 0.0


def _number(element: torch.Tensor) -> str:
    return f"{element.item():.7g}" if element.is_floating_point() else str(element.item())
