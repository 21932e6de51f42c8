"""The results of native operators whose sizes torch cannot infer without data."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ferrule._compat import Operator
from ferrule._compat_operators import aten
from ferrule._trace import Value, arguments_by_name, dense_strides

if TYPE_CHECKING:
    from ferrule._record import Recorder

_NO_REDUCTION = 0


def _ctc_loss(log_probs: torch.Tensor, reduction: int, **_: Any) -> list[Value]:
    sizes = log_probs.shape[1:-1] if reduction == _NO_REDUCTION else ()
    return [Value(log_probs.dtype, sizes, dense_strides(sizes))]


def _geqrf(self: torch.Tensor) -> list[Value]:
    *batch, rows, columns = self.shape
    by_columns = [*range(len(batch)), len(batch) + 1, len(batch)]
    steps = [*batch, torch.sym_min(rows, columns)]
    return [
        Value(self.dtype, self.shape, dense_strides(self.shape, by_columns)),
        Value(self.dtype, steps, dense_strides(steps)),
    ]


def _like_operand(self: torch.Tensor, **_: Any) -> list[Value]:
    return [Value(self.dtype, self.shape, Value.like(self).dense_strides())]


_RESULTS: dict[Operator, Callable[..., list[Value]]] = {
    aten.ctc_loss.IntList: _ctc_loss,
    aten.ctc_loss.Tensor: _ctc_loss,
    aten.geqrf.default: _geqrf,
    aten.embedding_renorm.default: _like_operand,
}


def record(
    recorder: "Recorder",
    operator: Operator,
    args: list[Any],
    kwargs: Any,
    results: list[Value],
    measures: bool = False,
) -> Any:
    """Records a call with these results, and returns a tensor, or a tuple of several."""
    recorder.append(operator, args, kwargs, results)
    recorder.calls[-1].measures = measures
    tensors = tuple(map(recorder.stand_in, results))
    return tensors if len(tensors) > 1 else tensors[0]


def _stated(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    results = _RESULTS[operator](**arguments_by_name(operator, args, kwargs))
    return record(recorder, operator, args, kwargs, results)


RULES = dict.fromkeys(_RESULTS, _stated)
