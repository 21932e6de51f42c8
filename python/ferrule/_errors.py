"""The exceptions that users see, and the wording of a refusal."""

from collections.abc import Iterable
from typing import NamedTuple

FALLBACK_REMEDY = "Pass fallback=True to run in PyTorch what cannot be compiled."
OPERATOR_REMEDY = (
    "Pass fallback=True to run such operators in PyTorch, "
    "or define them with ferrule.register_lowering."
)


class Error(RuntimeError):
    """The base of every error that Ferrule raises."""

    __module__ = "ferrule"


class Cause(NamedTuple):
    """One reason why a model cannot be compiled. Any field may be empty."""

    operator: str = ""
    location: str = ""
    code: str = ""
    reason: str = ""


class UnsupportedError(Error):
    """The model cannot be compiled exactly. The message lists every cause with its source line."""

    __module__ = "ferrule"
    _causes: tuple[Cause, ...] = ()


def refusal(causes: Iterable[Cause], remedy: str = FALLBACK_REMEDY) -> UnsupportedError:
    distinct = tuple(dict.fromkeys(causes))
    error = UnsupportedError(f"{describe(distinct)}\n{remedy}".rstrip())
    error._causes = distinct
    return error


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def describe(causes: tuple[Cause, ...]) -> str:
    """A heading and a table with one cause on each row."""
    if all(cause.operator for cause in causes):
        count = len({cause.operator for cause in causes})
        heading = f"{count} operator{'s' * (count != 1)} cannot be compiled"
    else:
        heading = "the model cannot be compiled"
    names = [cause.operator.removesuffix(".default") for cause in causes]
    name_width = max(map(len, names))
    location_width = max(len(cause.location) for cause in causes)
    lines = [heading]
    for name, cause in zip(names, causes, strict=True):
        reason, *details = cause.reason.split("\n")
        reason = f"({reason})" if cause.code and reason else reason
        cells = [name.ljust(name_width), cause.location.ljust(location_width), cause.code, reason]
        lines.append("  " + "  ".join(cell for cell in cells if cell))
        lines += [f"    {detail}" for detail in details]
    return "\n".join(lines)
