"""Python's `if` on a tensor that follows from a sparse one, compiled as both of its paths.

Graph libraries ask such things as whether any edge is repeated. Python cannot go back to an `if`,
so each path is traced from the start of the model, in a branch of a `cond`.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _compat, _effects, _tree
from ferrule._control import Control
from ferrule._record import Recorder
from ferrule._side_effects import Fingerprints, Watcher
from ferrule._sparse.form import is_sparse
from ferrule._trace import Call, Value, find

_NAME = "Python's if"
_MOST_CONDITIONS = 3  # on one path; each doubles the size of the program


class _Undecided(BaseException):
    """Leaves the model, whatever errors it catches."""


class _Fork(NamedTuple):
    condition: torch.Tensor
    fingerprint: Hashable
    control: Control
    position: int  # among the calls


class Branches:
    def __init__(
        self, recorder: Recorder, watcher: Watcher, sparse_arrays: Callable[[], Iterable[Value]]
    ) -> None:
        self._recorder = recorder
        self._watcher = watcher
        self._sparse_arrays = sparse_arrays
        self._fingerprints = Fingerprints()
        # Of the path that is being traced:
        self._answers: dict[Hashable, bool] = {}
        self._region = recorder.region
        self._fork: _Fork | None = None

    def trace(self, model: Callable[[], Any], answers: dict[Hashable, bool]) -> Any:
        """Records every path that agrees with the answers, and returns their merged results."""
        recorder = self._recorder
        self._answers, self._region, self._fork = answers, recorder.region, None
        with contextlib.suppress(_Undecided):
            result = model()
        fork: _Fork | None = self._fork
        if fork is None:
            if answers:
                self._check_path(result)
            return result
        del recorder.calls[fork.position :]
        self._watcher.restore()
        return fork.control.cond(
            fork.condition,
            lambda: self.trace(model, {**answers, fork.fingerprint: True}),
            lambda: self.trace(model, {**answers, fork.fingerprint: False}),
            (),
        )

    def decide(self, condition: torch.Tensor) -> bool | None:
        """What `bool` gives on this path. None if the model may not branch on this tensor."""
        recorder = self._recorder
        if is_sparse(condition) or recorder.region is not self._region:
            return None
        with _compat.without_modes():
            value = recorder.value(condition)
        if not _follows_from(self._sparse_arrays(), recorder.calls, value):
            return None
        # The layers of a network ask the same question, which needs no further paths.
        (fingerprint,) = self._fingerprints.of(recorder.calls, {}, [value])
        if fingerprint in self._answers:
            return self._answers[fingerprint]
        if len(self._answers) == _MOST_CONDITIONS:
            reason = f"the model tests more than {_MOST_CONDITIONS} conditions on a tensor's values"
            recorder.refuse(_NAME, f"{reason}; use torch.cond or torch.while_loop")
        if self._fork is None:
            self._fork = _Fork(
                condition, fingerprint, Control(recorder, _NAME), len(recorder.calls)
            )
        raise _Undecided

    def _check_path(self, result: Any) -> None:
        """A `cond` returns copies, and has no way to assign to the model."""
        recorder = self._recorder
        for change in self._watcher.changes():
            recorder.refuse("", change.refusal())
        leaves: list[Any] = []
        _tree.flatten(result, leaves)
        with _compat.without_modes():
            roots = [recorder.value(x).root for x in find(torch.Tensor, leaves) if not is_sparse(x)]
        made = {value for call in recorder.calls for value in call.results}
        if len(made.intersection(roots)) < len(roots):
            reason = "a result shares memory with an argument, a weight or another result"
            recorder.refuse(_NAME, f"{reason}; return a clone")


def _follows_from(sources: Iterable[Value], calls: Sequence[Call], value: Value) -> bool:
    """False also if repeating the calls might give the value other contents."""
    reached = set(sources)
    for call in calls if reached else ():
        if (
            torch.Tag.nondeterministic_seeded in call.operator.tags
            or call.operator is _effects.READ
        ):
            return False
        if any(operand.root in reached for operand in call.operands()):
            reached.update(target.root for target in (*call.results, *call.written()) if target)
    return value.root in reached
