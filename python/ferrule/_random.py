"""Random operators: where their numbers come from.

A program with random operators has one more input, a seed, which each call draws from torch's
generator. Each operator adds its own stream number to it, so no two are ever merged.
"""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NoReturn

import torch

from ferrule import _compat, _effects
from ferrule._compat import Operator
from ferrule._compat_operators import named
from ferrule._errors import refusal
from ferrule._trace import Call, Draw, Value, find, named_arguments, substitute

_ALL_BITS = named("aten.random.from")
_RESEEDING = "it sets the state of torch's random generator; do that outside the model"


class Seed:
    """The seed of one call, drawn when it is first needed, however many programs are tried."""

    _tensor: torch.Tensor | None = None

    def get(self) -> torch.Tensor:
        if self._tensor is None:
            self._tensor = torch.empty((), dtype=torch.int64, device="cpu").random_(-(2**63), None)
        return self._tensor

    def skip(self, streams: int) -> "Seed":
        """The seed whose first stream is the one that follows so many of this seed's."""
        later = Seed()
        later._tensor = self.get() + streams
        return later


def draws(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call uses random numbers. Dropout and its kin can be switched off."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    switches = {"train", "training", "dropout", "dropout_p"}
    if "dropout" in operator.name():
        switches.add("p")
    arguments = named_arguments(operator, args, kwargs)
    return all(value != 0 for parameter, value in arguments if parameter.name in switches)


def new_seed() -> Value:
    return Value(torch.int64, [], [])


def with_streams(
    calls: Sequence[Call], seed: Value, native: Container[str] | None = None
) -> list[Call]:
    """Numbers the random calls in order, or only the `native` ones."""
    numbered, stream = [], 0
    for call in calls:
        if draws(call.operator, call.args, call.kwargs):
            if find(torch.Generator, [*call.args, *call.kwargs.values()]):
                reason = "an explicit generator is not supported; use torch.manual_seed"
                raise refusal([call.source.cause(call.operator, reason)])
            if native is None or str(call.operator) in native:
                call = dataclasses.replace(call, draw=Draw(seed, stream))
                stream += 1
        numbered.append(call)
    return numbered


def draws_in_regions(calls: Sequence[Call]) -> bool:
    steps = ((call.operator is _effects.BEGIN) - (call.operator is _effects.END) for call in calls)
    depths = itertools.accumulate(steps)
    return any(call.draw and depth > 0 for call, depth in zip(calls, depths, strict=True))


def with_loop_seeds(calls: Sequence[Call], outer: Value, new_cell: Callable[[], int]) -> list[Call]:
    """A region may repeat, so one that draws carries a seed, and draws its own next one."""
    spare_streams = itertools.count(-1, -1)
    levels: list[list[Call]] = [[]]
    for call in calls:
        if call.operator is _effects.BEGIN:
            levels.append([])
        levels[-1].append(call)
        if call.operator is _effects.END:
            region = levels.pop()
            if any(inner.draw for inner in region):
                region = _carry(region, outer, new_cell(), next(spare_streams))
            levels[-1] += region
    return levels[0]


def _carry(region: list[Call], outer: Value, cell: int, stream: int) -> list[Call]:
    begin, *body, end = region
    seed, following = new_seed(), new_seed()

    def inside(call: Call) -> Call:
        args, _ = substitute(Value, lambda x: seed if x is outer else x, call.args, {})
        draw = call.draw._replace(seed=seed) if call.draw and call.draw.seed is outer else call.draw
        return dataclasses.replace(call, args=args, draw=draw)

    return [
        Call(_effects.ASSIGN, [cell, outer], {}, [], begin.source),
        begin,
        Call(_effects.READ, [cell], {}, [seed], begin.source),
        *map(inside, body),
        Call(
            _ALL_BITS, [seed, -(2**63), None], {}, [following], end.source, draw=Draw(seed, stream)
        ),
        Call(_effects.ASSIGN, [cell, following], {}, [], end.source),
        end,
    ]


@contextlib.contextmanager
def without_seeding(refuse: Callable[[str, str], NoReturn]) -> Iterator[None]:
    """Seeding never reaches the dispatcher, so a trace would silently leave it out."""
    generator = torch.default_generator
    seed, state = generator.initial_seed(), generator.get_state()
    guard = _GuardedGenerator(generator, refuse)
    with (
        _compat.replaced(torch, "default_generator", guard),
        _compat.replaced(torch.random, "default_generator", guard),
    ):
        yield
    if generator.initial_seed() != seed:  # by way of another name for the generator
        generator.set_state(state)
        refuse("", _RESEEDING)


class _GuardedGenerator:
    """Other threads, which are not being traced, get the generator's own methods."""

    def __init__(self, generator: torch.Generator, refuse: Callable[[str, str], NoReturn]) -> None:
        self._generator = generator
        self._refuse = refuse
        self._thread = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if name in ("manual_seed", "seed", "set_state") and threading.get_ident() == self._thread:
            self._refuse("", _RESEEDING)
        return getattr(self._generator, name)
