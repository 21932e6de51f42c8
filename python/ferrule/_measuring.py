"""Operators whose Python results, or whose results' sizes, depend on a tensor's values.

Each such number becomes a symbol, which the program measures when it gets there.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ferrule import _compat, _effects, _shapes
from ferrule._compat import Operator, Size
from ferrule._compat_measured import assume, holds, symbols_in
from ferrule._compat_operators import aten
from ferrule._trace import Value, arguments_by_name, dense_strides

if TYPE_CHECKING:
    from ferrule._record import Recorder

Rule = Callable[["Recorder", Operator, list[Any], dict[str, Any]], Any]


def number_in(recorder: "Recorder", tensor: torch.Tensor) -> Any:
    """What `tensor.item()` gives."""
    if tensor.is_complex():
        recorder.refuse("Tensor.item", "a complex number is not supported")
    if tensor.is_floating_point():
        real = recorder.fakes.measured.real()
        recorder.scalars[_compat.expression(real)] = recorder.expand(
            None, lambda: tensor.reshape(()).to(torch.float64, copy=True), [], {}
        )
        return real
    truth = tensor.dtype == torch.bool
    number = _symbol(recorder, "the number read", *((0, 1) if truth else (None, None)))
    recorder.append(_effects.MEASURE, [tensor, number], {}, [])
    return number == 1 if truth else number


def _symbol(recorder: "Recorder", what: str, low: int | None, high: int | None) -> Any:
    return recorder.fakes.measured.integer(f"{what} at {recorder.source}", low, high)


def _count(recorder: "Recorder", most: Size, none: bool = True) -> Size:
    """Up to `most`. Unless it can be `none`, it is 0 only if that is."""
    low = 1 if not none and holds(most >= 1) else 0
    high = most if isinstance(most, int) else None
    return low if low == high else _symbol(recorder, "the size found", low, high)


_record = functools.partial(_shapes.record, measures=True)


def _dense(dtype: torch.dtype, sizes: Sequence[Size]) -> Value:
    return Value(dtype, sizes, dense_strides(sizes))


def _nonzero(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    count = _count(recorder, args[0].numel())
    result = Value(torch.int64, [count, args[0].dim()], [1, count])  # eager stores it by columns
    return _record(recorder, operator, args, kwargs, [result])


def _masked_select(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    both = recorder.infer(aten.logical_and.default, args, {})
    result = _dense(args[0].dtype, [_count(recorder, both.numel())])
    return _record(recorder, operator, args, kwargs, [result])


def _unique(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """The lowering gives all three results, and those that were not asked for are left empty."""
    given = arguments_by_name(operator, args, kwargs)
    tensor, dim = given["self"], given.get("dim")
    if dim is None:
        count = _count(recorder, tensor.numel(), none=False)
        sizes, places, order = [count], list(tensor.shape), [0]
    else:
        sizes, places = list(tensor.shape), [tensor.size(dim)]
        del sizes[dim]
        if any(holds(size == 0) for size in sizes):
            recorder.refuse(operator, "its slices are empty")
        count = _count(recorder, tensor.size(dim), none=False)
        sizes.insert(dim % tensor.dim(), count)
        order = sorted(range(tensor.dim()), key=lambda axis: axis != dim % tensor.dim())
    values = [
        Value(tensor.dtype, sizes, dense_strides(sizes, order)),
        _dense(torch.int64, places),
        _dense(torch.int64, [count]),
    ]
    results = list(_record(recorder, operator, args, kwargs, values))
    for position, flag in ((1, "return_inverse"), (2, "return_counts")):
        if dim is None and not given.get(flag):
            results[position] = recorder.expand(None, results[position].new_empty, [0], {})
    return tuple(results[:2] if operator is aten._unique.default else results)


def _bincount(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    bins, weights, least = arguments_by_name(operator, args, kwargs).values()
    assume(least >= 0, "minlength must not be negative")
    empty, dtype = holds(bins.numel() == 0), torch.int64
    if weights is not None and not empty:
        if not holds(bins.numel() >= 1):
            recorder.refuse(operator, "the dtype of its result depends on whether it has any input")
        assume(weights.dim() == 1, "weights must be a vector")
        assume(weights.numel() == bins.numel(), "there must be one weight for each element")
        dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    low = least if isinstance(least, int) else 0
    result = _dense(dtype, [least if empty else _symbol(recorder, "the size found", low, None)])
    return _record(recorder, operator, args, kwargs, [result])


def _repeats(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    total = kwargs.get("output_size")
    if total is None:
        total = 0 if holds(args[0].numel() == 0) else _symbol(recorder, "the size found", 0, None)
    return _record(recorder, operator, args, kwargs, [_dense(args[0].dtype, [total])])


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _recipe(recorder: "Recorder", item: Any, depth: int = 4) -> Hashable:
    """Equal only for equal contents, such as those of two masks that are both `labels > 0`."""
    if isinstance(item, list | tuple):
        return tuple(_recipe(recorder, part, depth) for part in item)
    if not isinstance(item, Value):
        return repr(item)
    if item.root in recorder.written:
        return object()
    call = next((x for x in reversed(recorder.calls) if item in x.results), None) if depth else None
    if call is None or torch.Tag.nondeterministic_seeded in call.operator.tags:
        return item
    if not call.operator.is_view and torch.Tag.pointwise not in call.operator.tags:
        return item
    arguments = [value for _, value in call.arguments()]
    return call.operator, call.results.index(item), _recipe(recorder, arguments, depth - 1)


def _positions(recorder: "Recorder", mask: torch.Tensor) -> Sequence[torch.Tensor]:
    """One mask gives one symbol, so that `x[mask] + y[mask]` is known to fit."""
    recipe = _recipe(recorder, recorder.value(mask))
    call, columns = recorder.masks.get(recipe, (None, ()))
    if not any(call is other for other in recorder.calls):
        found = recorder.expand(None, aten.nonzero.default, [mask], {})
        call = recorder.calls[-1]
        columns = recorder.expand(None, found.unbind, [1], {})
        recorder.masks[recipe] = (call, columns)
    return columns


def _without_masks(recorder: "Recorder", tensor: torch.Tensor, indices: list[Any]) -> list[Any]:
    plain: list[Any] = []
    for index in indices:
        if not _is_mask(index):
            plain.append(index)
            continue
        for axis, size in enumerate(index.shape, len(plain)):
            assume(size == tensor.size(axis), "a mask does not have the shape of what it indexes")
        plain += _positions(recorder, index)
    return plain


def _index(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    if not any(map(_is_mask, args[1])):
        return NotImplemented
    return recorder.expand(None, operator, [args[0], _without_masks(recorder, *args)], {})


def _index_put(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    tensor, indices, values, *rest = args
    given = [index for index in indices if index is not None]
    if not any(map(_is_mask, given)):
        return NotImplemented
    # Where one mask's positions all get the same values, the lowering needs no count.
    after = tensor.dim() - [x is None for x in indices].index(False) - given[0].dim()
    if len(given) == 1 and (values.dim() <= after or holds(values.size(-after - 1) == 1)):
        return NotImplemented
    plain = _without_masks(recorder, tensor, indices)
    return recorder.expand(None, operator, [tensor, plain, values, *rest], kwargs)


def from_start(position: Any, size: Size) -> Any:
    """A position that may count from the end, where its sign is known only during the call."""
    if not symbols_in(position) or holds(position >= 0) or holds(position < 0):
        return position
    negative = torch.sym_min(torch.sym_max(-position, 0), 1)
    return torch.sym_max(position + size * negative, 0)


def _select(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    tensor, dim, index = args
    if not symbols_in(index) and not (tensor.dim() and symbols_in(tensor.size(dim))):
        return NotImplemented
    size = tensor.size(dim)
    assume(index >= -size, "index out of range")
    assume(index < size, "index out of range")
    position = from_start(index, size)
    sizes, strides = list(tensor.shape), list(tensor.stride())
    del sizes[dim]
    start = (position + size if holds(position < 0) else position) * strides.pop(dim)
    return _view(recorder, operator, [tensor, dim, position], sizes, strides, start)


def _slice(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Most versions of torch's shape function guess, or make up symbols that nothing measures."""
    tensor, dim, start, end, step = arguments_by_name(operator, args, kwargs).values()
    if not tensor.dim() or not any(map(symbols_in, (tensor.size(dim), start, end))):
        return NotImplemented
    assume(step > 0, "slice step must be positive")
    size = tensor.size(dim)
    start, end = from_start(start, size), from_start(end, size)
    first = 0 if start is None else _within(start, size)
    last = size if end is None or _compat.expression(end) == sys.maxsize else _within(end, size)
    sizes, strides = list(tensor.shape), list(tensor.stride())
    sizes[dim] = (_at_least_zero(last - first) + step - 1) // step
    offset, strides[dim] = first * strides[dim], strides[dim] * step
    return _view(recorder, operator, [tensor, dim, start, end, step], sizes, strides, offset)


def _within(position: Any, size: Size) -> Any:
    if holds(position < 0):
        return _at_least_zero(position + size)
    if holds(position <= size):
        return position
    return size if holds(position >= size) else torch.sym_min(position, size)


def _at_least_zero(size: Any) -> Any:
    if holds(size >= 0):
        return size
    return 0 if holds(size <= 0) else torch.sym_max(size, 0)


def _view(
    recorder: "Recorder",
    operator: Operator,
    args: list[Any],
    sizes: list[Size],
    strides: list[Size],
    start: Size,
) -> torch.Tensor:
    """Records a view of the first argument, which begins `start` elements after that does."""
    tensor = args[0]
    layout = [sizes, strides, tensor.storage_offset() + start]
    result = recorder.infer(aten.as_strided.default, [tensor, *layout], {})
    value = Value.like(result, recorder.value(tensor).root)
    recorder.append(operator, args, {}, [value])
    return recorder.bind(result, value)


def _tensor_split(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Eager reads the tensor of positions directly, where a trace has to ask for each number."""
    tensor, cuts, dim = arguments_by_name(operator, args, kwargs).values()
    if cuts.dtype != torch.int64 or cuts.dim() > 1 or tensor.dim() == 0:
        return NotImplemented  # eager's own error

    def split() -> Any:
        if cuts.dim() == 1:
            ends = [None, *(cut.item() for cut in cuts.unbind()), None]
            return [aten.slice.Tensor(tensor, dim, *pair) for pair in itertools.pairwise(ends)]
        if symbols_in(sections := cuts.item()):
            reason = "the number of its results depends on a tensor's value; pass an int"
            recorder.refuse(operator, reason)
        return aten.tensor_split.sections(tensor, sections, dim)

    return recorder.expand(None, split, [], {})


def _squeeze(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    tensor = args[0]
    axes = args[1] if len(args) > 1 else range(tensor.dim())
    for axis in ([axes] if isinstance(axes, int) else axes) if tensor.dim() else ():
        size = tensor.size(axis)
        if symbols_in(size) and not holds(size != 1):
            reason = "the rank of its result depends on a tensor's values; name the axes to drop"
            recorder.refuse(operator, reason)
    return NotImplemented


def _stack(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Some versions of torch's shape function must know already that the sizes agree."""
    for first, other in itertools.pairwise(args[0] if recorder.fakes.measured else ()):
        for a, b in zip(first.shape, other.shape, strict=False):
            if symbols_in(a) or symbols_in(b):
                assume(a == b, "stack expects each tensor to be of equal size")
    return NotImplemented


def _running_extreme(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """torch's shape function asks whether the operand is empty."""
    tensor, dim = args
    if not symbols_in(tensor.numel()):
        return NotImplemented
    tensor.size(dim)  # raises if there is no such axis
    values = [_dense(dtype, tensor.shape) for dtype in (tensor.dtype, torch.int64)]
    recorder.append(operator, args, kwargs, values)
    return tuple(map(recorder.stand_in, values))


def _one_hot(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Also with a given number of classes, where torch's own form may leave out eager's check."""
    labels, classes = arguments_by_name(operator, args, kwargs).values()
    if labels.dtype != torch.int64 or not (holds(classes == -1) or holds(classes >= 1)):
        return NotImplemented

    def encode() -> Any:
        count = classes
        if holds(classes == -1):
            assume((labels >= 0).all().item(), "class values must not be negative")
            count = labels.max().item() + 1
            assume(count >= 1, "class values must not be negative")
        else:
            problem = "class values must be non-negative and smaller than num_classes"
            aten._assert_async.msg(((labels >= 0) & (labels < count)).all(), problem)
        return (labels.unsqueeze(-1) == torch.arange(count)).long()

    return recorder.expand(None, encode, [], {})


def _constrain(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    size, low, high = arguments_by_name(operator, args, kwargs).values()
    if low is None and operator is aten.sym_constrain_range_for_size.default:
        low = 0
    assume(low is None or size >= low, "a number is below its stated range")
    assume(high in (None, math.inf) or size <= high, "a number is above its stated range")


_UNIQUE = (
    *(aten._unique.default, aten._unique2.default, aten.unique_dim.default),
    *(aten.unique_consecutive.default, aten.unique_dim_consecutive.default),
)
_PUTS = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
_RANGES = (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
RULES: dict[Operator, Rule] = {
    aten.nonzero.default: _nonzero,
    aten.masked_select.default: _masked_select,
    **dict.fromkeys(_UNIQUE, _unique),
    aten.bincount.default: _bincount,
    aten.repeat_interleave.Tensor: _repeats,
    aten.one_hot.default: _one_hot,
    **dict.fromkeys((aten.cummax.default, aten.cummin.default), _running_extreme),
    aten.index.Tensor: _index,
    **dict.fromkeys(_PUTS, _index_put),
    aten.select.int: _select,
    aten.stack.default: _stack,
    aten.slice.Tensor: _slice,
    aten.tensor_split.tensor_indices_or_sections: _tensor_split,
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    **dict.fromkeys(_RANGES, _constrain),
}
