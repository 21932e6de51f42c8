"""All that is needed to compile and call one capture again, without the model."""

from collections.abc import Iterator
from typing import NamedTuple

from ferrule._assembly import Assembly
from ferrule._checks import Check
from ferrule._sparse.boundary import Format
from ferrule._sparse.form import accessors


class Feed(NamedTuple):
    """A leaf that the program takes: a tensor, a carrier for an int, or a sparse one's arrays."""

    leaf: int
    sparse: Format | None = None
    order: tuple[int, ...] | None = None  # of a dense one's axes in memory, if it has no gaps


class Recipe(NamedTuple):
    text: str
    sizes: tuple[tuple[int | None, ...], ...]  # of each leaf; None where one varies
    checks: tuple[Check, ...]
    feeds: tuple[Feed, ...]  # the program's first inputs
    live: tuple[str, ...]  # the weights that are its next inputs
    streams: int  # of random numbers; if there are any, the last input is their seed
    bound: tuple[str, ...]
    written: tuple[int, ...]  # positions among the inputs
    results: Assembly
    ignores_strides: bool  # whether eager gives the same values for any strides of the arguments
    ignores_order: bool  # the same, for a coalesced argument in place of an uncoalesced one

    def positions(self) -> Iterator[tuple[Feed, int]]:
        """Each feed, with its first position among the program's inputs."""
        position = 0
        for feed in self.feeds:
            yield feed, position
            sparse = feed.sparse
            position += len(accessors(sparse.form.layout)) + (sparse.shape is None) if sparse else 1
