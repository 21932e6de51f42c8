"""The programs for the calls of one form: the same nesting, dtypes, ranks and Python values."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ferrule import _compat, _compat_transformers
from ferrule._accelerate import arguments, rooms
from ferrule._accelerate.appends import Appends
from ferrule._accelerate.arguments import Call, Path
from ferrule._accelerate.frozen import Frozen
from ferrule._accelerate.replay import Replay
from ferrule._capture import Capture, Model
from ferrule._contract import Contract, Dim, same_value, sizes_of
from ferrule._errors import Cause, refusal
from ferrule._progress import Progress
from ferrule._side_effects import Watcher
from ferrule._specializer import Specializer
from ferrule._variant import MISS

_STATEFUL = "it changes '{}', and accelerate runs a copy of the model; use ferrule.optimize"


class Form:
    def __init__(
        self, frozen: Frozen, forward: Callable[..., Any], call: Call, counters: set[str]
    ) -> None:
        """`call` holds a tuple of positional arguments and a dict of named ones. Captures add to
        `counters`."""
        self._counters = counters
        self._frozen, self._forward, self._form = frozen, forward, call.form
        paths: list[Path] = []

        def note(path: Path) -> Any:
            paths.append(path)
            return call.leaves[len(paths) - 1]

        arguments.rebuild(call.form, note)
        names = [_argument_name(forward, path) for path in paths]
        ranks = [len(sizes_of(leaf)) for leaf in call.leaves]
        plain = {names[i]: i for i, path in enumerate(paths) if len(path) == 1 and ranks[i] > 1}
        tokens = [plain[name] for name in _compat_transformers.TOKEN_ARGUMENTS if name in plain]
        self._cached = [i for i, x in enumerate(names) if x in _compat_transformers.CACHE_ARGUMENTS]
        self._tokens = tokens[0] if tokens else None
        self._growing = [
            i
            for i in self._cached
            if tokens and ranks[i] > 2 and _compat_transformers.is_appended_to(paths[i][1:])
        ]
        self._replays: list[Replay] = []
        labels = [name + "".join(map(_step, x[1:])) for name, x in zip(names, paths, strict=True)]
        dims = [
            tuple(Dim(f"{index}.{axis}") for axis in range(rank))
            for index, rank in enumerate(ranks)
        ]
        model = Model(self._trace, frozen.weights, frozen.state, frozen.lowerings)
        model.precision, model.tuner = frozen.options.precision, frozen.options.tuner
        model.target = frozen.options.target
        self._specializer = _Specializer(model, Contract(labels, call.leaves, dims), frozen)

    def run(self, call: Call, finish: Callable[[Any], Any] | None) -> Any:
        """Returns MISS where PyTorch must run the call. `finish` sees each new result."""
        if self._specializer.refused_whole:
            return MISS
        leaves = call.leaves
        inputs = [x.detach() if getattr(x, "requires_grad", False) else x for x in leaves]
        if self._growing and self._tokens is not None:
            rooms.extend(inputs, self._growing, leaves[self._tokens].shape[1])
        result = self._specializer(inputs)
        if result is MISS:
            return MISS
        number, *outputs = result
        if finish is not None:
            outputs = list(map(finish, outputs))
        return self._replays[number].run([*call.objects, *leaves, *inputs, *outputs])

    def _trace(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the number of a Replay, and the outputs that it needs."""
        self._tie_sizes(inputs)
        appends, leaves = Appends(), list(inputs)
        if self._tokens is not None:
            for index in self._growing:
                leaves[index] = appends.past(inputs[index], inputs[self._tokens].shape[1])
        remaining = iter(leaves)
        (args, kwargs), objects = arguments.rebuild(self._form, lambda path: next(remaining))
        before = list(map(arguments.contents, objects))
        watcher = Watcher(self._frozen.state)
        with appends:
            result = self._forward(*args, **kwargs)
        appends.check()
        for name, old, new in watcher.changes():  # which the caller, or another form, could read
            if not (same_value(old, new) or _compat_transformers.collects_outputs(name)):
                raise refusal([Cause(reason=_STATEFUL.format(name))])
        # A leaf that was not extended is the caller's own tensor, rather than a detached one.
        extended = [None if a is b else a for a, b in zip(inputs, leaves, strict=True)]
        replay = Replay([*objects, *leaves, *extended], before, result)
        self._counters.update(replay.counters)
        outputs, replay.outputs = replay.outputs, []
        if all(known.outline != replay.outline for known in self._replays):
            self._replays.append(replay)
        return ([known.outline for known in self._replays].index(replay.outline), *outputs)

    def _tie_sizes(self, inputs: Sequence[Any]) -> None:
        """Guards that leave the layers of a cache a few symbols in common, not a few each."""
        first: dict[Any, Any] = {}
        for index in self._cached:
            leaf = inputs[index]
            numbers = list(sizes_of(leaf))
            if len(numbers) == 4:
                numbers[1], numbers[3] = int(numbers[1]), int(numbers[3])  # heads and features
            if index in self._growing:
                numbers += leaf.stride()
            for axis, number in enumerate(numbers):
                role = index in self._growing, len(numbers), axis, _compat.hint(number)
                bool(first.setdefault(role, number) == number)


class _Specializer(Specializer):
    def __init__(self, model: Model, contract: Contract, frozen: Frozen) -> None:
        super().__init__(model, contract, frozen.options.fallback)
        self.packings, self.lock, self._warned = frozen.packings, frozen.lock, frozen.warned

    def _capture(
        self, leaves: Sequence[Any], native: Collection[str], progress: Progress
    ) -> Capture:
        captured = super()._capture(leaves, native, progress)
        if captured.live:
            raise refusal([Cause(reason=_STATEFUL.format(x.name)) for x in captured.live])
        return captured


def _argument_name(forward: Callable[..., Any], path: Path) -> str:
    kind, key = path[0]
    if kind is dict:
        return str(key)
    parameters = inspect.signature(forward).parameters.values()
    positional = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return positional[key] if key < len(positional) else f"args[{key}]"


def _step(step: tuple[type, Any]) -> str:
    kind, key = step
    return f"[{key!r}]" if issubclass(kind, dict | list | tuple) else f".{key}"
