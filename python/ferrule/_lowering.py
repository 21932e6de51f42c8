"""Operators that the user defines in terms of others, and the checks on such a definition."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ferrule import _compat
from ferrule._compat import Operator
from ferrule._errors import Error
from ferrule._source import Source

Lowering = Callable[..., Any]
Lowerings = Mapping[Operator, Lowering]
_Function = TypeVar("_Function", bound=Lowering)

_REGISTERED: dict[Operator, Lowering] = {}


def register_lowering(op: Any) -> Callable[[_Function], _Function]:
    """A decorator that supplies or overrides an operator, in terms of other torch operators.

    `op` is an overload such as `torch.ops.aten.gelu.default`, a packet such as
    `torch.ops.aten.gelu`, or a `torch.library.custom_op`. The function takes the operator's
    arguments and returns its results, or NotImplemented to leave that call to Ferrule.
    It applies to models that are compiled afterwards.
    """
    overloads = _compat.overloads(op)
    if not overloads:
        raise Error(
            "register_lowering takes an operator, such as torch.ops.aten.gelu.default or a "
            f"torch.library.custom_op, but got {op!r}"
        )
    operators = [operator for operator in overloads if _obstacle(operator) is None]
    if not operators:
        raise Error(f"{op} cannot have a lowering, because {_obstacle(overloads[0])}")

    def register(function: _Function) -> _Function:
        if not callable(function):
            raise Error(f"the lowering of {op} must be a function, but is {function!r}")
        _REGISTERED.update(dict.fromkeys(operators, function))
        return function

    return register


def registered() -> Lowerings:
    """A copy, so that all the captures of one model agree."""
    return dict(_REGISTERED)


def _obstacle(operator: Operator) -> str | None:
    if _compat.may_alias(operator):
        return "its result may share memory with its operand"
    if _compat.is_mutating(operator) and operator.namespace == "aten":
        return "it writes in place; register its out-of-place form, which Ferrule uses for it"
    return None


def with_defaults(
    function: Lowering, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The dispatcher omits arguments at their defaults. Restores those that the function takes."""
    args, kwargs = list(args), dict(kwargs)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return args, kwargs

    def takes(*args: Any, **kwargs: Any) -> bool:
        try:
            return signature.bind_partial(*args, **kwargs) is not None
        except TypeError:
            return False

    for parameter in _compat.parameters(operator)[len(args) :]:
        if not parameter.keyword_only and takes(*args, None, **kwargs):
            args.append(parameter.default)
        elif parameter.name not in kwargs and takes(*args, **kwargs, **{parameter.name: None}):
            kwargs[parameter.name] = parameter.default
    return args, kwargs


def mismatch(expected: Sequence[Any], results: Sequence[Any]) -> str | None:
    """How a lowering's results differ from the operator's own, if they do."""
    if len(results) != len(expected):
        return f"returns {len(results)} results, but the operator returns {len(expected)}"
    for position, (want, got) in enumerate(zip(expected, results, strict=True)):
        if isinstance(want, torch.Tensor) and not (
            isinstance(got, torch.Tensor) and got.dtype == want.dtype and got.shape == want.shape
        ):
            which = f" as result {position}" if len(expected) > 1 else ""
            return f"returns {_kind(got)}{which}, but the operator returns {_kind(want)}"
    return None


def _kind(result: object) -> str:
    if not isinstance(result, torch.Tensor):
        return f"a {type(result).__name__}"
    return f"{str(result.dtype).removeprefix('torch.')}{list(map(_compat.hint, result.shape))}"


def label(function: Lowering) -> str:
    """Its name and where it is defined."""
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return name if code is None else f"{name} ({Source(code.co_filename, code.co_firstlineno)})"


def mistake(function: Lowering, operator: Operator, source: Source, problem: str) -> Error:
    cause = source.cause(operator, "")
    call = f"\n  called at {cause.location}  {cause.code}".rstrip() if cause.location else ""
    name = str(operator).removesuffix(".default")
    return Error(f"the lowering {label(function)} of {name} {problem}{call}")
