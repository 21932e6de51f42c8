"""Operators that cannot be recorded as they come.

Values in a graph have no strides and never change shape, and a schema must tell the truth about
aliasing. Each rewrite restores one of these rules, or returns NotImplemented if it already holds.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ferrule import (
    _compat,
    _compat_semantics,
    _complex,
    _dropout,
    _measuring,
    _relayout,
    _scalars,
    _shapes,
    _training_mode,
)
from ferrule._compat import Operator, Size
from ferrule._compat_kernels import run_portable_kernel
from ferrule._compat_measured import assume
from ferrule._compat_operators import aten, existing
from ferrule._layouts import Layout
from ferrule._trace import (
    Value,
    dense_strides,
    find,
    named_arguments,
    substitute,
    written_arguments,
)

if TYPE_CHECKING:
    from ferrule._record import Recorder

Rewrite = Callable[["Recorder", Operator, list[Any], dict[str, Any]], Any]
# Their shape functions accept a result that eager refuses to cast, such as a float to an integer.
_ARITHMETIC_IN_PLACE = {"mul_", "pow_", "fmod_", "remainder_", "floor_divide_"}


def rewrite(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    if _compat.aten_name(operator) in _ARITHMETIC_IN_PLACE:
        _check_cast(*args[:2])
    if recorder.fakes.symbolic and find(torch.SymFloat, [*args, *kwargs.values()]):
        return _scalars.with_symbolic_floats(recorder, operator, args, kwargs)
    if _training_mode.has_switch(operator):
        _training_mode.check(recorder, operator, args, kwargs)
    rule = _rule(operator)
    return NotImplemented if rule is None else rule(recorder, operator, args, kwargs)


def _check_cast(target: torch.Tensor, operand: Any) -> None:
    if isinstance(operand, torch.Tensor):
        dtype = operand.dtype
    else:
        kind = (
            _compat.python_type(operand) if isinstance(operand, _compat.SYMBOLIC) else type(operand)
        )
        dtype = {int: torch.int64, float: torch.float32, complex: torch.cfloat}.get(
            kind, torch.bool
        )
    if not torch.can_cast(dtype, target.dtype):
        raise RuntimeError(f"result type {dtype} can't be cast to the output type {target.dtype}")


@functools.cache
def _rule(operator: Operator) -> Rewrite | None:
    if operator in _RULES:
        return _RULES[operator]
    if operator in _EQUIVALENTS:
        return _equivalent
    if torch.Tag.inplace_view in operator.tags or _compat.aten_name(operator) == "set_":
        return _relayout.change_layout
    if operator.name().startswith("aten::_foreach_"):
        return _for_each
    if torch.Tag.view_copy in operator.tags and operator.namespace == "aten":
        return _view_copy
    if _compat.is_mutating(operator) and not _compat.is_composite(operator):
        return _resize_out if operator.namespace in ("aten", "prims") else _custom_write
    return None


def _batch_norm(*args: Any) -> Any:
    return _compat.run_composite(aten.native_batch_norm.default, True, *args)


def _lstm(*args: Any) -> Any:
    with _compat.without_onednn():
        output, *states = _compat.run_composite(aten.lstm.input, True, *args)
    # An old decomposition leaves an extra axis on the states.
    return output, *(x.squeeze(1) if x.dim() == 4 else x for x in states)


def _masked_scatter_gradient(
    gradient: torch.Tensor, mask: torch.Tensor, sizes: list[Size]
) -> torch.Tensor:
    """The chosen elements go to the front in order, and the others to a spare place."""
    chosen, count = mask.expand_as(gradient).flatten(), math.prod(sizes)
    places = torch.where(chosen, chosen.cumsum(0) - 1, count)
    return gradient.new_zeros(count + 1).scatter(0, places, gradient.flatten())[:count].view(sizes)


# The schemas of these hide a view or a write, or their usual route ends in an opaque kernel.
_EQUIVALENTS: dict[Operator, Callable[..., Any]] = {
    aten._unsafe_view.default: aten.view.default,
    aten._reshape_alias.default: lambda x, sizes, strides: aten.view.default(x, sizes),
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.detach.default: aten.alias.default,
    aten.detach_.default: lambda x: x,
    aten.resize.default: lambda x, *args, **kwargs: x.clone().resize_(*args, **kwargs),
    aten.native_batch_norm.default: _batch_norm,
    aten.lstm.input: _lstm,
    aten.masked_scatter_backward.default: _masked_scatter_gradient,
    aten.istft.default: _complex.istft,
    **_dropout.EQUIVALENTS,
}


def _equivalent(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    return recorder.expand(None, _EQUIVALENTS[operator], args, kwargs)


def _view_copy(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    _, name, overload = str(operator).split(".")
    view = existing(f"aten.{name.removesuffix('_copy')}.{overload}")
    # The shape functions of the views themselves cope better with measured sizes.
    whole = recorder.is_native(operator) and not recorder.fakes.measured
    if view in (None, operator) or (whole and view is not aten.as_strided.default):
        return NotImplemented
    if view is aten.view.default:
        view = aten.reshape.default

    def copy(tensor: torch.Tensor) -> Any:
        return aten.clone.default(tensor, memory_format=torch.contiguous_format)

    def view_and_copy() -> Any:
        views = view(*args, **kwargs)
        return copy(views) if isinstance(views, torch.Tensor) else [copy(part) for part in views]

    return recorder.expand(None, view_and_copy, [], {})


def _for_each(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """On the CPU, eager also calls the plain operator for each tensor of the lists."""
    return recorder.expand(None, run_portable_kernel, [operator, *args], kwargs)


def _view_dtype(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    value = recorder.value(args[0])
    if value.dtype == torch.bool != value.root.dtype:
        recorder.refuse(operator, "the bits of another dtype do not survive a view as bool")
    return NotImplemented


def _resize_out(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """An `out=` tensor of the wrong shape becomes a new tensor before it is written."""
    names = [item.name for item in _compat.parameters(operator) if item.written]
    outs = [kwargs[name] for name in names if isinstance(kwargs.get(name), torch.Tensor)]
    if not outs:
        return NotImplemented
    pure = _compat.without_out(operator)
    others = {name: value for name, value in kwargs.items() if name not in names}
    examples = [] if pure is None else find(torch.Tensor, [recorder.infer(pure, args, others)])
    recorder.infer(operator, args, kwargs)
    for tensor, example in zip(outs, examples or outs, strict=True):
        before = recorder.value(tensor)
        if before.sizes == tuple(tensor.shape):
            continue
        if not recorder.is_temporary(tensor) or math.prod(before.sizes) != 0:
            recorder.refuse(operator, "it resizes its `out` tensor; pass one of the right shape")
        recorder.infer(aten.as_strided_.default, [tensor, example.shape, example.stride()], {})
        fresh = recorder.expand(None, torch.empty_like, [tensor], {})
        recorder.bind(tensor, recorder.value(fresh))
    return NotImplemented


def _custom_write(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """A custom operator has no pure form, so it writes to copies, which are then copied back."""
    targets = find(torch.Tensor, written_arguments(operator, args, kwargs))
    roots = [recorder.value(x).root for x in find(torch.Tensor, [*args, *kwargs.values()])]
    if any(roots.count(recorder.value(target).root) > 1 for target in targets):
        recorder.refuse(operator, "it writes to memory that another of its arguments shares")
    result = recorder.infer(operator, args, kwargs)
    returned = find(torch.Tensor, [result])
    if any(tensor is target for tensor in returned for target in targets):
        recorder.refuse(operator, "it returns an argument that it writes to")
    values = [Value.like(tensor) for tensor in returned]
    copies = [Value(x.dtype, x.shape, dense_strides(x.shape)) for x in targets]
    recorder.append(operator, args, kwargs, [*values, *copies])
    recorder.calls[-1].on_copies = True
    for tensor, value in zip(returned, values, strict=True):
        recorder.bind(tensor, value)
    for target, copy in zip(targets, copies, strict=True):
        recorder.record(aten.copy_.default, [target, recorder.stand_in(copy)], {})
    return result


def _as_strided(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Addresses the tensor that owns the memory, with its axes in the order of that memory."""
    tensor, sizes, strides, offset = (value for _, value in named_arguments(operator, args, kwargs))
    result = recorder.infer(operator, args, kwargs)
    root = recorder.value(tensor).root
    order = root.memory_order()
    absolute = offset is not None and not recorder.nested
    if order is None or not recorder.origins.address(root, absolute):
        recorder.refuse(operator, "its operand's memory has gaps or overlaps; call contiguous()")
    if root.dtype != tensor.dtype:
        recorder.refuse(operator, "its operand is a view of another dtype")
    if recorder.value(tensor).is_lazy:
        recorder.refuse(operator, "its operand is a conjugated or negated view; pass a clone")
    start = result.storage_offset() - root.offset
    _check_reach(recorder, operator, root, sizes, strides, start)
    flat = root
    long_axes = [axis for axis in order if _compat.hint(root.sizes[axis]) != 1]
    if long_axes != sorted(long_axes):
        flat_sizes = [root.sizes[axis] for axis in order]
        flat = Value(root.dtype, flat_sizes, dense_strides(flat_sizes), root.offset, root)
        recorder.append(aten.permute.default, [root, order], {}, [flat])
    value = Value.like(result, root)
    recorder.append(operator, [flat, sizes, strides, start], {}, [value])
    return recorder.bind(result, value)


def _as_strided_scatter(
    recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any
) -> Any:
    tensor, _, sizes, strides, offset = (v for _, v in named_arguments(operator, args, kwargs))
    if not tensor.is_contiguous() or tensor.storage_offset() != 0:
        recorder.refuse(operator, "its operand must be contiguous and start its own memory")
    recorder.origins.address(recorder.value(tensor).root, absolute=True)
    _check_reach(recorder, operator, Value.like(tensor), sizes, strides, offset or 0)
    return NotImplemented


def _check_reach(
    recorder: "Recorder",
    operator: Operator,
    owner: Value,
    sizes: list[Size],
    strides: list[Size],
    start: Size,
) -> None:
    if any(size == 0 for size in sizes):
        return
    if start < 0 or start + _reach(sizes, strides) >= math.prod(owner.sizes):
        recorder.refuse(operator, "it reaches outside its operand")


def _reach(sizes: Sequence[Size], strides: Sequence[Size]) -> Size:
    """How far the last element is from the first."""
    return sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _empty_strided(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """New values are dense, so a tensor with gaps or overlaps is a view of one."""
    like = recorder.infer(operator, args, kwargs)
    if Value.like(like).memory_order() is not None:
        return NotImplemented
    length = 1 + _reach(like.shape, like.stride())

    def view() -> torch.Tensor:
        memory = torch.empty(length, dtype=like.dtype, device="cpu")
        return memory.as_strided(like.shape, like.stride())

    return recorder.expand(None, view, [], {})


def _expand(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """An `expand` that repeats nothing is a plain view, which may be written through."""
    tensor, sizes = args[:2]
    added = len(sizes) - tensor.dim()
    same = [*[1] * added, *map(_compat.expression, tensor.shape)]
    wanted = list(map(_compat.expression, sizes))
    if added < 0 or any(size not in (-1, old) for size, old in zip(wanted, same, strict=True)):
        return NotImplemented
    result = recorder.infer(operator, args, kwargs)
    value = Value.like(result, recorder.value(tensor).root)
    recorder.append(aten.view.default, [tensor, result.shape], {}, [value])
    return recorder.bind(result, value)


def _convolution(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """torch's shape function also picks a kernel by batch size, which would become a guard."""
    if not recorder.fakes.symbolic:
        return NotImplemented
    if operator is not aten.convolution.default:
        return recorder.expand(operator, _compat.run_composite, [operator, True, *args], kwargs)
    # The lowering needs the settings and these sizes fixed, and converting one adds that guard.
    args = [*args[:3], *substitute(torch.SymInt, int, args[3:], {})[0]]
    image, weight, bias, *settings, transposed, extras, groups = args
    strides, paddings, dilations = settings
    for size in (*weight.shape[2:], weight.shape[1]):
        int(size)

    def at_hints(tensor: torch.Tensor) -> torch.Tensor:
        shape, steps = (list(map(_compat.hint, part)) for part in (tensor.shape, tensor.stride()))
        return recorder.fakes.tensor(tensor.dtype, shape, steps)

    hinted = substitute(torch.SymInt, _compat.hint, *substitute(torch.Tensor, at_hints, args, {}))
    example = recorder.infer(operator, *hinted)
    wanted = weight.shape[0] if transposed else weight.shape[1] * groups
    sizes = [image.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for axis, (size, kernel) in enumerate(zip(image.shape[2:], weight.shape[2:], strict=True)):
        stride, padding, dilation, extra = (
            part[axis % len(part)] for part in (strides, paddings, dilations, extras)
        )
        reach = dilation * (kernel - 1) - 2 * padding
        sizes.append(
            (size - 1) * stride + reach + extra + 1
            if transposed
            else (size - reach - 1) // stride + 1
        )
    # These hold for the example, which passed torch's checks; testing them adds the guards.
    fits = image.shape[1] == wanted and (bias is None or bias.shape[0] == sizes[1])
    if not (fits and sizes[1] % groups == 0 and all(size >= 1 for size in sizes[2:])):
        return NotImplemented
    value = Value(example.dtype, sizes, Layout.of(example).strides_at(sizes))
    recorder.append(operator, args, kwargs, [value])
    return recorder.stand_in(value)


def _convolution_gradients(
    recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any
) -> Any:
    """Fixes what `_convolution` fixes."""
    if not recorder.fakes.symbolic:
        return NotImplemented
    for size in args[2].shape[1:]:
        int(size)
    settings, _ = substitute(torch.SymInt, int, args[4:], {})
    return recorder.record(operator, [*args[:4], *settings], kwargs)


def _item(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    value = recorder.value(args[0])
    number = None if value.root in recorder.written else recorder.origins.scalar(value)
    if number is None:
        with contextlib.suppress(*_compat.DATA_DEPENDENT_VALUE):  # it may be a literal
            return recorder.fakes.run(aten._local_scalar_dense.default, args, kwargs)
        return _measuring.number_in(recorder, args[0])
    recorder.scalars[_compat.expression(number)] = recorder.stand_in(value)
    return number


def _determinant(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Of a real, contiguous matrix, eager returns the factors of the transpose."""
    matrix = args[0]
    if matrix.dim() < 2 or matrix.is_complex() or not matrix.is_contiguous():
        return NotImplemented
    transposed = recorder.expand(None, aten.transpose.int, [matrix, -2, -1], {})
    return recorder.record(operator, [transposed], kwargs)


def _softmax(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """Eager has no kernel for integers, but the decomposition would round its result to them."""
    if not args[0].is_floating_point():
        recorder.refuse(operator, "the input must be of a floating-point dtype")
    return NotImplemented


def _check_now(recorder: "Recorder", operator: Operator, args: list[Any], kwargs: Any) -> Any:
    """torch.export's assertions about sizes become guards."""
    if operator is aten._assert_tensor_metadata.default:
        recorder.infer(operator, args, kwargs)
    else:
        assume(args[0] if isinstance(args[0], torch.SymBool) else bool(args[0]), args[1])


_CONVOLUTIONS = (
    *(aten.convolution.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default),
    *(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
)
_RULES: dict[Operator, Rewrite] = {
    **_measuring.RULES,
    **_dropout.RULES,
    **_shapes.RULES,
    **_compat_semantics.RULES,
    aten.as_strided.default: _as_strided,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.empty_strided.default: _empty_strided,
    aten.new_empty_strided.default: _empty_strided,
    aten._linalg_det.default: _determinant,
    aten._linalg_slogdet.default: _determinant,
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _softmax,
    aten.expand.default: _expand,
    aten.view.dtype: _view_dtype,
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    aten.convolution_backward.default: _convolution_gradients,
    aten._local_scalar_dense.default: _item,
    aten._assert_scalar.default: _check_now,
    aten._assert_tensor_metadata.default: _check_now,
}
