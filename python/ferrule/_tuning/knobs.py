"""The compiler's offers and the tuner's choices, as src/kernel/choices.h words them."""

from collections.abc import Mapping
from typing import NamedTuple

from ferrule import _native

# The value of each knob, by site and knob. A site is a kind of kernel with its sizes.
Choices = Mapping[tuple[str, str], int]


class Offer(NamedTuple):
    site: str
    knob: str
    values: tuple[int, ...]  # the default first
    steps: tuple[int, ...]


def encode(choices: Choices) -> str:
    return "".join(f"{site}\t{knob}\t{value}\n" for (site, knob), value in sorted(choices.items()))


def offers(graph: str, isa: str, choices: Choices) -> list[Offer]:
    """They depend on the choices, since another algorithm has other knobs."""
    rows = (line.split("\t") for line in _native.offer(graph, isa, encode(choices)).splitlines())
    return [
        Offer(site, knob, tuple(map(int, values.split())), tuple(map(int, steps.split())))
        for site, knob, values, steps in rows
    ]
