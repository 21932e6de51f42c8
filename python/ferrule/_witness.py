"""Notices that a model has changed between two captures.

A snapshot cannot copy everything that a model reads, such as other modules' globals or opaque
objects. So before a late capture the previous one is repeated, and must give the same graph.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ferrule._capture import Capture
from ferrule._errors import Error, UnsupportedError
from ferrule._placeholders import imitation


class Witness:
    def __init__(self, leaves: Sequence[Any], native: Collection[str], text: str) -> None:
        self._leaves = list(map(imitation, leaves))
        self._native = native
        self._text = text

    def check(self, capture: Callable[[Sequence[Any], Collection[str]], Capture]) -> None:
        try:
            same = capture([make() for make in self._leaves], self._native).text == self._text
        except UnsupportedError:
            same = False
        if not same:
            raise Error(
                "this call needs another capture, but Python state that the model reads has "
                "changed since optimize; call optimize again"
            )
