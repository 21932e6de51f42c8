"""What a kernel's function writes and returns, as seen while it is captured."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import torch

from ferrule import _compat
from ferrule._errors import Cause, refusal
from ferrule._record import Recorder
from ferrule._sparse.form import is_sparse

HIDDEN_WRITE = "it writes to a tensor that is not an argument; pass that tensor as one"


class Effects(NamedTuple):
    written: frozenset[int]  # positions among the leaves
    returns: str | None  # as in a schema, or None if none can say it
    obstacle: str = ""  # why not


class Checked:
    """A function of leaves. Its first capture sets the effects, and later ones must keep to them.

    Another size or Python value may take another branch, and an operator that wrote more than its
    schema declares would be miscompiled by whatever trusts the schema.
    """

    def __init__(self, function: Callable[[Sequence[Any]], Any], names: Sequence[str]) -> None:
        self.effects: Effects | None = None
        self._function = function
        self._names = names

    def __call__(self, leaves: Sequence[Any]) -> Any:
        recorder = cast(Recorder, _compat.current_dispatch_mode())
        roots = {i: recorder.value(x).root for i, x in enumerate(leaves) if torch.is_tensor(x)}
        start = len(recorder.calls)
        result = self._function(leaves)
        calls = recorder.calls[start:]
        made = {value for call in calls for value in call.results}
        targets = {value.root for call in calls for value in call.written()} - made
        if not targets <= set(roots.values()):
            _refuse(HIDDEN_WRITE)
        written = frozenset(index for index, root in roots.items() if root in targets)
        found = Effects(written, *self._returns(recorder, result, roots))
        expected = self.effects = self.effects or found
        # Arguments that overlap have one root, so only roots can be compared.
        allowed = {roots[index] for index in expected.written if index in roots}
        if extra := [index for index in sorted(written) if roots[index] not in allowed]:
            _refuse(
                f"this call writes to '{self._names[extra[0]]}' and the example did not; "
                "give an example that does"
            )
        if expected.returns not in (None, found.returns):
            returns = found.obstacle or f"it returns {found.returns}"
            _refuse(f"the example returned {expected.returns}, but in this call {returns}")
        return result

    def _returns(
        self, recorder: Recorder, result: Any, arguments: dict[int, Any]
    ) -> tuple[str | None, str]:
        if result is None:
            return "()", ""
        parts = result if type(result) is tuple and len(result) > 1 else (result,)
        if not all(torch.is_tensor(part) and not is_sparse(part) for part in parts):
            return None, (
                f"it returns a {type(result).__name__}, and not None, a dense tensor or a tuple of "
                "several"
            )
        roots = [recorder.value(part).root for part in parts]
        for index, root in arguments.items():
            if root in roots:
                name = self._names[index]
                return None, f"a result shares memory with '{name}'; return None or a clone"
        if len(set(roots)) < len(roots):
            return None, "two results share memory; return a clone"
        return ("Tensor" if len(parts) == 1 else f"({', '.join(['Tensor'] * len(parts))})"), ""


def _refuse(reason: str) -> NoReturn:
    raise refusal([Cause(reason=reason)], "")
