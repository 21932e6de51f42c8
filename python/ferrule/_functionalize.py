"""Removes writes from a trace, by replaying it under torch's functionalization.

Only views of and writes to memory that is written are replayed. Every other call is copied, so a
model without writes pays nothing.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import torch

from ferrule import _compat, _effects
from ferrule._record import Recorder
from ferrule._trace import Call, Value, dense_strides, find, substitute

aten = torch.ops.aten

# Functionalization undoes these views by adding, which is not exact.
_REPEATING_VIEWS = (aten.expand.default, aten.unfold.default)
_ROUNDS = 3


def functionalize(recorder: Recorder, wanted: Sequence[Value]) -> list[Value]:
    """Rewrites the recorder's calls, and returns the final contents of each wanted value."""
    final = list(wanted)
    # The pure form of a write may be decomposed into further writes, to temporaries. That
    # can go round in a circle, so the last round keeps such operators whole.
    for rounds_left in reversed(range(_ROUNDS)):
        if not recorder.written:
            break
        recorder.decompositions_may_write = rounds_left > 0
        replay = _Replay(recorder)
        calls, recorder.calls = recorder.calls, []
        for call in calls:
            start = len(recorder.calls)
            replay.run(call)
            recorder.state_assumptions(start)
        final = [replay.read(value) for value in final]
    for call in recorder.calls:
        if call.written():
            recorder.source = call.source
            recorder.refuse(call.operator, "its write cannot be made functional")
    return final


class _Replay:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._written, recorder.written = recorder.written, set()
        self._wrappers: dict[Value, torch.Tensor] = {}
        self._repeating: set[Value] = set()
        self._regions: list[contextlib.ExitStack] = []

    def run(self, call: Call) -> None:
        self._recorder.source = call.source
        if call.operator is _effects.BEGIN:
            self._begin_region()
        targets = call.written()
        if not self._repeating.isdisjoint(targets):
            self._recorder.refuse(call.operator, "it writes through an expanded or unfolded view")
        if targets or (call.operator.is_view and call.args[0].root in self._written):
            self._replay(call)
        else:
            args, kwargs = substitute(Value, self.read, call.args, call.kwargs)
            self._recorder.calls.append(dataclasses.replace(call, args=args, kwargs=kwargs))
        if call.operator is _effects.END:
            self._regions.pop().close()

    def read(self, value: Value) -> Value:
        if value not in self._wrappers:
            return value
        with self._recorder, _compat.functionalization():
            contents = _compat.unwrap_functional(self._wrappers[value])
        return self._recorder.value(contents)

    def _begin_region(self) -> None:
        # Pending writes are applied at the first read, which must not be one inside the region.
        for value in self._wrappers:
            self.read(value)
        region = contextlib.ExitStack()
        region.enter_context(self._recorder.fakes.measured.scope())
        region.enter_context(_compat.replaced(self, "_wrappers", dict(self._wrappers)))
        self._regions.append(region)

    def _replay(self, call: Call) -> None:
        args, kwargs = substitute(Value, self._wrapper, call.args, call.kwargs)
        try:
            with self._recorder, _compat.functionalization():
                results = call.operator(*args, **kwargs)
        except RuntimeError as error:
            if self._recorder.refusals:
                raise
            reason = str(error).strip().partition("\n")[0]
            self._recorder.refuse(call.operator, f"its write cannot be made functional: {reason}")
        repeats = call.operator in _REPEATING_VIEWS or (
            call.operator.is_view and call.args[0] in self._repeating
        )
        for value, wrapper in zip(call.results, find(torch.Tensor, [results]), strict=False):
            if value is not None:
                self._wrappers[value] = wrapper
                if repeats:
                    self._repeating.add(value)

    def _wrapper(self, value: Value) -> torch.Tensor:
        if value in self._wrappers:
            return self._wrappers[value]
        # Eager's layouts have done their work; `as_strided` now expects a contiguous operand.
        copy = Value(value.dtype, value.sizes, dense_strides(value.sizes))
        self._recorder.append(aten.clone.default, [value], {}, [copy])
        wrapper = _compat.wrap_functional(self._recorder.stand_in(copy))
        if value.root in self._written:
            self._wrappers[value] = wrapper
        return wrapper
