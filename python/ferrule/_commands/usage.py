"""Exit statuses, and arguments that several commands take."""

import argparse
import re
from collections.abc import Callable

from ferrule._errors import Error

FAILURE = 1
BAD_USAGE = 2


class UsageError(Error):
    """The command line is at fault."""


def number(kind: type[int] | type[float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected a number from {low} to {high}, not {text!r}")

    return parse


def named_shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"\d{1,18}([x,]\d{1,18})*", sizes, re.ASCII):
        raise argparse.ArgumentTypeError(f"expected a name and sizes, as in x=2x128, not {text!r}")
    return name, list(map(int, re.split("[x,]", sizes)))
