"""During capture, turns a model's `torch.cat([past, new])` into a write of the new rows."""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._errors import Cause, refusal


class Appends(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._recorder: Any = _compat.current_dispatch_mode()
        self._waiting: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._roots: set[object] = set()
        self._writes = 0

    def past(self, extended: torch.Tensor, count: _compat.Size) -> torch.Tensor:
        """What the model is to see of a tensor whose last `count` rows are not filled yet."""
        past = extended[..., : extended.shape[-2] - count, :]
        self._waiting[id(past)] = past, extended
        self._roots.add(self._recorder.value(extended).root)
        return past

    def check(self) -> None:
        """In eager the old rows and the new tensor share no memory, which a write would show."""
        written = (value.root for call in self._recorder.calls for value in call.written())
        if sum(root in self._roots for root in written) != self._writes:
            raise refusal([Cause(reason="it overwrites keys or values in a cache that grows")])

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.cat and (extended := self._append(*args, **kwargs)) is not None:
            return extended
        return function(*args, **kwargs)

    def _append(self, tensors: Any, dim: Any = 0, **others: Any) -> torch.Tensor | None:
        if others or len(tensors) != 2 or id(tensors[0]) not in self._waiting:
            return None
        (past, extended), new = self._waiting[id(tensors[0])], tensors[1]
        if dim not in (-2, past.ndim - 2) or (new.dtype, new.ndim) != (past.dtype, past.ndim):
            return None
        rows = extended[..., past.shape[-2] :, :]
        if any(a != b for a, b in zip(rows.shape, new.shape, strict=True)):
            return None
        rows.copy_(new)
        self._writes += 1
        del self._waiting[id(past)]
        return extended
