"""Records the sparse operators of docs/graph-format.md.

A Traced is only its arrays. Each use assembles them anew, and each sparse result is taken apart at
once, so writes to the arrays and regions need no care here.
"""

import string
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch

from ferrule import _compat, _source
from ferrule._compat import Operator, Size
from ferrule._compat_measured import assume, holds
from ferrule._sparse.form import Form
from ferrule._sparse.traced import Traced
from ferrule._trace import SparseValue, Value, dense_strides

if TYPE_CHECKING:
    from ferrule._record import Recorder

_LIBRARY = torch.library.Library("ferrule", "FRAGMENT")
for _schema in (
    "assemble(Tensor[] arrays, str? origin) -> Tensor",
    "validate(Tensor self) -> ()",
    "arrays(Tensor self) -> Tensor[]",
    "convert(Tensor self) -> Tensor",
    "align(Tensor self, Tensor other, bool unites) -> (Tensor, Tensor)",
    "sample(Tensor self, Tensor dense) -> Tensor",
    "contract(Tensor[] operands, str equation, str reduce) -> Tensor",
    "softmax(Tensor self, int dim, bool log) -> Tensor",
):
    _LIBRARY.define(_schema)
_OPERATORS = torch.ops.ferrule


def current_recorder() -> "Recorder":
    """Rules run while it listens."""
    return cast("Recorder", _compat.current_dispatch_mode())


def refuse(reason: str) -> NoReturn:
    """In the name of the operator that the model called."""
    recorder = current_recorder()
    recorder.refuse(recorder.sparse_operator or "", reason)


def enter(
    recorder: "Recorder",
    form: Form,
    sizes: Sequence[Size],
    arrays: Sequence[torch.Tensor],
    origin: str,
) -> Traced:
    """A tensor whose arrays come from outside, and so are checked at each call."""
    if form.sparse == 0:
        recorder.refuse("", f"{origin} has no sparse dimension; call to_dense()")
    tensor = Traced(form, sizes, arrays, origin)
    recorder.append(_OPERATORS.validate.default, [_operand(recorder, tensor)], {}, [])
    return tensor


def _are_written(arrays: Sequence[torch.Tensor]) -> bool:
    recorder = current_recorder()
    return any(recorder.value(array).root in recorder.written for array in arrays)


def indices_are_written(tensor: Traced) -> bool:
    return _are_written(tensor.arrays[:-1])


def rows_of(tensor: Traced) -> Sequence[torch.Tensor] | None:
    """The earliest positions and columns that give its entries, if it is or was a CSR matrix."""
    own = tensor.arrays[:-1]
    if tensor.rows is not None and not _are_written([*tensor.rows, *own]):
        return tensor.rows
    return own if tensor.layout is torch.sparse_csr and not tensor.form.batch else None


def as_rows(tensor: Traced) -> Traced:
    """Operators take the CSR matrix: its schedules are faster, and its columns may be unsorted."""
    if tensor.rows is None or (rows := rows_of(tensor)) is None:
        return tensor
    form = tensor.form._replace(layout=torch.sparse_csr)
    return Traced(form, tensor.shape, [*rows, tensor.stored], tensor.origin)


def origin_of(tensor: Traced) -> str | None:
    changed = "a tensor whose indices the model has changed"
    return tensor.origin or (changed if indices_are_written(tensor) else None)


def convert(
    tensor: torch.Tensor, form: Form, index_dtype: torch.dtype, count: Size | None = None
) -> Traced:
    """A count of None is measured, here and below."""
    call = _OPERATORS.convert.default, [tensor]
    return _sparse_results(*call, form, tensor.shape, [tensor.dtype], index_dtype, count)[0]


def align(
    a: Traced, b: Traced, unites: bool, form: Form, index_dtype: torch.dtype, count: Any = None
) -> tuple[Traced, torch.Tensor]:
    """The first tensor on the common pattern, and the second one's values on it."""
    call = _OPERATORS.align.default, [a, b, unites]
    first, second = _sparse_results(*call, form, a.shape, [a.dtype, b.dtype], index_dtype, count)
    return first, second.stored


def sample(tensor: Traced, dense: torch.Tensor) -> torch.Tensor:
    shape = tensor.stored.shape
    return _dense_result(_OPERATORS.sample.default, [tensor, dense], dense.dtype, shape)


def contract(
    operands: Sequence[torch.Tensor],
    equation: str,
    reduce: str = "sum",
    order: Sequence[int] | None = None,
) -> torch.Tensor:
    """A dense result, with its axes in this order in memory. The operands have one dtype."""
    call = _OPERATORS.contract.default, [operands, equation, reduce]
    return _dense_result(*call, operands[0].dtype, _result_sizes(operands, equation), order)


def contract_sparse(
    operands: Sequence[torch.Tensor],
    equation: str,
    form: Form,
    index_dtype: torch.dtype = torch.int64,
    reduce: str = "sum",
    count: Size | None = None,
) -> Traced:
    call = _OPERATORS.contract.default, [operands, equation, reduce]
    sizes = _result_sizes(operands, equation)
    return _sparse_results(*call, form, sizes, [operands[0].dtype], index_dtype, count)[0]


def softmax(tensor: Traced, axis: int, log: bool) -> torch.Tensor:
    call = _OPERATORS.softmax.default, [tensor, axis, log]
    return _dense_result(*call, tensor.dtype, tensor.stored.shape)


def equation(terms: Sequence[Sequence[Hashable]], result: Sequence[Hashable]) -> str:
    """From any labels for the axes."""
    labels = dict.fromkeys(label for term in terms for label in term)
    if len(labels) > len(string.ascii_letters):
        refuse("its operands have too many dimensions")
    letters = dict(zip(labels, string.ascii_letters, strict=False))
    words = ["".join(map(letters.__getitem__, term)) for term in (*terms, result)]
    return f"{','.join(words[:-1])}->{words[-1]}"


def without_broadcasts(
    operands: Sequence[torch.Tensor],
    terms: Sequence[Sequence[Hashable]],
    result: Sequence[Hashable],
) -> tuple[list[torch.Tensor], str]:
    """An axis of size 1 that meets a longer one is dropped or, if it cannot be, summed alone."""
    sizes: dict[Hashable, Size] = {}
    for operand, term in zip(operands, terms, strict=True):
        for label, size in zip(term, operand.shape, strict=True):
            assume(size == operand.shape[list(term).index(label)], "a diagonal needs equal sizes")
            if holds(sizes.setdefault(label, size) == 1):
                sizes[label] = size
            elif not holds(size == 1):
                assume(size == sizes[label], "the sizes of the operands cannot be broadcast")
    tensors, labels = [], []
    for operand, term in zip(operands, terms, strict=True):
        own = list(term)
        for axis in reversed(range(operand.dim())):
            if holds(operand.shape[axis] == 1) and not holds(sizes[own[axis]] == 1):
                if isinstance(operand, Traced):
                    own[axis] = object()
                else:
                    operand = operand.squeeze(axis)
                    del own[axis]
        tensors.append(operand)
        labels.append(own)
    return tensors, equation(labels, result)


def _result_sizes(operands: Sequence[torch.Tensor], equation: str) -> list[Size]:
    terms, _, result = equation.partition("->")
    letters = terms.replace(",", "")
    sizes = [size for operand in operands for size in operand.shape]
    return [sizes[letters.index(letter)] for letter in result]


def _operand(recorder: "Recorder", item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_operand(recorder, part) for part in item]
    if not isinstance(item, Traced):
        return item
    item = as_rows(item)
    value = SparseValue(item.dtype, item.shape, item.form.levels(), item.count)
    recorder.append(_OPERATORS.assemble.default, [item.arrays, origin_of(item)], {}, [value])
    return value


def _dense_result(
    operator: Operator,
    args: list[Any],
    dtype: torch.dtype,
    sizes: Sequence[Size],
    order: Sequence[int] | None = None,
) -> torch.Tensor:
    recorder = current_recorder()
    value = Value(dtype, sizes, dense_strides(sizes, order))
    recorder.append(operator, _operand(recorder, args), {}, [value])
    with _compat.without_modes():
        return recorder.stand_in(value)


def _sparse_results(
    operator: Operator,
    args: list[Any],
    form: Form,
    sizes: Sequence[Size],
    dtypes: Sequence[torch.dtype],
    index_dtype: torch.dtype,
    count: Size | None,
) -> list[Traced]:
    recorder = current_recorder()
    if count is None and any(holds(size == 0) for size in sizes[: form.batch + form.sparse]):
        count = 0
    finds = None
    if count is None:
        label = f"the number of entries at {recorder.source or _source.Source()}"
        count = recorder.fakes.measured.integer(label, 0, None)
        finds = _compat.expression(count)
    shapes = form.array_sizes(sizes, count)
    indices = [torch.int64] if form.is_coo else [index_dtype, index_dtype]
    values = [SparseValue(dtype, sizes, form.levels(), count) for dtype in dtypes]
    recorder.append(operator, _operand(recorder, args), {}, values)
    recorder.calls[-1].finds = finds
    tensors = []
    with _compat.without_modes():
        for value in values:
            types = zip([*indices, value.dtype], shapes, strict=True)
            parts = [Value(dtype, shape, dense_strides(shape)) for dtype, shape in types]
            recorder.append(_OPERATORS.arrays.default, [value], {}, parts)
            tensors.append(Traced(form, sizes, list(map(recorder.stand_in, parts)), None))
    return tensors
