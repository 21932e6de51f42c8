"""The path that one call takes through a trace: no regions, and numbers for measured symbols."""

import dataclasses
from collections.abc import Callable
from typing import Any

import sympy

from ferrule import _compat, _effects
from ferrule._graph_text import Graph
from ferrule._trace import Call, Value, substitute

# Loops are followed no further, since each call costs memory and time to compile.
_MOST_REPEATED_CALLS = 2000


def unroll(graph: Graph, tensors: dict[Value, Any], run: Callable[[Call], None]) -> Graph:
    """`tensors` holds the inputs and weights, and `run` adds a call's results to it."""
    path = _Path(tensors, run)
    ends = _matching_positions(graph.calls)
    position = 0
    while position < len(graph.calls):
        call = graph.calls[position]
        if len(path.calls) > len(graph.calls) + _MOST_REPEATED_CALLS:
            return dataclasses.replace(graph, calls=path.calls, updates={}, outputs=[])
        if position not in ends:
            path.follow(call)
        elif bool(tensors[path.latest(call.args[0])]) == (call.operator is _effects.END):
            position = ends[position]
        position += 1
    return dataclasses.replace(
        graph,
        calls=path.calls,
        updates={target: path.latest(value) for target, value in graph.updates.items()},
        outputs=[(path.latest(value), strides) for value, strides in graph.outputs],
    )


def _matching_positions(calls: list[Call]) -> dict[int, int]:
    """For each end of a region, its other end."""
    matches, begins = {}, []
    for position, call in enumerate(calls):
        if call.operator is _effects.BEGIN:
            begins.append(position)
        elif call.operator is _effects.END:
            begin = matches[position] = begins.pop()
            matches[begin] = position
    return matches


class _Path:
    def __init__(self, tensors: dict[Value, Any], run: Callable[[Call], None]) -> None:
        self.calls: list[Call] = []
        self._tensors = tensors
        self._run = run
        self._latest: dict[Value, Value] = {}
        self._cells: dict[int, Value] = {}
        self._numbers: dict[Any, sympy.Integer] = {}

    def latest(self, value: Value) -> Value:
        return self._latest.get(value, value)

    def follow(self, call: Call) -> None:
        if call.operator is _effects.ASSIGN:
            self._cells[call.args[0]] = self.latest(call.args[1])
        elif call.operator is _effects.READ:
            self._latest.update(
                dict.fromkeys(filter(None, call.results), self._cells[call.args[0]])
            )
        elif call.operator is _effects.MEASURE:
            self._measure(call.args[1], int(self._tensors[self.latest(call.args[0])]))
        elif call.operator is not _effects.ASSUME:
            self._compute(call)

    def _compute(self, call: Call) -> None:
        args, kwargs = substitute((Value, *_compat.SYMBOLIC), self._now, call.args, call.kwargs)
        results = [x and Value(x.dtype, x.sizes, x.strides) for x in call.results]
        self.calls.append(dataclasses.replace(call, args=args, kwargs=kwargs, results=results))
        self._run(self.calls[-1])
        for old, new in zip(call.results, results, strict=True):
            if old is not None and new is not None:
                self._latest[old] = new
                if call.measures and old is call.results[0]:
                    for size, number in zip(old.sizes, self._tensors[new].shape, strict=True):
                        self._measure(size, number)

    def _measure(self, size: _compat.Size, number: int) -> None:
        if isinstance(expr := _compat.expression(size), sympy.Symbol):
            self._numbers[expr] = sympy.Integer(number)

    def _now(self, item: Any) -> Any:
        if isinstance(item, Value):
            return self.latest(item)
        return _compat.python_type(item)(_compat.expression(item).xreplace(self._numbers))
