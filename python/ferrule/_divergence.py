"""Finds the first operator whose compiled result differs from eager's.

The model is captured without decompositions or the user's lowerings. That list of calls then runs
twice: in PyTorch, and as a function that Ferrule compiles like any other.
"""

import bisect
import dataclasses
import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _compat, _compile, _dynamic_shapes
from ferrule._capture import Model, capture
from ferrule._compat_operators import named
from ferrule._contract import Contract
from ferrule._example import Example
from ferrule._random import Seed
from ferrule._same_draws import with_same_draws
from ferrule._specializer import QuietSpecializer
from ferrule._split import run_in_torch
from ferrule._tolerance import Reference, widen
from ferrule._trace import Call, Value, substitute
from ferrule._unroll import unroll
from ferrule._weights import Weights


class Divergence(NamedTuple):
    call: Call
    difference: str
    only_when_fused: bool


def first_divergence(example: Example) -> Divergence | None:
    replay = _Replay(example)
    calls = replay.graph.calls
    used = replay.graph.used()
    results = [value for call in calls for value in call.results if value in used]
    if (found := replay.compare(len(calls), results)) is not None:
        return Divergence(next(c for c in calls if found[0] in c.results), found[1], False)

    # Asking for every result prevents most fusion, so now ask only for those that later calls need.
    def compare_prefix(count: int) -> tuple[Value, str] | None:
        needed = dataclasses.replace(replay.graph, calls=calls[count:]).used()
        made = (value for call in calls[:count] for value in call.results)
        return replay.compare(count, [value for value in made if value in needed])

    if compare_prefix(len(calls)) is None:
        return None
    count = bisect.bisect(range(len(calls)), False, key=lambda n: compare_prefix(n) is not None)
    found = compare_prefix(count)
    return None if found is None else Divergence(calls[count - 1], found[1], True)


class _KeptWhole:
    """These operators, and every one that eager does not itself run by calling others."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names

    def __contains__(self, name: object) -> bool:
        return name in self._names or not _compat.is_composite(named(str(name)))


class _Replay:
    def __init__(self, example: Example) -> None:
        self._leaves = example.leaves
        self._lowerings, self._target = example.model.lowerings, example.model.target
        dims = _dynamic_shapes.parse(None, example.signature, self._leaves)
        self._contract = Contract(example.contract.names, self._leaves, dims)
        whole = _KeptWhole({*_compile.native_operators(), *map(str, self._lowerings)})
        plain = dataclasses.replace(example.model, lowerings={})
        self._captured = capture(plain, self._contract, self._leaves, whole, lambda: None)
        self.graph = self._captured.graph
        if self.graph.depends_on_data():
            tensors = self._run(self._leaves, [], wide=False)
            with torch.random.fork_rng(devices=[]):
                self.graph = unroll(self.graph, tensors, lambda call: _run_call(call, tensors))
        self._seed = Seed()
        run = functools.partial(self._run, self._leaves, self.graph.calls)
        self._reference = Reference(
            with_same_draws(run, self._seed) if self._captured.recipe.streams else run
        )

    def compare(self, count: int, wanted: Sequence[Any]) -> tuple[Value, str] | None:
        """Compiles the first calls. Returns the first wanted value that differs, and how."""
        if not wanted:
            return None

        def function(leaves: Sequence[Any]) -> list[torch.Tensor]:
            tensors = self._run(leaves, self.graph.calls[:count], wide=False)
            return [tensors[value] for value in wanted]

        model = Model(function, Weights(live=False), lowerings=self._lowerings, target=self._target)
        variant = QuietSpecializer(model, self._contract, fallback=True).compile(self._leaves)
        with torch.random.fork_rng(devices=[]), _compile.public_errors():
            results = variant.run(self._leaves, self._seed)
        for value, result in zip(wanted, results, strict=True):
            if (difference := self._reference.difference(value, result)) is not None:
                return value, difference
        return None

    def _run(self, leaves: Sequence[Any], calls: Sequence[Call], wide: bool) -> dict[Value, Any]:
        captured = self._captured
        given = list(captured.inputs.tensors(leaves).values())
        given += [weight.tensor for weight in (*captured.live, *captured.bound)]
        inputs = list(self.graph.inputs)
        values = [*(inputs[:-1] if captured.recipe.streams else inputs), *self.graph.weights]
        tensors = dict(zip(values, map(widen, given) if wide else given, strict=True))
        for call in calls:
            _run_call(_widened(call) if wide else call, tensors)
        return tensors


def _run_call(call: Call, tensors: dict[Value, Any]) -> None:
    name = call.operator.overloadpacket.__name__ if call.operator.namespace == "aten" else ""
    if name.startswith("as_strided"):  # a graph means it for a contiguous operand
        tensors[call.args[0]] = tensors[call.args[0]].clone(memory_format=torch.contiguous_format)
    run_in_torch(call, tensors, {})
    if "empty" in name:  # its contents are arbitrary, so they could differ
        tensors.update({v: torch.zeros_like(tensors[v]) for v in call.results if v is not None})


def _widened(call: Call) -> Call:
    def double(dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if dtype.is_floating_point else dtype

    args, kwargs = substitute(torch.dtype, double, call.args, call.kwargs)
    return dataclasses.replace(call, args=args, kwargs=kwargs)
