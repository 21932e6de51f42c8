"""Operators whose meaning, or whose decomposition, is another in some versions of torch.

Graph text gives each operator one meaning. These rules state the installed eager's in terms of it.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ferrule import _compat
from ferrule._compat import Operator
from ferrule._compat_operators import aten
from ferrule._trace import arguments_by_name

if TYPE_CHECKING:
    from ferrule._record import Recorder


def _probe(question: Callable[[], Any]) -> Callable[[], bool]:
    """Asks eager once, even in the middle of a trace."""

    @functools.cache
    def answer() -> bool:
        with _compat.without_modes(), torch.autocast("cpu", enabled=False):
            return bool(question())

    return answer


def _floats(numbers: Any) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.float32, device="cpu")


@_probe
def _solve_factors_the_transpose() -> Any:
    matrix = _floats([[4, 2], [1, 3]])
    return aten._linalg_solve_ex.default(matrix, matrix)[1][0, 1] == 1


def _solve(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """The gradient reads the factors, and knows which matrix eager has factored."""
    matrix = args[0]
    if matrix.dim() < 2 or matrix.is_complex() or not _solve_factors_the_transpose():
        return NotImplemented
    if not matrix.is_contiguous():
        return NotImplemented
    result, _, _, info = recorder.record(operator, args, kwargs)
    factors, pivots, _ = recorder.expand(None, lambda: torch.linalg.lu_factor_ex(matrix.mT), [], {})
    return result, factors, pivots, info


@_probe
def _negative_zero_has_no_angle() -> Any:
    return _floats(-0.0).angle() == 0


def _angle(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    x = args[0]
    if not x.is_floating_point() or not _negative_zero_has_no_angle():
        return NotImplemented
    unsigned = recorder.expand(None, lambda: torch.where(x == 0, x.abs(), x), [], {})
    return recorder.record(operator, [unsigned], kwargs)


def _makes_checks(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and "_assert_async" in code.co_names


def _cross_entropy(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Old decompositions leave out eager's checks."""

    def check(name: str, x: torch.Tensor) -> None:
        problem = f"all elements of {name} should be between 0 and 1"
        aten._assert_async.msg(((x >= 0) & (x <= 1)).all(), problem)

    if not _makes_checks(_compat.decomposition(operator)):
        for pair in zip(("input", "target"), args, strict=False):
            recorder.expand(None, check, pair, {})
    return NotImplemented


def _nansum(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """An empty list of axes means all of them, which old shape functions do not know."""
    if arguments_by_name(operator, args, kwargs)["dim"] != []:
        return NotImplemented
    return recorder.expand(None, operator, [args[0], None, *args[2:]], kwargs)


@_probe
def _ldexp_forms_the_power() -> Any:
    return torch.ldexp(_floats([0.25]), torch.tensor([128], device="cpu")).isinf()


def _ldexp(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    if not _compat.is_composite(operator) or not _ldexp_forms_the_power():
        return NotImplemented
    return recorder.expand(None, _compat.run_composite, [operator, False, *args], kwargs)


@_probe
def sparse_linear_adds_by_columns() -> Any:
    """Whether a batch times a compressed weight, plus a bias, has its columns contiguous."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that such tensors are in beta
        weight = _floats([[1, 0], [0, 1]]).to_sparse_csr()
    batch = _floats([[[1, 2], [3, 4]]] * 2)
    return not torch.nn.functional.linear(batch, weight, _floats([0, 0])).is_contiguous()


RULES: dict[Operator, Callable[..., Any]] = {
    aten._linalg_solve_ex.default: _solve,
    aten.angle.default: _angle,
    aten.ldexp.Tensor: _ldexp,
    aten.nansum.default: _nansum,
    aten.binary_cross_entropy.default: _cross_entropy,
}
