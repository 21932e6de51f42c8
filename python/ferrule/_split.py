"""Fallback: runs single operators in PyTorch, between programs compiled from the rest.

Every piece takes all of the graph's inputs, which carry its symbols. So the first piece checks the
capture's assumptions before anything runs, and the last one makes all the writes.
"""

import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ferrule import _compat, _native
from ferrule._capture import Capture
from ferrule._compat_operators import aten
from ferrule._errors import Cause, UnsupportedError
from ferrule._formula import Reader
from ferrule._graph_text import DTYPES, Graph
from ferrule._trace import Call, Value, find, substitute, written_arguments


@dataclasses.dataclass
class Piece:
    text: str
    program: _native.Program
    operands: list[Value]  # after the graph's own inputs
    strides: list[Reader]  # that the program expects of each operand
    results: list[Value]


class SplitProgram:
    """Stands in for a native Program. Raises UnsupportedError if the graph cannot be split."""

    def __init__(
        self,
        capture: Capture,
        error: UnsupportedError,
        load: Callable[[str], _native.Program],
        home: torch.device,
    ) -> None:
        self._home = home
        self.causes: tuple[Cause, ...] = ()
        self.capture = capture
        while True:
            causes = tuple(dict.fromkeys(self.causes + error._causes))
            if causes == self.causes or not _can_split(capture.graph, causes):
                raise error
            self.causes = causes
            try:
                self.steps = self._plan(load)
                break
            except UnsupportedError as further:
                error = further
        calls = [step for step in self.steps if isinstance(step, Call)]
        arguments = [[call.args, list(call.kwargs.values())] for call in calls]
        self._numbers = find(_compat.SYMBOLIC, arguments)
        self._read_numbers = capture.inputs.reader(self._numbers)

    def reloaded(self, load: Callable[[str], _native.Program]) -> "SplitProgram":
        """The same steps, with other programs for the same texts."""
        other = copy.copy(self)
        other.steps = [
            dataclasses.replace(step, program=load(step.text)) if isinstance(step, Piece) else step
            for step in self.steps
        ]
        return other

    def prepare(self, threads: int, /) -> None:
        for step in self.steps:
            if isinstance(step, Piece):
                step.program.prepare(threads)

    def try_run(self, inputs: Sequence[Any], threads: int, /) -> list[Any] | None:
        outputs = self._first.program.try_run(inputs, threads)
        return None if outputs is None else self._run_rest(inputs, outputs, threads, None)

    def profile(self, inputs: Sequence[Any], threads: int, /) -> list[tuple[str, float]]:
        """An operator that runs in PyTorch is one step."""
        times = self._first.program.profile(inputs, threads)
        self._run_rest(inputs, self._first.program.run(inputs, threads), threads, times)
        return times

    @property
    def _first(self) -> Piece:
        assert isinstance(self.steps[0], Piece)
        return self.steps[0]

    def _run_rest(
        self,
        inputs: Sequence[Any],
        outputs: list[Any],
        threads: int,
        times: list[tuple[str, float]] | None,
    ) -> list[Any]:
        """`outputs` are those of the first piece."""
        capture = self.capture
        tensors = dict(zip(capture.graph.inputs, inputs, strict=True))
        tensors.update(zip(capture.graph.weights, (w.tensor for w in capture.bound), strict=True))
        tensors.update(zip(self._first.results, outputs, strict=True))
        leaves = capture.inputs.leaves_from(inputs)
        numbers = dict(zip(map(id, self._numbers), self._read_numbers(leaves), strict=True))
        for step in self.steps[1:]:
            if isinstance(step, Call):
                start = time.perf_counter()
                run_in_torch(step, tensors, numbers, self._home)
                if times is not None:
                    times.append((str(step.operator), time.perf_counter() - start))
                continue
            pairs = zip(step.operands, step.strides, strict=True)
            operands = [_with_strides(tensors[value], read(leaves)) for value, read in pairs]
            if times is not None:
                times += step.program.profile([*inputs, *operands], threads)
                if step is self.steps[-1]:
                    break  # it has made the writes
            outputs = step.program.run([*inputs, *operands], threads)
            tensors.update(zip(step.results, outputs, strict=False))
        return outputs

    def _plan(self, load: Callable[[str], _native.Program]) -> list[Piece | Call]:
        graph, inputs = self.capture.graph, self.capture.inputs
        groups = _alternate(graph.calls, self.causes)
        pieces = [_piece_graph(graph, groups, index) for index in range(0, len(groups), 2)]
        steps: list[Piece | Call] = []
        for piece, in_torch in itertools.zip_longest(pieces, groups[1::2], fillvalue=None):
            assert piece is not None
            operands = [value for value in piece.inputs if value not in graph.inputs]
            strides = [inputs.reader(piece.strides[value]) for value in operands]
            results = [] if in_torch is None else [value for value, _ in piece.outputs]
            text = inputs.text(piece)
            steps.append(Piece(text, load(text), operands, strides, results))
            steps += in_torch or []
        return steps


def _is_refused(call: Call, causes: Collection[Cause]) -> bool:
    values = [*call.operands(), *filter(None, call.results)]
    place = (str(call.operator), str(call.source))
    return any(cause[:2] == place for cause in causes) or not all(map(_is_storable, values))


def _is_storable(value: Value) -> bool:
    return value.dtype in DTYPES.values()


def _can_split(graph: Graph, causes: Collection[Cause]) -> bool:
    edges = [*graph.inputs, *(value for value, _ in graph.outputs)]
    # These would address PyTorch's layout of their operand, rather than a contiguous one.
    strided = (call for call in graph.calls if "as_strided" in str(call.operator))
    return (
        all(cause.operator for cause in causes)
        and not graph.depends_on_data()
        and all(map(_is_storable, edges))
        and not any(_is_refused(call, causes) for call in strided)
    )


def _alternate(calls: Sequence[Call], causes: Collection[Cause]) -> list[list[Call]]:
    """Runs of calls: compiled at even positions, in PyTorch at odd ones. The last is compiled."""
    groups: list[list[Call]] = [[]]
    for call in calls:
        if _is_refused(call, causes) != (len(groups) % 2 == 0):
            groups.append([])
        groups[-1].append(call)
    return groups if len(groups) % 2 else [*groups, []]


def _piece_graph(graph: Graph, groups: list[list[Call]], index: int) -> Graph:
    calls = groups[index]
    made = [value for call in calls for value in call.results if value is not None]
    final = [*graph.updates.values(), *(value for value, _ in graph.outputs)]
    read = [value for call in calls for value in call.operands()]
    if index == len(groups) - 1:
        read += final
        updates, outputs = graph.updates, graph.outputs
    else:
        later = {value for group in groups[index + 1 :] for c in group for value in c.operands()}
        later.update(final)
        updates, outputs = {}, [(value, value.dense_strides()) for value in made if value in later]
    known = {*made, *graph.inputs, *graph.weights}
    operands = [value for value in dict.fromkeys(read) if value not in known]
    return Graph(
        inputs={**graph.inputs, **dict.fromkeys(operands, "an intermediate result")},
        weights={value: graph.weights[value] for value in read if value in graph.weights},
        calls=calls,
        updates=updates,
        outputs=outputs,
        strides={value: value.dense_strides() for value in operands},
    )


def run_in_torch(
    call: Call, tensors: dict[Value, Any], numbers: dict[int, Any], home: torch.device | None = None
) -> None:
    targets = find(Value, written_arguments(call.operator, call.args, call.kwargs))

    def at_home(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if home is None or tensor.device == home else tensor.to(home)

    copies = {value: at_home(tensors[value].detach()).clone() for value in targets}

    def look_up(item: Any) -> Any:
        if not isinstance(item, Value):
            return numbers[id(item)]
        return copies[item] if item in copies else at_home(tensors[item])

    args, kwargs = substitute((Value, *_compat.SYMBOLIC), look_up, call.args, call.kwargs)
    operator = aten.reshape.default if call.operator is aten.view.default else call.operator
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        results = find(torch.Tensor, [operator(*args, **kwargs), *copies.values()])
        # A view of an input would look like overlap to the piece that writes that input.
        results = [result.clone() for result in results] if operator.is_view else results
    tensors.update(zip(filter(None, call.results), results, strict=False))


def _with_strides(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    if list(tensor.stride()) == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
