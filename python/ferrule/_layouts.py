"""Eager's strides, for the operators whose shape functions in torch give others.

They differ most often on axes of size 1. Those strides matter: they decide whether a later
convolution or pool works channels-last, and so whether `view` works and `contiguous` copies.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _compat
from ferrule._compat import Operator, Size
from ferrule._compat_measured import symbols_in
from ferrule._trace import arguments_by_name, find, objection

# The parameters that hold an operand even when it is a number.
_OPERANDS = ("self", "other", "x", "n")


class Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        """At the example's sizes."""
        return Layout(*(tuple(map(_compat.hint, x)) for x in (tensor.shape, tensor.stride())))

    @staticmethod
    def dense(sizes: tuple[int, ...], inner_first: Sequence[int]) -> "Layout":
        inside = [inner_first[: inner_first.index(axis)] for axis in range(len(sizes))]
        return Layout(sizes, tuple(math.prod(sizes[axis] for axis in axes) for axes in inside))

    def fills(self, inner_first: Sequence[int]) -> bool:
        triples = zip(*self, Layout.dense(self.sizes, inner_first).strides, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in triples)

    def is_dense(self) -> bool:
        return self.fills(sorted(range(len(self.sizes)), key=self.strides.__getitem__))

    def suggests_channels_last(self) -> bool:
        """Whether the strides rise in that order, and the case is not ambiguous."""
        if len(self.sizes) not in (4, 5) or 0 in self.sizes or self.strides[1] == 0:
            return False
        reach = 0
        for axis in _channels_last(len(self.sizes)):
            if self.strides[axis] < reach or (axis == 0 and reach == self.strides[1]):
                return False
            reach = self.strides[axis] * self.sizes[axis]
        return True

    def strides_at(self, sizes: Sequence[Size]) -> list[Size]:
        """A dense layout's strides for symbolic sizes. Each is the extent of some axes."""
        extents: dict[int, Size] = {1: 1}
        for axis in sorted(range(len(sizes)), key=self.strides.__getitem__):
            if (size := self.sizes[axis]) > 1:
                stride = self.strides[axis]
                extents[stride * size] = extents.get(stride, stride) * sizes[axis]
        return [extents.get(stride, stride) for stride in self.strides]

    def copied(self) -> "Layout":
        """What `empty_like` gives."""
        return self if self.is_dense() else _following([self], self.sizes)


Rule = Callable[[dict[str, Any], torch.Tensor], Layout | None]


def corrected(
    fakes: _compat.Fakes,
    operator: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
) -> Any:
    """The result of the operator's shape function, or one like it with eager's strides."""
    rule = _rule(operator)
    if rule and isinstance(result, tuple):
        return tuple(corrected(fakes, operator, args, kwargs, part) for part in result)
    if not rule or not isinstance(result, torch.Tensor) or result.dim() < 2:
        return result
    if result.layout != torch.strided or objection(operator, args, kwargs):
        return result
    if fakes.measured and rule is not _indexed:  # a mask's count does not change that order
        tensors = find(torch.Tensor, [result, *args, *kwargs.values()])
        if any(symbols_in(x) for tensor in tensors for x in (*tensor.shape, *tensor.stride())):
            return result
    given = Layout.of(result)
    if 0 in given.sizes:
        return result
    wanted = rule(arguments_by_name(operator, args, kwargs), result)
    if wanted is None or wanted == given:
        return result
    return fakes.tensor(result.dtype, result.shape, wanted.strides_at(result.shape))


def _contiguous(rank: int) -> list[int]:
    return list(reversed(range(rank)))


def _channels_last(rank: int) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0]


def _suggested(operands: Sequence[Layout], sizes: tuple[int, ...]) -> Layout:
    last = all(operand.suggests_channels_last() for operand in operands)
    return Layout.dense(sizes, (_channels_last if last else _contiguous)(len(sizes)))


def _following(operands: Sequence[Layout], sizes: tuple[int, ...]) -> Layout:
    """Of two axes, the first operand that moves along both decides which is the inner one."""
    steps = []
    for operand in operands:
        missing = len(sizes) - len(operand.sizes)
        triples = zip(*operand, sizes[missing:], strict=True)
        steps.append([0] * missing + [stride * (own == size) for own, stride, size in triples])

    def is_outside(a: int, b: int) -> bool | None:
        for step in steps:
            if step[a] and step[b] and (step[a] != step[b] or sizes[a] > sizes[b]):
                return step[a] >= step[b]
        return None

    order = _contiguous(len(sizes))
    for moving in range(1, len(order)):
        place = moving
        for earlier in reversed(range(moving)):
            outside = is_outside(order[earlier], order[place])
            if outside:
                order[earlier], order[place], place = order[place], order[earlier], earlier
            elif outside is not None:
                break
    return Layout.dense(sizes, order)


def _elementwise(given: dict[str, Any], result: torch.Tensor) -> Layout:
    """An operand of another dtype is converted first, and a number counts as one of rank 0."""
    sizes = Layout.of(result).sizes
    items = [x for name, x in given.items() if torch.is_tensor(x) or name in _OPERANDS]
    dtype = result.dtype
    if dtype == torch.bool and "condition" not in given:
        plain = [x if torch.is_tensor(x) else _plain_like(x) for x in items]
        with _compat.without_modes():
            dtype = torch.result_type(plain[0], plain[-1])

    def as_read(item: Any) -> Layout:
        if not isinstance(item, torch.Tensor):
            return Layout((), ())
        as_it_is = item.dtype == dtype or item is given.get("condition")
        return Layout.of(item) if as_it_is else Layout.of(item).copied()

    operands = list(map(as_read, items))
    if all(operand.sizes == sizes for operand in operands):
        orders = [_contiguous(len(sizes)), *[_channels_last(4)] * (len(sizes) == 4)]
        for order in orders:
            if all(operand.fills(order) for operand in operands):
                return Layout.dense(sizes, order)
        if len(set(operands)) == 1 and operands[0].is_dense():
            return operands[0]
    return _following(operands, sizes)


def _plain_like(number: Any) -> Any:
    return _compat.python_type(number)() if isinstance(number, _compat.SYMBOLIC) else number


def _reflected(given: dict[str, Any], result: torch.Tensor) -> Layout:
    first, second, *_ = given.values()
    return _elementwise({"self": second, "other": first}, result)


def _classified(given: dict[str, Any], result: torch.Tensor) -> Layout | None:
    """For integers, the answer is known without reading them."""
    return (_elementwise if given["self"].is_floating_point() else _like_first)(given, result)


def _always_contiguous(given: dict[str, Any], result: torch.Tensor) -> Layout:
    return Layout.dense(Layout.of(result).sizes, _contiguous(result.dim()))


def _like_first(given: dict[str, Any], result: torch.Tensor) -> Layout | None:
    if given.get("memory_format") == torch.contiguous_format:
        return _always_contiguous(given, result)
    if given.get("memory_format") not in (None, torch.preserve_format):
        return None
    return Layout.of(next(iter(given.values()))).copied()


def _in_suggested_format(given: dict[str, Any], result: torch.Tensor) -> Layout:
    tensors = find(torch.Tensor, [next(iter(given.values()))])
    return _suggested(list(map(Layout.of, tensors)), Layout.of(result).sizes)


def _batch_normalized(given: dict[str, Any], result: torch.Tensor) -> Layout:
    """Where the input fills both formats, the contiguous one wins."""
    source, rank = Layout.of(given["input"]), result.dim()
    for order in (_contiguous(rank), *[_channels_last(rank)] * (rank in (4, 5))):
        if source.fills(order):
            return Layout.dense(source.sizes, order)
    return _suggested([source], source.sizes)


def _stacked(given: dict[str, Any], result: torch.Tensor) -> Layout | None:
    """Unless the new axis is the last, eager concatenates along the next and splits that."""
    axis, sizes = given["dim"] % result.dim(), Layout.of(result).sizes
    if axis == len(sizes) - 1:
        return None
    joined = (*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :])
    layout = _suggested(list(map(Layout.of, given["tensors"])), joined)
    with _compat.without_modes():
        return Layout.of(torch.empty_strided(*layout, device="meta").view(sizes))


def _rolled(given: dict[str, Any], result: torch.Tensor) -> Layout:
    """Along each axis in turn, eager concatenates two slices."""
    layout = Layout.of(given["self"])
    if not given["dims"]:
        return _always_contiguous(given, result)
    for shift, dim in zip(given["shifts"], given["dims"], strict=True):
        axis = dim % result.dim()
        before, size, after = layout.sizes[:axis], layout.sizes[axis], layout.sizes[axis + 1 :]
        start = -_compat.hint(shift) % size
        parts = [Layout((*before, n, *after), layout.strides) for n in (size - start, start)]
        layout = _suggested(parts, layout.sizes)
    return layout


def _indexed(given: dict[str, Any], result: torch.Tensor) -> Layout | None:
    """Eager walks the source, which stands still along the indices' axes, and then the indices."""
    indices = {axis: x for axis, x in enumerate(given["indices"]) if x is not None}
    if not indices or any(x.dtype in (torch.bool, torch.uint8) for x in indices.values()):
        return None
    sizes, source = Layout.of(result).sizes, Layout.of(given["self"])
    kept = [stride for axis, stride in enumerate(source.strides) if axis not in indices]
    are_adjacent = max(indices) - min(indices) < len(indices)
    before = min(indices) if are_adjacent else 0
    after = len(kept) - before
    still = [0] * (len(sizes) - len(kept))
    operands = [Layout(sizes, (*kept[:before], *still, *kept[before:]))]
    common = sizes[before : before + len(still)]
    for layout in map(Layout.of, indices.values()):
        with _compat.without_modes():
            index = torch.empty_strided(*layout, device="meta")
            index = index if layout.sizes == common else index.expand(common)
            operands.append(Layout.of(index.reshape((*[1] * before, *common, *[1] * after))))
    return _following(operands, sizes)


# By the name of an operator, or of one overload.
_RULES: dict[str, Rule | None] = {
    **dict.fromkeys(("rsub", "threshold_backward"), _reflected),
    **dict.fromkeys(("isinf", "isfinite"), _classified),
    **dict.fromkeys(("masked_fill", "tril", "triu", "layer_norm", "rrelu"), _always_contiguous),
    **dict.fromkeys(("mvlgamma", "pow.Scalar", "float_power.Scalar"), _always_contiguous),
    **dict.fromkeys(("clone", "_to_copy", "flip", "sort", "nan_to_num"), _like_first),
    **dict.fromkeys(("hardtanh", "relu6", "deg2rad", "rad2deg", "_conj_physical"), _like_first),
    **dict.fromkeys(("log_sigmoid_forward", "nll_loss2d_forward", "normal"), _always_contiguous),
    **dict.fromkeys(("cat", "channel_shuffle"), _in_suggested_format),
    **dict.fromkeys(("reflection_pad3d", "replication_pad3d"), _in_suggested_format),
    "floor_divide": _elementwise,
    "index_fill": _like_first,
    "stack": _stacked,
    "roll": _rolled,
    "index.Tensor": _indexed,
    "ldexp": None,  # it is several element-wise operators
}


@functools.cache
def _rule(operator: Operator) -> Rule | None:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten" or operator.is_view or _compat.is_mutating(operator):
        return None
    for key in (operator.__name__, name):
        if key in _RULES:
            return _RULES[key]
    if name.endswith("_like"):
        return _like_first
    if name.lstrip("_").startswith("upsample_") and not name.endswith("_backward"):
        return _in_suggested_format
    if name.lstrip("_").startswith("native_batch_norm") and not name.endswith("_backward"):
        return _batch_normalized
    return _elementwise if torch.Tag.pointwise in operator.tags else None
