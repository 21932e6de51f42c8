"""Captures one call of a function as graph text, with what is needed to run the program."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from ferrule import _compat, _locks, _lowering, _random, _source, _training_mode, _tree
from ferrule._branches import Branches
from ferrule._compat_operators import aten
from ferrule._contract import Contract
from ferrule._device_as_cpu import DeviceAsCpu
from ferrule._errors import Cause, Error, UnsupportedError, refusal, summary
from ferrule._functionalize import functionalize
from ferrule._graph_text import Graph
from ferrule._inputs import Inputs, known_sizes
from ferrule._lengths import Lengths
from ferrule._number_types import as_plain_types
from ferrule._python_calls import PythonCalls, symbolic_math
from ferrule._recipe import Feed, Recipe
from ferrule._record import Recorder
from ferrule._results import Results
from ferrule._side_effects import Change, Fingerprints, Watcher
from ferrule._sparse.boundary import Format, Stored
from ferrule._sparse.form import Form, is_sparse, malformed
from ferrule._sparse.primitives import enter
from ferrule._sparse.traced import Sighting, Traced
from ferrule._stride_uses import StrideUses
from ferrule._target import CPU, Target
from ferrule._trace import Call, Value, find, live_calls
from ferrule._tuning.tuner import Tuner
from ferrule._weights import SparseWeight, Weight, Weights, flaw

# Tracing changes state that belongs to the process, and to a model's one private copy.
_LOCK = _locks.RLock()


@dataclass
class Model:
    function: Callable[[Sequence[Any]], Any]  # takes the leaves of a call
    weights: Weights
    state: Sequence[tuple[str, Any]] = ()  # Python state that the function may assign to
    lowerings: _lowering.Lowerings = field(default_factory=_lowering.registered)
    from_dynamo: bool = False  # which passes a float that varies as a tensor
    precision: str | None = None
    tuner: Tuner | None = None
    target: Target = CPU


@dataclass
class Capture:
    recipe: Recipe
    graph: Graph
    inputs: Inputs  # the leaves that are the program's first inputs
    live: list[Weight]  # its other inputs
    bound: list[Weight]
    sparse: list[Sighting]
    draws_in_regions: bool  # whether data decides which random operators run, and how often

    @property
    def text(self) -> str:
        return self.recipe.text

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
        is_tensor = isinstance(leaf, torch.Tensor)
        if is_tensor and (problem := flaw(leaf) or model.target.problem_with(leaf)) is not None:
            _refuse(f"argument '{name}' {problem}")
        if not _tree.is_simple(leaf) and not isinstance(leaf, types.FunctionType):
            _refuse(f"argument '{name}' is a {type(leaf).__name__}, not a tensor or a plain value")
        if _is_sparse(leaf) and (problem := malformed(leaf)) is not None:
            raise Error(f"argument '{name}' {problem}")
    lengths = Lengths()

    def trace(any_count: bool) -> Capture:
        while True:
            try:
                with lengths.kept_symbolic():
                    captured = _Tracer(
                        model, contract, leaves, native, tick, any_count, lengths
                    ).run()
                if not lengths.fixed_a_size:
                    return captured
            except UnsupportedError:
                if not lengths.fixed_a_size:
                    raise

    with _LOCK, _compat.tracing():
        if any(_is_sparse(leaf) and leaf._nnz() < 2 for leaf in leaves):
            with contextlib.suppress(UnsupportedError):
                general = trace(any_count=True)
                if general.inputs.covers_example():
                    return general
        return trace(any_count=False)


class _Tracer:
    def __init__(
        self,
        model: Model,
        contract: Contract,
        leaves: Sequence[Any],
        native: Container[str],
        tick: Callable[[], object],
        any_count: bool,
        lengths: Lengths,
    ) -> None:
        fakes = _compat.Fakes()
        self._model = model
        self._contract = contract
        self._leaves = leaves
        self._native = native
        self._inputs = Inputs(fakes, contract, leaves, any_count)
        self._inputs.precision = model.precision
        self._lengths = lengths if self._inputs.sparse else None
        self._recorder = Recorder(fakes, self, native, model.lowerings, tick)
        self._stride_uses = StrideUses(self._recorder)
        self._positions = {value: index for index, value in self._inputs.values.items()}
        self._held: dict[Weight, Value] = {}
        self._held_sparse: dict[SparseWeight, Traced] = {}
        self._entered: dict[int, tuple[Traced, Stored, str]] = {}  # by id, as each was at first
        self._reassigned: dict[Value, Value] = {}  # by `self.buffer = ...`

    def lift(self, tensor: torch.Tensor, literal: bool) -> Value:
        _check_held(tensor)
        weights = self._model.weights
        return self._value_of(weights.literal(tensor) if literal else weights.meet(tensor))

    def lift_sparse(self, tensor: torch.Tensor) -> Traced:
        with _compat.without_modes():
            _check_held(tensor)
            if (problem := malformed(tensor)) is not None:
                self._recorder.mistake = Error(f"a tensor that the model holds {problem}")
                raise self._recorder.mistake
            weight = self._model.weights.hold_sparse(tensor)
            arrays = tuple(map(self._value_of, weight.arrays))
            stored = Stored(Form.of(tensor), tuple(tensor.shape), arrays)
        if weight not in self._held_sparse:
            self._held_sparse[weight] = self._enter(stored, f"weight '{weight.name}'")
        return self._held_sparse[weight]

    def _enter(self, stored: Stored, origin: str) -> Traced:
        with _compat.without_modes():
            arrays = list(map(self._recorder.stand_in, stored.arrays))
            traced = enter(self._recorder, stored.form, stored.sizes, arrays, origin)
        self._entered[id(traced)] = traced, stored, origin
        self._recorder.sparse_tensors.append(Sighting.of(traced, origin, _source.Source()))
        return traced

    def _sparse_arrays(self) -> list[Value]:
        return [array for _, stored, _ in self._entered.values() for array in stored.arrays]

    def _store(self, traced: Traced) -> Stored:
        return Stored(
            traced.form, tuple(traced.shape), tuple(map(self._recorder.value, traced.arrays))
        )

    def _check_patterns(self) -> None:
        """A program can write to the arrays of the caller's tensor, but cannot give it others."""
        for traced, before, origin in self._entered.values():
            after = self._store(traced)
            if (after.form, after.arrays) != (before.form, before.arrays) or any(
                _compat.expression(new) != _compat.expression(old)
                for new, old in zip(after.sizes, before.sizes, strict=True)
            ):
                _refuse(
                    f"it changes in place which entries {origin} stores; "
                    "only the values may change, so return a new tensor instead"
                )

    def _value_of(self, weight: Weight) -> Value:
        if weight not in self._held:
            self._held[weight] = Value.like(weight.tensor)
        return self._held[weight]

    def address(self, root: Value, absolute: bool) -> bool:
        if absolute:
            self._inputs.pin_offset(root)
        return all(weight.same_layout for weight, value in self._held.items() if value is root)

    def scalar(self, value: Value) -> torch.SymFloat | float | None:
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
            branches = Branches(recorder, watcher, self._sparse_arrays)
            tree, leaves = self._call({value: value for value in self._inputs.names}, branches)
            self._account_for_assignments(watcher, tree, leaves)
        targets = [value for value in self._inputs.names if value in recorder.written]
        targets += self._written_weights()
        exposed = {value for weight, value in self._held.items() if weight.live}
        shared = {*self._inputs.names, *exposed} - self._reassigned.keys()
        results = Results(tree, leaves, shared, private=set(self._held.values()))
        results.add_measured(self._holder)
        contents = [self._reassigned.get(target, target) for target in targets]
        ignores_strides = not self._stride_uses.matter()
        final = functionalize(recorder, [*contents, *results.outputs])
        updates = dict(zip(targets, final, strict=False))
        outputs = list(zip(final[len(targets) :], results.outputs.values(), strict=True))
        return self._finish(updates, outputs, results, ignores_strides)

    def _holder(self, symbol: Any) -> Value:
        """A tensor that holds a measured number."""
        recorder = self._recorder
        if symbol in recorder.scalars:
            return recorder.value(recorder.scalars[symbol])
        if symbol not in recorder.fakes.measured.integers:
            _refuse("the layout of a result depends on a tensor's values")
        holder, size = Value(torch.int64, [], []), recorder.fakes.size(symbol)
        recorder.append(aten.scalar_tensor.default, [size], {"dtype": torch.int64}, [holder])
        return holder

    def _call(
        self, given: dict[Value, Value], branches: Branches | None = None
    ) -> tuple[_tree.Tree | None, list[Any]]:
        """Runs the function on what is `given` for each input. No tensor is left in the results."""
        recorder = self._recorder
        fakes = list(self._leaves)
        for index, value in self._inputs.values.items():
            is_tensor = self._contract.is_tensor(index)
            fakes[index] = recorder.stand_in(given[value]) if is_tensor else value.sizes[0]
        for index, stored in self._inputs.sparse.items():
            argument = stored._replace(arrays=tuple(given[array] for array in stored.arrays))
            fakes[index] = self._enter(argument, f"argument '{self._contract.names[index]}'")
        leaves: list[Any] = []
        home = self._model.target.home
        place = None if home.type == "cpu" else DeviceAsCpu(home, self._leaves, fakes)
        try:
            with (
                _random.without_seeding(recorder.refuse),
                # Only a snapshot has state, and torch.compile, which trains, takes none.
                _training_mode.refused_below(sys._getframe() if self._model.state else None),
                symbolic_math(),
                as_plain_types(),
                PythonCalls(recorder, branches, self._lengths, self._stride_uses),
                recorder,
                place or contextlib.nullcontext(),
            ):
                model = functools.partial(self._model.function, fakes)
                result = model() if branches is None else branches.trace(model, {})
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
        self._check_patterns()
        results = {id(leaf): self._result(leaf) for leaf in leaves}
        return tree, [results[id(leaf)] for leaf in leaves]

    def _result(self, leaf: Any) -> Any:
        if not _is_sparse(leaf):
            return self._recorder.value(leaf) if isinstance(leaf, torch.Tensor) else leaf
        traced = self._recorder.sparse(leaf)
        return self._entered[id(traced)][1] if id(traced) in self._entered else self._store(traced)

    def _account_for_assignments(
        self, watcher: Watcher, tree: _tree.Tree | None, leaves: list[Any]
    ) -> None:
        """A weight replaced by a tensor like it becomes state. Other changes must not matter."""
        recorder = self._recorder
        read = {value.root for call in recorder.calls for value in call.operands()}
        read.update(value.root for value in find(Value, leaves))
        others = []
        for change in watcher.changes():
            name, before, after = change
            if all(isinstance(x, torch.Tensor) and not _is_sparse(x) for x in (before, after)):
                old, new = recorder.value(before), recorder.value(after)
                if old in read and old.dtype == new.dtype and old.sizes == new.sizes:
                    if self._reassigned.setdefault(old, new) is not new:
                        _refuse(f"it assigns to '{name}', which is tied to another tensor")
                    continue
            others.append(change)
        if others and (culprits := self._matter(others, tree, leaves)):
            _refuse(culprits[0].refusal())

    def _matter(
        self, assigned: list[Change], tree: _tree.Tree | None, leaves: list[Any]
    ) -> list[Change]:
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
        copies = {v: Value(v.dtype, v.sizes, v.strides, v.offset) for v in self._inputs.names}
        first, second = dict(enumerate(copies)), dict(enumerate(copies.values()))
        second_tree, second_leaves = self._call(copies)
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
            if not weight.live:
                weight.move(self._model.target.home)
            weight.written = weight.live = True
        return list(written.values())

    def _finish(
        self,
        updates: dict[Value, Value],
        outputs: list[tuple[Value, list[_compat.Size]]],
        results: Results,
        ignores_strides: bool,
    ) -> Capture:
        wanted = [*updates.values(), *(value for value, _ in outputs)]
        seed = _random.new_seed()
        calls = _random.with_streams(self._recorder.calls, seed, self._native)
        carried = _random.with_loop_seeds(live_calls(calls, wanted), seed, self._recorder.new_cell)
        graph = Graph({}, {}, carried, updates, outputs)
        used = graph.used()
        live = [weight for weight in self._held if weight.live]
        bound = [w for w, value in self._held.items() if value in used and not w.live]
        graph.inputs = dict(self._inputs.names)
        graph.inputs.update((self._held[weight], weight.name) for weight in live)
        streams = sum(call.draw is not None for call in calls) if seed in used else 0
        if streams:
            graph.inputs[seed] = "the random seed"
        graph.weights = {self._held[weight]: weight.name for weight in bound}
        self._inputs.exposes_counts = self._recorder.exposes_counts
        text = self._inputs.text(graph)
        places = {value: place for place, value in enumerate(graph.inputs)}
        recipe = Recipe(
            text=text,
            sizes=tuple(map(known_sizes, self._inputs.sizes)),
            checks=self._inputs.checks(),
            feeds=self._feeds(self._inputs.taking_trivial(results.sparse)),
            live=tuple(weight.name for weight in live),
            streams=streams,
            bound=tuple(weight.name for weight in bound),
            written=tuple(places[target] for target in updates),
            results=results.assembly(self._inputs, places),
            ignores_strides=ignores_strides,
            ignores_order=not (self._recorder.exposes_order or self._recorder.written),
        )
        sparse, draws = self._recorder.sparse_tensors, _random.draws_in_regions(calls)
        return Capture(recipe, graph, self._inputs, live, bound, sparse, draws)

    def _feeds(self, trivial: Container[int]) -> tuple[Feed, ...]:
        feeds = [Feed(i, Format.of(x, i in trivial)) for i, x in self._inputs.sparse.items()]
        for index in self._inputs.values:
            leaf = self._leaves[index]
            order = Value.like(leaf).memory_order() if isinstance(leaf, torch.Tensor) else None
            feeds.append(Feed(index, order=None if order is None else tuple(order)))
        return tuple(sorted(feeds, key=lambda feed: feed.leaf))


def _is_sparse(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_sparse(value)


def _check_held(tensor: torch.Tensor) -> None:
    if (problem := flaw(tensor)) is not None:
        _refuse(f"a tensor that the model holds {problem}")


def _refuse(reason: str) -> NoReturn:
    raise refusal([Cause(reason=reason)])


def _summary(error: Exception) -> str:
    if isinstance(error, _compat.DATA_DEPENDENT_VALUE):
        return "Python code depends on a tensor's values; use torch.cond or torch.where"
    return summary(error)
