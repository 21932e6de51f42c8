"""Calls that never reach the dispatcher, and so must be caught at the level of Python."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._record import Recorder
from ferrule._trace import find

_Tensor = torch.Tensor
_READS_MEMORY = {
    _Tensor.numpy,
    _Tensor.__array__,
    _Tensor.__dlpack__,
    _Tensor.data_ptr,
}
_SET_DATA = _Tensor.data.__set__  # type: ignore[attr-defined]


class PythonCalls(torch.overrides.TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        recorder = self._recorder
        if function in _READS_MEMORY:
            recorder.refuse(f"Tensor.{function.__name__}", "it reads a tensor's memory")
        elif function == _SET_DATA:
            recorder.refuse("Tensor.data", "assigning to it is not supported; use copy_")
        elif function is _Tensor.__deepcopy__:
            return args[0].clone()
        elif function is _Tensor.tolist:
            return _nested_items(args[0])
        elif function is _Tensor.storage_offset:
            if not recorder.origins.address(recorder.value(args[0]).root, absolute=True):
                recorder.refuse("Tensor.storage_offset", "the weight's memory has been copied")
        elif function is torch.tensor and find((*_compat.SYMBOLIC, _Tensor), args):
            function = _compat.tensor_of_symbols
        return function(*args, **(kwargs or {}))


def _nested_items(tensor: torch.Tensor) -> Any:
    """`tolist` by way of `item`, which the recorder sees."""
    return [_nested_items(row) for row in tensor] if tensor.dim() else tensor.item()


@contextlib.contextmanager
def symbolic_math() -> Iterator[None]:
    """Lets `math.sqrt` of a size stay symbolic. For plain numbers it is unchanged."""
    plain: Callable[[Any], float] = math.sqrt

    def sqrt(number: Any) -> Any:
        symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
        return torch.sym_sqrt(number) if symbolic else plain(number)

    with _compat.replaced(math, "sqrt", sqrt):
        yield
