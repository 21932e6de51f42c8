"""Removes writes from a trace, by replaying it under torch's functionalization.

Only views of and writes to memory that is written are replayed. Every other call is copied, so a
model without writes pays nothing.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _compat, _effects
from ferrule._compat_operators import aten
from ferrule._record import Recorder
from ferrule._trace import Call, Value, dense_strides, find, substitute

# Functionalization undoes these views by adding, which is not exact.
_REPEATING_VIEWS = (aten.expand.default, aten.unfold.default)
# These may write to an element more than once.
_FILLS = ("fill_", "zero_")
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
        calls, recorder.calls = recorder.calls, []
        replay = _Replay(recorder, calls)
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
    def __init__(self, recorder: Recorder, calls: Sequence[Call]) -> None:
        self._recorder = recorder
        self._written, recorder.written = recorder.written, set()
        self._wrappers: dict[Value, torch.Tensor] = {}
        self._memories: dict[Value, torch.Tensor] = {}
        self._repeating: set[Value] = set()
        self._regions: list[contextlib.ExitStack] = []
        self._addressed: set[Value] = set()  # the roots whose memory is reached by strides
        for call in calls:
            if call.operator is aten.as_strided.default:
                self._addressed.add(call.args[0].root)
                self._repeating.update(x for x in call.results if x and x.may_repeat())
            elif call.operator in _REPEATING_VIEWS or (
                call.operator.is_view and call.args[0] in self._repeating
            ):
                self._repeating.update(filter(None, call.results))
            self._addressed.update(x.root for x in call.written() if x in self._repeating)

    def run(self, call: Call) -> None:
        self._recorder.source = call.source
        if call.operator is _effects.BEGIN:
            self._begin_region()
        targets = call.written()
        if any((x.dtype == torch.bool) != (x.root.dtype == torch.bool) for x in targets):
            self._recorder.refuse(call.operator, "it writes through a view from or to bool")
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
        region.enter_context(_compat.replaced(self, "_memories", dict(self._memories)))
        self._regions.append(region)

    def _replay(self, call: Call) -> None:
        direct = {x: self._strided(call, x) for x in call.written() if x in self._repeating}
        if call.operator is aten.as_strided.default:
            direct[call.args[0]] = self._memory(call.args[0].root)
        args, kwargs = substitute(
            Value, lambda x: direct[x] if x in direct else self._wrapper(x), call.args, call.kwargs
        )
        try:
            with self._recorder, _compat.functionalization():
                results = call.operator(*args, **kwargs)
        except RuntimeError as error:
            if self._recorder.refusals:
                raise
            reason = str(error).strip().partition("\n")[0]
            self._recorder.refuse(call.operator, f"its write cannot be made functional: {reason}")
        for value, wrapper in zip(call.results, find(torch.Tensor, [results]), strict=False):
            if value is not None:
                self._wrappers[value] = wrapper

    def _strided(self, call: Call, target: Value) -> Any:
        """The same elements as one strided view of their memory, which is undone exactly."""
        root = target.root
        if root.memory_order() is None or root.dtype != target.dtype or target.is_lazy:
            self._recorder.refuse(
                call.operator,
                "it writes through an expanded or unfolded view of a tensor that has gaps or "
                "another dtype",
            )
        sizes = list(target.sizes)
        if _compat.aten_name(call.operator) in _FILLS:
            pairs = zip(sizes, target.strides, strict=True)
            sizes = [1 if stride == 0 and size > 1 else size for size, stride in pairs]
        memory, start = self._memory(root), target.offset - root.offset
        with self._recorder, _compat.functionalization():
            return aten.as_strided.default(memory, sizes, target.strides, start)

    def _memory(self, root: Value) -> torch.Tensor:
        """A dense root's elements as a vector in eager's order. The root becomes a view of it."""
        if root not in self._memories:
            order = root.memory_order()
            assert order is not None
            contents = self._contiguous(root)
            with self._recorder:
                ordered = contents.permute(order).clone(memory_format=torch.contiguous_format)
                memory = self._memories[root] = _compat.wrap_functional(ordered.view(-1).clone())
                with _compat.functionalization():
                    inverse = [order.index(axis) for axis in range(len(order))]
                    self._wrappers[root] = memory.view(ordered.shape).permute(inverse)
        return self._memories[root]

    def _wrapper(self, value: Value) -> torch.Tensor:
        written = value.root in self._written
        if written and value in self._addressed and value.memory_order() is not None:
            self._memory(value)
        if value in self._wrappers:
            return self._wrappers[value]
        wrapper = _compat.wrap_functional(self._contiguous(value))
        if written:
            self._wrappers[value] = wrapper
        return wrapper

    def _contiguous(self, value: Value) -> torch.Tensor:
        """Eager's layouts have done their work, and any view of this copy is possible."""
        copy = Value(value.dtype, value.sizes, dense_strides(value.sizes))
        self._recorder.append(aten.clone.default, [value], {}, [copy])
        return self._recorder.stand_in(copy)
