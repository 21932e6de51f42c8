"""Notices when a model's values could depend on the strides of its arguments.

A saved model cannot be captured again for other strides, so it copies such arguments. That is wrong
if the model reads strides, or writes where they decide between a view and a copy.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._record import Recorder
from ferrule._trace import Value, find

_READS = {
    *("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "dim_order"),
    *("is_contiguous", "is_set_to", "storage_offset", "stride", "sym_stride", "untyped_storage"),
    *("is_non_overlapping_and_dense", "sym_is_contiguous", "sym_storage_offset"),
    *("_reshape_alias", "resize", "resize_", "resize_as", "resize_as_", "set_"),
}
_MAY_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}


class StrideUses:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._read = False
        self._copies: dict[Value, int] = {}  # each root, with the number of calls at its first

    def note(self, function: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        name = getattr(function, "__name__", "").partition(".")[0]
        if name in _READS or kwargs.get("out") is not None:  # which may be resized
            self._read |= bool(find(_compat.FakeTensor, [*args, *kwargs.values()]))
        elif name in _MAY_COPY or find(torch.memory_format, [*args, *kwargs.values()]):
            for tensor in find(_compat.FakeTensor, [*args, *kwargs.values(), result]):
                root = self._recorder.value(tensor).root
                self._copies.setdefault(root, len(self._recorder.calls))

    def matter(self) -> bool:
        """Ask before the trace is functionalized."""
        return self._read or (
            bool(self._copies.keys() & self._recorder.written)
            and any(
                position >= self._copies.get(value.root, position + 1)
                for position, call in enumerate(self._recorder.calls)
                for value in call.written()
            )
        )
