"""Element-wise operators: the dense operator, on the values at the entries that can be non-zero."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._compat import Operator, Size
from ferrule._compat_measured import assume
from ferrule._compat_operators import aten, existing
from ferrule._sparse import primitives, storage
from ferrule._sparse.form import Form
from ferrule._sparse.primitives import refuse
from ferrule._sparse.table import Rule, rule
from ferrule._sparse.traced import Traced
from ferrule._trace import find, substitute

_ALIASES = {
    **{"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"},
    **{"negative": "neg", "__and__": "bitwise_and", "__or__": "bitwise_or"},
    **{"__xor__": "bitwise_xor"},
}
_IN_PLACE = {"__iand__": "__and__", "__ior__": "__or__", "__ixor__": "__xor__"}
# Element-wise, but without the tag in some or all versions of torch.
_UNTAGGED = {
    *_ALIASES,
    *("absolute", "arcsin", "arcsinh", "arctan", "arctanh", "fix", "floor_divide", "rsub"),
    *("special_erf", "special_erfinv", "special_expm1", "special_log1p", "special_round"),
    *("celu", "elu", "gelu", "hardshrink", "hardswish", "hardtanh", "leaky_relu", "mish", "relu6"),
    *("selu", "silu", "softshrink", "threshold", "greater", "less", "not_equal", "square"),
    *("masked_fill", "max.other", "min.other", "where.self", "where.Scalar"),
    *("where.ScalarSelf", "where.ScalarOther"),
}
# The result is unstored wherever one of this many leading operands is, whatever the others hold.
_ANNIHILATING = {
    **dict.fromkeys(("mul", "logical_and", "bitwise_and"), 2),
    **dict.fromkeys(("div", "floor_divide", "remainder", "fmod"), 1),
}
_SUMS = ("add", "sub", "rsub")
_DENSE_REMEDY = "it does not keep zero, so its result is not sparse; call to_dense() first"


@functools.cache
def rule_for(operator: Operator) -> Rule | None:
    _, name, overload = str(operator).split(".")
    if _compat.is_mutating(operator):
        overload = "default" if operator is aten.floor_divide_.Tensor else overload
        pure = existing(f"aten.{_IN_PLACE.get(name, name[:-1])}.{overload}")
        if pure is None or _compat.is_mutating(pure) or rule_for(pure) is None:
            return None
        return functools.partial(_in_place, pure)
    untagged = name in _UNTAGGED or f"{name}.{overload}" in _UNTAGGED
    pointwise = untagged or torch.Tag.pointwise in operator.tags
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if not pointwise or is_random or name in ("frexp", "equal"):  # neither gives one tensor
        return None
    return functools.partial(_out_of_place, operator)


def _name(operator: Operator) -> str:
    name: str = operator.overloadpacket.__name__
    return _ALIASES.get(name, name)


def _out_of_place(operator: Operator, *args: Any, **kwargs: Any) -> torch.Tensor:
    pattern, values, index_dtype = _apply(operator, args, kwargs)
    return values if pattern is None else storage.with_values(pattern, values, index_dtype)


def _in_place(pure: Operator, *args: Any, **kwargs: Any) -> Any:
    target = args[0]
    pattern, values, _ = _apply(pure, args, kwargs)
    assume(torch.can_cast(values.dtype, target.dtype), f"the result is not a {target.dtype}")
    result = values if pattern is None else storage.with_values(pattern, values)
    storage.expect_sizes(result, target.shape, "the result is larger than the tensor it is put in")
    if not isinstance(target, Traced):
        return target.copy_(storage.densify(result))
    if not isinstance(result, Traced):
        refuse(_DENSE_REMEDY)
    # Eager gives a COO tensor new values in a sum or product, and leaves the old ones alone.
    renews = target.form.is_coo and _name(pure) in ("add", "sub", "mul")
    if pattern is target and not (renews and storage.is_replaceable(target)):
        target.stored.copy_(values)
        return target
    if not target.form.is_coo:
        if result.form.dense < target.form.dense:
            refuse("the other operand has fewer dense dimensions than the tensor that it writes")
        result = storage.to_form(result, target.form, target.index_dtype)
    converted = storage.with_values(result, result.stored.to(target.dtype), copy=False)
    return storage.replace_contents(target, converted)


def _apply(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Traced | None, torch.Tensor, torch.dtype | None]:
    """A tensor with the result's pattern, or None if it is dense; its values; its index dtype."""
    name, alpha = _name(operator), kwargs.get("alpha")
    if name in ("add", "sub") and isinstance(alpha, float) and not math.isfinite(alpha):
        return _apply(operator, [args[0], args[1] * alpha], {})  # it must not meet unstored zeros
    tensors = find(torch.Tensor, [*args, *kwargs.values()])
    sparse = list({id(x): x for x in tensors if isinstance(x, Traced)}.values())
    dense = [x for x in tensors if not isinstance(x, Traced)]
    sizes = storage.common_sizes([x.shape for x in tensors])
    if name in _SUMS and dense and storage.has_sizes(dense[0], sizes):
        return None, _dense_sum(operator, name, args, kwargs), None
    intersects = name in _ANNIHILATING
    if intersects and find(Traced, args[_ANNIHILATING[name] :]):
        refuse("its divisor is sparse, and so has zeros; call to_dense() on it first")
    if not intersects and not _keeps_zero(operator, name, args, kwargs):
        refuse(_DENSE_REMEDY)
    if name == "mul" and len(sparse) == 2 and not all(storage.has_sizes(x, sizes) for x in sparse):
        product = _broadcast_product(sparse, sizes)
        return product, product.stored, None
    # Eager coalesces an operand that gains dimensions.
    operands = [x if x.dim() == len(sizes) else storage.coalesce(x) for x in sparse]
    operands = [storage.broadcast(x, sizes) for x in operands]
    rounds = kwargs.get("rounding_mode") is not None
    linear = name in (*_SUMS, "neg") or (name in ("mul", "div") and not rounds)
    if intersects and not dense and len(find(Traced, args)) == 2:
        linear = False
    pattern, values = _line_up(operands, not intersects, linear)
    found = dict(zip(map(id, sparse), values, strict=True))

    def at_entries(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Traced):
            return found[id(tensor)]
        return primitives.sample(pattern, tensor.expand(sizes)) if tensor.dim() else tensor

    args, kwargs = substitute(torch.Tensor, at_entries, args, kwargs)
    if name != "mul" or sum(x.dim() > 0 for x in tensors) < 2:
        return pattern, operator(*args, **kwargs), None
    # Eager's product of two tensors has 64-bit indices, and is coalesced only if both are.
    if len(sparse) == 2 or not dense:
        pattern = storage.flagged(pattern, all(x.form.coalesced for x in sparse))
    return pattern, operator(*args, **kwargs), torch.int64


def _dense_sum(
    operator: Operator, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> torch.Tensor:
    """The dense operand is as large as the result already."""
    dtype = torch.promote_types(args[0].dtype, args[1].dtype)
    operands = [storage.densify(x.to(dtype)) for x in args[:2]]
    return operator(*operands, *args[2:], **kwargs).contiguous()  # type: ignore[no-any-return]


def _is_zero(item: Any) -> bool:
    """Where no operand has an entry."""
    return isinstance(item, Traced) or (isinstance(item, int | float) and item == 0)


def _keeps_zero(operator: Operator, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name in _SUMS:
        return all(map(_is_zero, args[:2]))
    if name in ("where", "masked_fill"):
        mask, chosen, other = args if name == "where" else (args[1], args[2], args[0])
        return _is_zero(other) and (isinstance(mask, Traced) or _is_zero(chosen))
    if not all(isinstance(x, Traced) for x in find(torch.Tensor, [*args, *kwargs.values()])):
        return False
    args, kwargs = substitute(_compat.SYMBOLIC, lambda x: _compat.python_type(x)(x), args, kwargs)
    if operator is aten.pow.Tensor_Scalar and args[0].form.is_coo:
        return bool(args[1] != 0)  # eager takes even negative powers of the entries alone
    with _compat.without_modes():
        args, kwargs = substitute(Traced, lambda x: torch.zeros(1, dtype=x.dtype), args, kwargs)
        return bool(operator(*args, **kwargs) == 0)


def _line_up(
    operands: Sequence[Traced], unites: bool, linear: bool
) -> tuple[Traced, list[torch.Tensor]]:
    """One pattern, and each operand's values on it. A linear operator can take duplicates."""
    first = operands[0]
    if all(storage.same_pattern(first, x) for x in operands) and (linear or first.form.coalesced):
        return first, [x.stored for x in operands]
    if len(operands) == 1:
        first = storage.coalesce(first)
        return first, [first.stored]
    form = _common_form(operands)
    operands = [storage.with_dense_axes(x, form.dense) for x in operands]
    if linear and unites and first.form.is_coo and not all(x.form.coalesced for x in operands):
        return _side_by_side(*map(storage.as_coo, operands))
    align = functools.partial(primitives.align, form=form, index_dtype=first.index_dtype)
    pattern, values = align(operands[0], operands[1], unites)
    if len(operands) == 2:
        return pattern, [pattern.stored, values]
    for operand in operands[2:]:
        pattern, _ = align(pattern, operand, unites)
    return pattern, [align(pattern, x, True, count=pattern.count)[1] for x in operands]


def _common_form(operands: Sequence[Traced]) -> Form:
    """Blocks stay only if all have them, since an unstored zero is not a stored one."""
    first, dense = operands[0], min(x.form.dense for x in operands)
    if first.form.batch or first.form.is_coo or first.form.dense != dense:
        return storage.coo_form(first.dim() - dense, dense)
    alike = all((x.form.block, x.form.dense) == (first.form.block, dense) for x in operands)
    return first.form if alike else storage.unblocked(first.form)


def _side_by_side(a: Traced, b: Traced) -> tuple[Traced, list[torch.Tensor]]:
    left = torch.cat([a.stored, torch.zeros_like(b.stored, dtype=a.dtype)])
    right = torch.cat([torch.zeros_like(a.stored, dtype=b.dtype), b.stored])
    indices = torch.cat([a.arrays[0], b.arrays[0]], 1)
    return storage.coo(a if a.origin else b, a.shape, indices, left), [left, right]


def _broadcast_product(operands: Sequence[Traced], sizes: Sequence[Size]) -> Traced:
    """Repeating the entries of either operand first could take rows x columns of memory."""
    dtype = torch.promote_types(*(x.dtype for x in operands))
    rank = len(sizes)
    terms = [range(rank - x.dim(), rank) for x in operands]
    tensors, equation = primitives.without_broadcasts(
        [x.to(dtype) for x in operands], terms, range(rank)
    )
    form = storage.form_after(operands[0])
    if form.is_coo or form.dense or rank != 2:
        form = storage.coo_form(rank)
    return primitives.contract_sparse(tensors, equation, form)


@rule("sparse_mask")
def _sparse_mask(tensor: torch.Tensor, mask: torch.Tensor) -> Traced:
    if not isinstance(mask, Traced):
        raise RuntimeError("sparse_mask needs a sparse mask")
    storage.expect_sizes(tensor, mask.shape, "sparse_mask needs operands of one size")
    if not isinstance(tensor, Traced):
        return storage.with_values(mask, primitives.sample(mask, tensor), torch.int64)
    if not mask.form.coalesced:
        refuse("with a sparse tensor it needs a coalesced mask; call coalesce() on the mask")
    found, (_, values) = _line_up([mask, tensor], unites=False, linear=False)
    found = storage.with_values(found, values, torch.int64)
    if not tensor.form.is_coo:
        return found  # here eager drops the entries that only the mask has
    if found.form.dense < mask.form.dense:
        return found
    # The values come in sorted order, which the columns of the mask itself may lack.
    pattern, values = primitives.align(mask, found, True, mask.form, torch.int64, mask.count)
    return storage.with_values(pattern, values, copy=False)


@rule("dropout")
def _dropout(tensor: Traced, probability: float, train: bool) -> Traced:
    source = storage.coalesce(tensor) if train else tensor
    values = aten.dropout.default(source.stored, probability, train)
    return storage.with_values(source, values) if train else tensor
