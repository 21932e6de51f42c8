"""Captures one call of a function as graph text, with what is needed to run the program."""

import sys
import threading
import types
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from ferrule import _compat, _lowering, _random, _source, _training_mode, _tree
from ferrule._contract import Contract
from ferrule._errors import Cause, UnsupportedError, refusal, summary
from ferrule._functionalize import functionalize
from ferrule._graph_text import Graph
from ferrule._inputs import Inputs, Reader
from ferrule._python_calls import PythonCalls, symbolic_math
from ferrule._record import Recorder
from ferrule._results import Part, Results
from ferrule._side_effects import Fingerprints, Watcher
from ferrule._trace import Call, Value, live_calls
from ferrule._weights import Weight, Weights, flaw

# Tracing changes state that belongs to the process, and to a model's one private copy.
_LOCK = threading.RLock()


@dataclass
class Model:
    function: Callable[[Sequence[Any]], Any]  # takes the leaves of a call
    weights: Weights
    state: Sequence[tuple[str, Any]] = ()  # Python state that the function may assign to
    lowerings: _lowering.Lowerings = field(default_factory=_lowering.registered)
    from_dynamo: bool = False  # which passes a float that varies as a tensor


@dataclass
class Capture:
    text: str
    graph: Graph
    inputs: Inputs  # the leaves that are the program's first inputs
    live: list[Weight]  # its other inputs
    bound: list[Weight]
    written: list[int]  # positions among the inputs
    python_check: Reader | None
    build_results: Part
    streams: int  # of random numbers; if there are any, the last input is their seed
    draws_in_regions: bool  # whether data decides which random operators run, and how often

    def code_at(self, location: str) -> str:
        """The user's code at a location that the text mentions."""
        sources = (call.source for call in self.graph.calls if str(call.source) == location)
        return next(sources, _source.Source()).cause("", "").code


def capture(
    model: Model,
    contract: Contract,
    leaves: Sequence[Any],
    native: Container[str],
    tick: Callable[[], object],
) -> Capture:
    """Operators named in `native` are kept whole. Raises UnsupportedError."""
    for name, leaf in zip(contract.names, leaves, strict=True):
        if isinstance(leaf, torch.Tensor) and (problem := flaw(leaf)) is not None:
            _refuse(f"argument '{name}' {problem}")
        if not _tree.is_simple(leaf) and not isinstance(leaf, types.FunctionType):
            _refuse(f"argument '{name}' is a {type(leaf).__name__}, not a tensor or a plain value")
    with _LOCK, _compat.tracing():
        return _Tracer(model, contract, leaves, native, tick).run()


class _Tracer:
    def __init__(
        self,
        model: Model,
        contract: Contract,
        leaves: Sequence[Any],
        native: Container[str],
        tick: Callable[[], object],
    ) -> None:
        fakes = _compat.Fakes()
        self._model = model
        self._contract = contract
        self._leaves = leaves
        self._native = native
        self._inputs = Inputs(fakes, contract, leaves)
        self._recorder = Recorder(fakes, self, native, model.lowerings, tick)
        self._positions = {value: index for index, value in self._inputs.values.items()}
        self._held: dict[Weight, Value] = {}
        self._reassigned: dict[Value, Value] = {}  # by `self.buffer = ...`

    def lift(self, tensor: torch.Tensor, literal: bool) -> Value:
        if (problem := flaw(tensor)) is not None:
            raise refusal([Cause(reason=f"a tensor that the model holds {problem}")])
        weights = self._model.weights
        weight = weights.literal(tensor) if literal else weights.hold(tensor)
        if weight not in self._held:
            self._held[weight] = Value.like(weight.tensor)
        return self._held[weight]

    def lift_sparse(self, tensor: torch.Tensor) -> NoReturn:
        _refuse(f"a tensor that the model holds {flaw(tensor)}")

    def address(self, root: Value, absolute: bool) -> bool:
        if absolute and root in self._positions:
            self._inputs.pin_offset(self._positions[root])
        return all(weight.same_layout for weight, value in self._held.items() if value is root)

    def scalar(self, value: Value) -> torch.SymFloat | None:
        carries = self._model.from_dynamo and value in self._positions
        return self._inputs.scalar(self._positions[value]) if carries else None

    def run(self) -> Capture:
        try:
            return self._trace()
        finally:
            if self._recorder.mistake is not None:
                raise self._recorder.mistake

    def _trace(self) -> Capture:
        recorder = self._recorder
        with Watcher(self._model.state) as watcher:
            tree, leaves = self._call(self._inputs.values)
            self._account_for_assignments(watcher, tree, leaves)
        targets = [value for value in self._positions if value in recorder.written]
        targets += self._written_weights()
        exposed = {value for weight, value in self._held.items() if weight.live}
        shared = {*self._positions, *exposed} - self._reassigned.keys()
        results = Results(tree, leaves, shared, private=set(self._held.values()))
        results.add_measured(self._holder)
        contents = [self._reassigned.get(target, target) for target in targets]
        final = functionalize(recorder, [*contents, *results.outputs])
        updates = dict(zip(targets, final, strict=False))
        outputs = list(zip(final[len(targets) :], results.outputs.values(), strict=True))
        return self._finish(updates, outputs, results)

    def _holder(self, symbol: Any) -> Value:
        """A tensor that holds a measured number."""
        recorder = self._recorder
        if symbol in recorder.scalars:
            return recorder.value(recorder.scalars[symbol])
        if symbol not in recorder.fakes.measured.integers:
            _refuse("the layout of a result depends on a tensor's values")
        holder, size = Value(torch.int64, [], []), recorder.fakes.size(symbol)
        recorder.append(
            torch.ops.aten.scalar_tensor.default, [size], {"dtype": torch.int64}, [holder]
        )
        return holder

    def _call(self, arguments: dict[int, Value]) -> tuple[_tree.Tree | None, list[Any]]:
        """Runs the function, and returns its results with a Value for each tensor."""
        recorder = self._recorder
        fakes = list(self._leaves)
        for index, value in arguments.items():
            is_tensor = self._contract.is_tensor(index)
            fakes[index] = recorder.stand_in(value) if is_tensor else value.sizes[0]
        leaves: list[Any] = []
        try:
            with (
                _random.without_seeding(recorder.refuse),
                # Only a snapshot has state, and torch.compile, which trains, takes none.
                _training_mode.refused_below(sys._getframe() if self._model.state else None),
                symbolic_math(),
                PythonCalls(recorder),
                recorder,
            ):
                result = self._model.function(fakes)
            recorder.state_assumptions(len(recorder.calls))
            tree = _tree.flatten(result, leaves)
        except _tree.TooDeepError:
            _refuse("a result contains itself or is nested too deeply")
        except Exception as error:
            if recorder.refusals:
                raise refusal(recorder.refusals) from None
            if isinstance(error, UnsupportedError):
                raise
            raise refusal([_source.of_exception(error).cause("", _summary(error))]) from error
        if recorder.refusals:
            raise refusal(recorder.refusals)
        for leaf in leaves:
            if not _tree.is_simple(leaf):
                _refuse(f"it returns a {type(leaf).__name__}{_tree.cache_advice(leaf)}")
        return tree, [recorder.value(x) if isinstance(x, torch.Tensor) else x for x in leaves]

    def _account_for_assignments(
        self, watcher: Watcher, tree: _tree.Tree | None, leaves: list[Any]
    ) -> None:
        """A weight replaced by a tensor like it becomes state. Other changes must not matter."""
        recorder = self._recorder
        read = {value.root for call in recorder.calls for value in call.operands()}
        read.update(leaf.root for leaf in leaves if isinstance(leaf, Value))
        others = []
        for name, before, after in watcher.changes():
            if isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor):
                old, new = recorder.value(before), recorder.value(after)
                if old in read and old.dtype == new.dtype and old.sizes == new.sizes:
                    if self._reassigned.setdefault(old, new) is not new:
                        _refuse(f"it assigns to '{name}', which is tied to another tensor")
                    continue
            others.append(name)
        if others and (culprits := self._matter(others, tree, leaves)):
            _refuse(
                f"it assigns to '{culprits[0]}', which changes what a later call does; "
                "keep such state in a buffer of fixed shape"
            )

    def _matter(self, assigned: list[str], tree: _tree.Tree | None, leaves: list[Any]) -> list[str]:
        """The assignments that a later call may notice. A counter may only be counted on."""
        second = Watcher(self._model.state)
        if not self._repeats(tree, leaves):
            return assigned
        counters = second.blur_counters()
        try:
            return counters if counters and not self._repeats(tree, leaves) else []
        except UnsupportedError:
            return counters

    def _repeats(self, tree: _tree.Tree | None, leaves: list[Any]) -> bool:
        """Whether a second call, with the Python state that the first left, computes the same."""
        recorder = self._recorder
        first_calls, written = list(recorder.calls), set(recorder.written)
        first = self._inputs.values
        second = {i: Value(v.dtype, v.sizes, v.strides, v.offset) for i, v in first.items()}
        second_tree, second_leaves = self._call(second)
        fingerprints = Fingerprints()

        def digest(calls: list[Call], arguments: dict[int, Value], results: list[Any]) -> Any:
            labels = {value: index for index, value in arguments.items()}
            items = [*results, *arguments.values(), *self._held.values()]
            return fingerprints.of(calls, labels, items)

        # Each call has a seed of its own, so random numbers that were kept differ from new ones.
        seeds = [_random.new_seed(), _random.new_seed()]
        earlier = _random.with_streams(first_calls, seeds[0])
        later = _random.with_streams(recorder.calls[len(first_calls) :], seeds[1])
        same = digest(earlier, {**first, -1: seeds[0]}, leaves) == digest(
            earlier + later, {**second, -1: seeds[1]}, second_leaves
        )
        recorder.calls, recorder.written = first_calls, written
        return bool(same) and tree == second_tree

    def _written_weights(self) -> list[Value]:
        """These become state: inputs of this and every later capture."""
        changed = self._recorder.written | self._reassigned.keys()
        written = {weight: value for weight, value in self._held.items() if value in changed}
        for weight in written:
            if not weight.live and self._model.weights.shares_memory(weight):
                _refuse(f"it writes to '{weight.name}', which shares memory with another tensor")
        for weight in written:
            weight.written = weight.live = True
        return list(written.values())

    def _finish(
        self,
        updates: dict[Value, Value],
        outputs: list[tuple[Value, list[_compat.Size]]],
        results: Results,
    ) -> Capture:
        wanted = [*updates.values(), *(value for value, _ in outputs)]
        seed = _random.new_seed()
        calls = _random.with_streams(self._recorder.calls, seed, self._native)
        carried = _random.with_loop_seeds(live_calls(calls, wanted), seed, self._recorder.new_cell)
        graph = Graph({}, {}, carried, updates, outputs)
        used = graph.used()
        live = [weight for weight in self._held if weight.live]
        bound = [w for w, value in self._held.items() if value in used and not w.live]
        graph.inputs = {value: self._contract.names[i] for value, i in self._positions.items()}
        graph.inputs.update((self._held[weight], weight.name) for weight in live)
        streams = sum(call.draw is not None for call in calls) if seed in used else 0
        if streams:
            graph.inputs[seed] = "the random seed"
        graph.weights = {self._held[weight]: weight.name for weight in bound}
        text = self._inputs.text(graph)
        places = {value: place for place, value in enumerate(graph.inputs)}
        return Capture(
            text=text,
            graph=graph,
            inputs=self._inputs,
            live=live,
            bound=bound,
            written=[places[target] for target in updates],
            python_check=self._inputs.python_check(),
            build_results=results.builder(self._inputs, places),
            streams=streams,
            draws_in_regions=_random.draws_in_regions(calls),
        )


def _refuse(reason: str) -> NoReturn:
    raise refusal([Cause(reason=reason)])


def _summary(error: Exception) -> str:
    if isinstance(error, _compat.DATA_DEPENDENT_VALUE):
        return "Python code depends on a tensor's values; use torch.cond or torch.where"
    return summary(error)
