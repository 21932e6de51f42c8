"""Calls that never reach the dispatcher, and so must be caught at the level of Python."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ferrule import _compat, _compat_library
from ferrule._branches import Branches
from ferrule._compat_measured import control_flow, symbols_in
from ferrule._compat_operators import spellings
from ferrule._control import Control
from ferrule._lengths import Lengths
from ferrule._measured_float import MeasuredBool, MeasuredFloat
from ferrule._record import Recorder
from ferrule._sparse import autocast as sparse_autocast
from ferrule._sparse.construction import PYTHON_CONSTRUCTORS
from ferrule._sparse.form import is_sparse
from ferrule._sparse.traced import count_of
from ferrule._stride_uses import StrideUses
from ferrule._trace import find

_Tensor = torch.Tensor
_READS_MEMORY = {
    _Tensor.numpy,
    _Tensor.__array__,
    _Tensor.__dlpack__,
    _Tensor.data_ptr,
}
_SET_DATA = _Tensor.data.__set__  # type: ignore[attr-defined]
# The dispatcher could return only a plain bool from these.
_EQUAL, _ALL_CLOSE = spellings("equal"), spellings("allclose")
_ITEM = spellings("item") | spellings("_local_scalar_dense")
_COUNT, _IS_COALESCED = spellings("_nnz"), spellings("is_coalesced")
_COMPRESS = spellings("_convert_indices_from_coo_to_csr")  # its schema would fix the number of rows
_POSITIONS = (torch.int64, torch.int32)
_COND, _WHILE_LOOP = control_flow("cond"), control_flow("while_loop")


class PythonCalls(torch.overrides.TorchFunctionMode):
    def __init__(
        self,
        recorder: Recorder,
        branches: Branches | None,
        lengths: Lengths | None,
        stride_uses: StrideUses,
    ) -> None:
        super().__init__()
        self._stride_uses = stride_uses
        self._branches = branches
        self._lengths = lengths
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        recorder = self._recorder
        if function in _READS_MEMORY:
            recorder.refuse(f"Tensor.{function.__name__}", "it reads a tensor's memory")
        elif function == _SET_DATA:
            recorder.refuse("Tensor.data", "assigning to it is not supported; use copy_")
        elif function is _COND:
            with self:
                return Control(recorder, "torch.cond").cond(*args, **(kwargs or {}))
        elif function is _WHILE_LOOP:
            with self:
                return Control(recorder, "while_loop").while_loop(*args, **(kwargs or {}))
        elif _compat_library.is_higher_order(function):
            _compat_library.send_to_mode(function, Recorder)
        elif function is _Tensor.__bool__ and self._branches is not None:
            if (answer := self._branches.decide(args[0])) is not None:
                return answer
        elif function is _Tensor.__len__ and self._lengths is not None:
            if args[0].dim() and isinstance(args[0].shape[0], torch.SymInt):
                self._lengths.note_call()
        elif function is _Tensor.__deepcopy__:
            return args[0].clone()
        elif function in _EQUAL and len(args) == 2:
            return args[0].shape == args[1].shape and (args[0] == args[1]).all().item()
        elif function in _ALL_CLOSE:
            return torch.isclose(*args, **(kwargs or {})).all().item()
        elif function in (_Tensor.__getitem__, _Tensor.__setitem__):
            args = (*_indexing(args[0], args[1]), *args[2:])
            if function is _Tensor.__getitem__ and is_sparse(args[0]) and _is_empty(args[1]):
                return args[0]
        elif function in _COUNT and is_sparse(args[0]):
            return count_of(args[0])
        elif function in _IS_COALESCED:
            recorder.exposes_order = True
        elif function in PYTHON_CONSTRUCTORS:
            function = PYTHON_CONSTRUCTORS[function]
        elif function in sparse_autocast.PRODUCTS:
            args, kwargs = sparse_autocast.cast(function, args, kwargs or {})
        elif function in _COMPRESS:
            function = _row_positions
        elif function is _Tensor.tolist:
            if is_sparse(args[0]):
                recorder.refuse("Tensor.tolist", "the tensor is sparse; call to_dense() first")
            with self:
                return _nested_items(args[0])
        elif function in _ITEM:
            number = function(*args, **(kwargs or {}))
            if isinstance(number, torch.SymFloat) and symbols_in(number):
                return MeasuredFloat(number, recorder.scalars[_compat.expression(number)])
            is_truth = isinstance(number, torch.SymBool)
            return MeasuredBool(_compat.node_of(number)) if is_truth else number
        elif function is _Tensor.storage_offset:
            if not recorder.origins.address(recorder.value(args[0]).root, absolute=True):
                recorder.refuse("Tensor.storage_offset", "the weight's memory has been copied")
        elif function is torch.tensor and find((*_compat.SYMBOLIC, _Tensor), args):
            function = _compat.tensor_of_symbols
        result = function(*args, **(kwargs or {}))
        self._stride_uses.note(function, args, kwargs or {}, result)
        return result


def _indexing(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """torch reads a mask of rank 0 at once. It selects along a new axis, as a vector would."""
    if isinstance(index, _Tensor) and index.dim() == 0 and index.dtype == torch.bool:
        return tensor.unsqueeze(0), index.unsqueeze(0)
    return _selected(tensor, _with_numbers(index))


def _is_empty(index: Any) -> bool:
    return type(index) is tuple and not index


def _selected(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Applies the symbolic integers of an index, which not every torch keeps symbolic."""
    parts = list(index) if type(index) is tuple else [index]
    if not any(isinstance(part, torch.SymInt) for part in parts):
        return tensor, index
    counts = list(map(_axes_indexed, parts))
    known = [count for count in counts if count is not None]
    skipped = tensor.dim() - sum(known)
    ellipses = sum(part is Ellipsis for part in parts)
    if len(known) < len(parts) or skipped < 0 or ellipses > 1:
        return tensor, index
    for place in reversed(range(len(parts))):
        if isinstance(parts[place], torch.SymInt):
            axis = sum(known[:place]) + skipped * any(x is Ellipsis for x in parts[:place])
            tensor = tensor.select(axis, parts.pop(place))
    return tensor, tuple(parts)


def _axes_indexed(part: Any) -> int | None:
    if isinstance(part, _Tensor):
        return part.dim() if part.dtype in (torch.bool, torch.uint8) else 1
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return 1 if isinstance(part, int | torch.SymInt | slice) else None


def _with_numbers(index: Any) -> Any:
    """Reads the tensors that are positions, or bound slices, by way of `item`."""
    if type(index) is tuple:
        return tuple(map(_with_numbers, index))
    if isinstance(index, _Tensor) and index.dim() == 0 and index.dtype in _POSITIONS:
        return index.item()
    if not isinstance(index, slice):
        return index
    parts = (index.start, index.stop, index.step)
    return slice(*(x.item() if isinstance(x, _Tensor) else x for x in parts))


def _row_positions(input: torch.Tensor, size: int, *, out_int32: bool = False) -> torch.Tensor:
    """Where each row starts among these row indices."""
    if input.dim() > 1 or input.is_floating_point():
        raise RuntimeError("the row indices must be a vector of integers")
    rows = input.reshape(-1).long()
    bounded = torch.cat([rows.new_zeros(1), rows, rows.new_full([1], torch.sym_max(size - 1, 0))])
    problem = "the row indices to compress must be sorted and less than the size"
    torch._assert_async((bounded[:-1] <= bounded[1:]).all(), problem)
    return torch.searchsorted(rows, torch.arange(size + 1), out_int32=out_int32)


def _nested_items(tensor: torch.Tensor) -> Any:
    """`tolist` by way of `item`, which the recorder sees."""
    return [_nested_items(row) for row in tensor] if tensor.dim() else tensor.item()


@contextlib.contextmanager
def symbolic_math() -> Iterator[None]:
    """Lets `math.sqrt` of a size stay symbolic. For plain numbers it is unchanged."""
    plain: Callable[[Any], float] = math.sqrt

    def sqrt(number: Any) -> Any:
        if isinstance(number, MeasuredFloat):
            return number**0.5
        symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
        return torch.sym_sqrt(number) if symbolic else plain(number)

    with _compat.replaced(math, "sqrt", sqrt):
        yield
