"""Runs a program in eager line by line, and accepts only lines that have one right answer.

Each memory carries a bound on how far two correct implementations can be apart there. Most stay at
0, and must then equal eager's exactly. The bound of the others must stay within the project's
tolerance, and they never reach a discontinuous operator.
"""

import functools
import math
import warnings

import torch
from support import ATOL_PER_RMS

from programs import functions
from programs.arguments import make_state
from programs.statements import Kind

LARGEST = 40_000
# Of one float32 operator, relative to the magnitude of its terms.
ROUNDING = 32 * 2.0**-24
DIGITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 50}
NAMESPACE = {name: getattr(functions, name) for name in functions.__all__}
UNSIGNED_WEIGHTS = {"weight": functions.weight.abs(), "kernel": functions.kernel.abs()}
POLYNOMIALS = (Kind.ARITHMETIC, Kind.SUMS, Kind.AVERAGES)


class Unusable(Exception):
    """Eager rejects the line, or correct implementations may disagree on it."""


def require(condition):
    if not condition:
        raise Unusable


class Trial:
    """One call of the lines so far. It is spoilt once a write has proved unusable."""

    def __init__(self, call, state, gradients):
        arguments, _ = call.make(gradients)
        self.tensors = arguments | {"state": make_state(state)}
        self.gradients = gradients
        self._errors = {}

    def error(self, name):
        return self._errors.get(memory_of(self.tensors[name]), 0.0)

    def share_memory(self, first, second):
        return memory_of(self.tensors[first]) == memory_of(self.tensors[second])

    def run(self, statement):
        names = statement.operands()
        self._check_operands(statement)
        before = {key: self.tensors[name].detach().clone() for key, name in names.items()}
        errors = {key: self.error(name) for key, name in names.items()}
        scope = NAMESPACE | self.tensors
        _execute(statement.line(), scope)
        result = scope[statement.name]
        require(result.numel() < LARGEST and result.dim() < 7)
        if statement.template.writes:
            # With another shape, `out=` resizes its tensor.
            require(result.shape == before["a"].shape)
        elif memory_of(result) in map(memory_of, self.tensors.values()):
            self._accept(statement, result, self._errors.get(memory_of(result), 0.0))
            return
        error = _error_of(statement, before, errors, result.detach(), scope)
        if error:
            dtypes = [tensor.dtype for tensor in (result, *before.values())]
            require(result.is_floating_point() and _digits(dtypes) >= 24)
        self._accept(statement, result, max(error, errors["a"] if statement.template.writes else 0))

    def _check_operands(self, statement):
        kind, fields = statement.template.kind, statement.fields
        if kind in (Kind.JUMPS, Kind.ROUNDS) or (kind is Kind.KINKS and self.gradients):
            require(not any(map(self.error, statement.operands().values())))
        if statement.reads_mask():
            require(not self.error(fields["c"]))
        if statement.template.writes:
            # Eager's result would depend on the order of its loops.
            require(not _repeats_elements(self.tensors[fields["a"]]))
            if "b" in statement.operands() and not fields["clone"]:
                require(not self.share_memory(fields["a"], fields["b"]))

    def _accept(self, statement, result, error):
        memory = memory_of(result)
        views = [result, *(x for x in self.tensors.values() if memory_of(x) == memory)]
        if error:
            require(all(error <= ATOL_PER_RMS * _root_mean_square(view) for view in views))
        if self.gradients:
            require(result.dtype == torch.float32 or not result.is_floating_point())
            require(result.isfinite().all())
            self._check_backward([result, *self.tensors.values()])
        self._errors[memory] = error if result.untyped_storage().nbytes() else 0.0
        self.tensors[statement.name] = result

    def _check_backward(self, tensors):
        """Autograd refuses some operators, and writes to what it has saved."""
        total = sum(tensor.sum() for tensor in tensors if tensor.requires_grad)
        _execute("total.backward(retain_graph=True)", {"total": total})


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


def _execute(line, scope):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exec(_compiled(line), scope)
    except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Unusable from error


@functools.lru_cache(64)
def _compiled(line):
    return compile(line, "<line>", "exec")


def _error_of(statement, operands, errors, result, scope):
    kind, inherited = statement.template.kind, max(errors.values(), default=0.0)
    if kind is Kind.JUMPS:
        return 0.0
    if kind in POLYNOMIALS:
        if not any(tensor.is_floating_point() for tensor in (result, *operands.values())):
            return 0.0  # integers wrap alike in any order
        require(result.is_floating_point())
        return _error_of_polynomial(statement, operands, errors, result, scope)
    if kind is Kind.SMOOTH:
        return inherited + ROUNDING * _magnitude(result)
    if kind is Kind.ROUNDS:
        require(all((tensor.double().abs() < 1000).all() for tensor in operands.values()))
        return 2 * ROUNDING * max(1, *map(_magnitude, (result, *operands.values())))
    if not result.is_floating_point() and result.dtype != torch.bool:
        require(all(_converts(tensor, result.dtype) for tensor in operands.values()))
    narrows = any(tensor.itemsize > result.itemsize for tensor in operands.values())
    return inherited and inherited + narrows * ROUNDING * _magnitude(result)


def _error_of_polynomial(statement, operands, errors, result, scope):
    """The same line on absolute values bounds every partial sum, and the spread of an error."""

    def bound(slack):
        unsigned = {f"_{key}": _finite(x).abs() + slack[key] for key, x in operands.items()}
        local = scope | UNSIGNED_WEIGHTS | unsigned
        template = statement.template
        text = statement.format(template.bound or template.text, a="_a", b="_b")
        _execute(text if template.writes else f"_a = {text}", local)
        return local["_a"]

    kind = statement.template.kind
    tight = bound(dict.fromkeys(errors, 0.0))
    largest = _magnitude(tight)
    require(largest < 1e15)
    if any(errors.values()):
        # The sign of a rounded factor decides what its product with infinity is.
        require(all(tensor.isfinite().all() for tensor in operands.values()))
        return _magnitude(bound(errors) - tight) + ROUNDING * largest
    digits = _digits(tensor.dtype for tensor in (result, *operands.values()))
    if kind is Kind.ARITHMETIC:
        digits = max(digits, 24)  # half types are computed in float32, and rounded once
    unit = math.prod(map(_unit, operands.values()))
    if kind is not Kind.AVERAGES and unit >= 2.0**-24 and largest <= unit * 2.0 ** (digits - 1):
        return 0.0
    return ROUNDING * largest


def _digits(dtypes):
    return min(DIGITS[dtype] for dtype in dtypes if dtype.is_floating_point)


def _finite(tensor):
    return tensor.double().nan_to_num(0, 0, 0).contiguous()


def _magnitude(tensor):
    return _finite(tensor).abs().max().item() if tensor.numel() else 0.0


def _root_mean_square(tensor):
    finite = tensor.detach().double()[tensor.isfinite()]
    return finite.square().mean().sqrt().item() if finite.numel() else math.inf


def _unit(tensor):
    """A power of two, at most 1, of which every finite element is a multiple; or else 0."""
    values = _finite(tensor)
    units = (2.0**-shift for shift in (0, 1, 2, 4, 8, 12, 16, 20))
    return next((unit for unit in units if not (values / unit).frac().any()), 0.0)


def _converts(tensor, dtype):
    """C++ leaves undefined what a float outside an integer type's range becomes."""
    if not tensor.is_floating_point():
        return True
    limits, values = torch.iinfo(dtype), tensor.double()
    return ((values >= limits.min) & (values < limits.max)).all()


def _repeats_elements(tensor):
    pairs = list(zip(tensor.shape, tensor.stride(), strict=True))
    end = 1 + sum(max(size - 1, 0) * stride for size, stride in pairs)
    addresses = torch.arange(end).as_strided(tensor.shape, tensor.stride())
    return addresses.unique().numel() < tensor.numel()
