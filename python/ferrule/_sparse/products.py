"""Matrix products and `einsum`, each as one contraction."""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ferrule._compat_measured import assume, holds
from ferrule._compat_semantics import sparse_linear_adds_by_columns
from ferrule._sparse import primitives, storage
from ferrule._sparse.form import Form
from ferrule._sparse.primitives import refuse
from ferrule._sparse.table import RULES, rule
from ferrule._sparse.traced import Traced

_CSR = Form(torch.sparse_csr, 0, 2, 0)
_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "amax", "amin": "amin"}
_REDUCTIONS.update(max="amax", min="amin")


def _product_form(first: torch.Tensor, rank: int) -> Form:
    """Of a sparse result."""
    return _CSR if rank == 2 and not first.is_sparse else storage.coo_form(rank)


def _is_coo(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Traced) and tensor.form.is_coo


def _expect_ranks(operands: Sequence[torch.Tensor], ranks: Sequence[int]) -> None:
    for tensor, rank in zip(operands, ranks, strict=True):
        assume(tensor.dim() == rank, f"an operand has {tensor.dim()} dimensions, not {rank}")
    if ranks[0] == 3:
        assume(operands[0].shape[0] == operands[1].shape[0], "the batches differ in size")


def _multiply(
    a: torch.Tensor,
    b: torch.Tensor,
    turned: bool = False,
    by_columns: bool = False,
    form: Form | None = None,
    reduce: str = "sum",
) -> Any:
    """`matmul`, with `b` transposed if `turned`. A dense result may be stored `by_columns`."""
    assume(a.dim() > 0 and b.dim() > 0, "the operands of a product need a dimension")
    assume(a.dtype == b.dtype, f"the operands of a product are {a.dtype} and {b.dtype}")
    rows, columns = ["row"][: a.dim() - 1], ["column"][: b.dim() - 1]
    right = [*columns, "depth"] if turned else ["depth", *columns]
    left = [*rows, "depth"]
    depths = a.shape[-1], b.shape[right.index("depth") - len(right)]
    assume(depths[0] == depths[1], f"{list(a.shape)} and {list(b.shape)} cannot be multiplied")
    terms = [[*range(-x.dim(), -2), *own] for x, own in ((a, left), (b, right))]
    result = [*range(-max(a.dim(), b.dim()), -2), *rows, *columns]
    operands, equation = primitives.without_broadcasts([a, b], terms, result)
    rank = len(result)
    if form is None and rank and isinstance(a, Traced) and isinstance(b, Traced):
        form = _product_form(a, rank)
    if form is not None:
        return primitives.contract_sparse(operands, equation, form, reduce=reduce)
    by_columns |= _is_coo(b) and b.dim() == 2
    order = [rank - 1, *range(rank - 1)] if by_columns and rank else None
    return primitives.contract(operands, equation, reduce, order)


RULES["matmul"] = RULES["linalg_matmul"] = _multiply


def _of_ranks(ranks: Sequence[int], a: torch.Tensor, b: torch.Tensor) -> Any:
    _expect_ranks([a, b], ranks)
    return _multiply(a, b)


def _scaled(tensor: torch.Tensor, factor: Any) -> torch.Tensor:
    if isinstance(factor, float) and not tensor.is_floating_point():
        factor = int(factor)
    return tensor if isinstance(factor, int | float) and factor == 1 else tensor * factor


def _added(
    ranks: Sequence[int], start: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    assume(start.dtype == a.dtype, f"the operands are {start.dtype} and {a.dtype}")
    _expect_ranks([a, b], ranks)
    if not isinstance(a, Traced) and not isinstance(b, Traced):
        product = _scaled(a @ b, alpha)
    else:
        product = _scaled(_multiply(a, b), alpha)
    sizes = storage.common_sizes([product.shape, start.shape])
    storage.expect_sizes(product, sizes, "the tensor to add is larger than the product")
    if isinstance(start, Traced) and isinstance(product, Traced):
        # With beta 0, NaN and infinity in the tensor to add are ignored.
        start = torch.zeros_like(start) if holds(beta == 0) else _scaled(start, beta)
        total = start + product
        return storage.with_values(total, total.stored, torch.int64, copy=False)
    product = storage.densify(product).contiguous()
    return product if holds(beta == 0) else product + _scaled(start, beta)


def _added_in_place(ranks: Sequence[int], target: Any, *args: Any, **factors: Any) -> Any:
    result = _added(ranks, target, *args, **factors)
    storage.expect_sizes(result, target.shape, "the result is larger than the tensor it is put in")
    if not isinstance(target, Traced):
        return target.copy_(result)
    if not isinstance(result, Traced) or result.layout != target.layout:
        refuse("its result has another layout than the tensor that it writes")
    return storage.replace_contents(target, result)


for _name, _adding, _ranks in (
    ("mm", "addmm", (2, 2)),
    ("mv", "addmv", (2, 1)),
    ("bmm", "baddbmm", (3, 3)),
):
    RULES[f"{_name}.default"] = functools.partial(_of_ranks, _ranks)
    RULES[f"{_adding}.default"] = functools.partial(_added, _ranks)
    RULES[f"{_adding}_.default"] = functools.partial(_added_in_place, _ranks)
RULES["dot"] = functools.partial(_of_ranks, (1, 1))
RULES["_sparse_addmm"] = RULES["addmm.default"]
RULES["_sparse_sparse_matmul"] = RULES["mm.default"]


@rule("linear")
def _linear(tensor: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
    assume(weight.dim() in (1, 2), "the weight of linear must have one or two dimensions")
    if not isinstance(tensor, Traced) and not isinstance(weight, Traced):
        return torch.nn.functional.linear(tensor, weight, storage.densify(bias))
    by_columns = bias is not None and tensor.dim() > 2 and sparse_linear_adds_by_columns()
    product = _multiply(tensor, weight, True, by_columns=by_columns)
    if bias is None:
        return product
    assume(bias.dtype == product.dtype, f"the operands are {product.dtype} and {bias.dtype}")
    return (
        product + bias.expand(product.shape) if not isinstance(product, Traced) else product + bias
    )


@rule("_sparse_mm.default")
def _sparse_mm(a: torch.Tensor, b: torch.Tensor) -> Any:
    _expect_ranks([a, b], (2, 2))
    form = _CSR._replace(layout=a.layout) if a.layout is b.layout is torch.sparse_csc else None
    return _multiply(a, b, by_columns=not isinstance(a, Traced), form=form)


def _expect_sparse_times_dense(a: torch.Tensor, b: torch.Tensor) -> Traced:
    _expect_ranks([a, b], (2, 2))
    if not isinstance(a, Traced) or isinstance(b, Traced):
        raise RuntimeError("it multiplies a sparse matrix by a dense one")
    return a


@rule("_sparse_mm.reduce")
def _reducing_mm(a: torch.Tensor, b: torch.Tensor, reduce: str) -> Any:
    """Over the stored entries of each row. An empty row gives 0."""
    assume(reduce in _REDUCTIONS, "reduce must be sum, mean, amax or amin")
    sparse = _expect_sparse_times_dense(a, b)
    sparse = sparse if reduce == "sum" else storage.coalesce(sparse)
    product = _multiply(sparse, b, reduce=_REDUCTIONS[reduce])
    if reduce != "mean":
        return product
    assume(product.is_floating_point(), "a mean needs a floating-point dtype")
    if sparse.form == _CSR:
        counts = sparse.arrays[0].diff()
    else:
        ones = storage.with_values(sparse, torch.ones_like(sparse.stored, dtype=torch.int64))
        counts = primitives.contract([ones], "ab->a")
    return product / counts.clamp(min=1).unsqueeze(1)


@rule("hspmm")
def _hspmm(a: torch.Tensor, b: torch.Tensor) -> Traced:
    """The rows that have entries."""
    product = _multiply(_expect_sparse_times_dense(a, b), b, form=storage.coo_form(1, 1))
    return storage.flagged(product, False)


@rule("smm")
def _smm(a: torch.Tensor, b: torch.Tensor) -> Traced:
    return storage.with_dense_axes(_hspmm(a, b), 0)


@rule("sspaddmm")
def _sspaddmm(start: Traced, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    product = _smm(a, b)
    storage.expect_sizes(start, product.shape, "the tensor to add has another size")
    return _scaled(start, beta) + _scaled(product, alpha)


@rule("sparse_sampled_addmm")
def _sampled_addmm(
    pattern: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Traced:
    if not isinstance(pattern, Traced) or isinstance(a, Traced) or isinstance(b, Traced):
        raise RuntimeError("sampled_addmm takes a sparse tensor and two dense ones")
    assume(pattern.dtype == a.dtype == b.dtype, "the operands must have one dtype")
    assume(min(pattern.dim(), a.dim()) >= 2, "sampled_addmm needs matrices")
    storage.expect_sizes(b, [*a.shape[:-2], a.shape[-1], b.shape[-1]], "the factors do not fit")
    product = a @ b
    wanted = product.shape[-2 if pattern.dim() == 2 else 0 :]
    storage.expect_sizes(pattern, wanted, "the sparse tensor and the product differ in size")
    pattern = storage.broadcast(storage.coalesce(pattern), product.shape)
    values = _scaled(primitives.sample(pattern, product), alpha)
    return storage.with_values(pattern, values + _scaled(pattern.stored, beta), torch.int64)


def _labels(term: str, rank: int | None, spread: int = 0) -> list[Hashable]:
    """An ellipsis stands for negative numbers, so that operands line up from the right."""
    before, dots, after = term.partition("...")
    assume(all(x.isascii() and x.isalpha() for x in before + after), f"'{term}' is not subscripts")
    if rank is not None:
        spread = rank - len(before + after)
        assume(spread >= 0 if dots else spread == 0, f"'{term}' does not fit {rank} dimensions")
    return [*before, *range(-spread if dots else 0, 0), *after]


def _parse(equation: str, operands: Sequence[Any]) -> tuple[list[list[Hashable]], list[Hashable]]:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    assume(inputs.count(",") + 1 == len(operands), "einsum needs one term for each operand")
    terms = [_labels(term, x.dim()) for term, x in zip(inputs.split(","), operands, strict=True)]
    uses = collections.Counter(label for term in terms for label in term)
    if not arrow:
        output = "..." + "".join(sorted(x for x in uses if isinstance(x, str) and uses[x] == 1))
    result = _labels(output, None, sum(isinstance(label, int) for label in uses))
    valid = len(set(result)) == len(result) and all(label in uses for label in result)
    assume(valid, f"'{output}' repeats a subscript, or has one that no operand has")
    return terms, result


@rule("einsum")
def _einsum(equation: str, tensors: Sequence[torch.Tensor], *, path: Any = None) -> Any:
    terms, result = _parse(equation, tensors)
    if len(tensors) == 1 and len(set(terms[0])) == len(terms[0]):
        summed = [axis for axis, label in enumerate(terms[0]) if label not in result]
        kept = [label for label in terms[0] if label in result]
        return _reorder(tensors[0].sum(summed) if summed else tensors[0], kept, result)
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    alone = any(sum(x in term for term in terms) == 1 for x in set().union(*terms) - {*result})
    if alone and not dtype.is_floating_point and not dtype.is_complex:
        dtype = torch.int64  # eager takes `sum` over such an axis
    tensors = [x.to(dtype) for x in tensors]
    operands, text = primitives.without_broadcasts(tensors, terms, result)
    pairs = list(zip(tensors, terms, strict=True))
    sparse = [(x, term) for x, term in pairs if isinstance(x, Traced)]
    dense = [(x, term) for x, term in pairs if not isinstance(x, Traced)]
    first, labels = sparse[0]
    if len(sparse) == 1 and 1 <= len(dense) <= 2 and _is_permutation(labels, result):
        return _reorder(first * _dense_factor(dense, labels), labels, result)
    if not _stays_sparse(sparse, [term for _, term in dense], result):
        return primitives.contract(operands, text)
    return primitives.contract_sparse(operands, text, _product_form(first, len(result)))


@rule("tensordot")
def _tensordot(
    a: torch.Tensor, b: torch.Tensor, dims_a: Sequence[int], dims_b: Sequence[int]
) -> Any:
    assume(a.dtype == b.dtype, f"the operands of a product are {a.dtype} and {b.dtype}")
    left, right = list(range(a.dim())), list(range(a.dim(), a.dim() + b.dim()))
    for first, second in zip(dims_a, dims_b, strict=True):
        right[storage.axis_of(second, b.dim())] = storage.axis_of(first, a.dim())
    assume(len({*left, *right}) == len(left + right) - len(dims_a), "a dimension appears twice")
    result = [label for label in left + right if (label in left) != (label in right)]
    return _einsum(primitives.equation([left, right], result), [a, b])


def _is_permutation(labels: Sequence[Hashable], result: Sequence[Hashable]) -> bool:
    return len(labels) == len(result) and set(labels) == set(result)


def _reorder(tensor: Any, labels: list[Hashable], result: list[Hashable]) -> Any:
    return tensor.permute([labels.index(label) for label in result])


def _dense_factor(dense: Sequence[tuple[Any, list[Hashable]]], labels: list[Hashable]) -> Any:
    """The product of the dense operands, with one axis for each of these labels."""
    operands, terms = zip(*dense, strict=True)
    present = [label for label in labels if any(label in term for term in terms)]
    factor = torch.einsum(primitives.equation(terms, present), *operands).to(operands[0].dtype)
    return factor[tuple(slice(None) if label in present else None for label in labels)]


def _stays_sparse(
    sparse: Sequence[tuple[Traced, list[Hashable]]],
    dense: Sequence[list[Hashable]],
    result: Sequence[Hashable],
) -> bool:
    """Whether a dense result could be far larger than the operands."""
    if len(result) == 1 and any(len(set(term)) < len(term) for _, term in sparse):
        return False  # a diagonal
    patterns = [set(term[x.form.batch : storage.first_dense(x)]) for x, term in sparse]
    free = set().union(*patterns).intersection(result).difference(*dense)
    return len(free) >= (2 if dense else 1) or any(x.issubset(result) for x in patterns)
