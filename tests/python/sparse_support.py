"""Random sparse tensors of every kind, and comparisons of sparse results."""

import math
import os
import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import assert_matches

import ferrule

# With a number here, the tests cross every layout with every operator, and try that many seeds.
SEEDS = int(os.environ.get("FERRULE_TEST_SPARSE_SEEDS", "0"))
LAYOUTS = ("coo", "uncoalesced", "csr", "csc", "bsr", "bsc")


class Kind(NamedTuple):
    layout: str
    batch: int = 0  # axes before the matrix, which COO makes sparse ones
    dense: int = 0
    index_dtype: torch.dtype = torch.int32
    block: tuple = (2, 3)

    def make(self, sizes, count, dtype=torch.float32):
        """Up to `count` entries in each matrix. They are small integers, so sums are exact."""
        outer = len(sizes) - self.dense
        if self.layout in ("coo", "uncoalesced"):
            return self._coo(sizes, outer, count, dtype)
        block = self.block if self.layout in ("bsr", "bsc") else ()
        grid = [sizes[self.batch + axis] // (block or (1, 1))[axis] for axis in (0, 1)]
        lines, length = grid if self.layout in ("csr", "bsr") else grid[::-1]
        count, batch = min(count, lines * length), sizes[: self.batch]
        places = torch.rand(*batch, lines * length).argsort(-1)[..., :count].sort(-1).values
        starts = torch.arange(lines + 1).unsqueeze(1) * length
        positions = (places.unsqueeze(-2) < starts).sum(-1)
        return torch.sparse_compressed_tensor(
            positions.to(self.index_dtype),
            (places % length).to(self.index_dtype),
            small([*batch, count, *block, *sizes[outer:]], dtype),
            sizes,
            layout=getattr(torch, f"sparse_{self.layout}"),
            check_invariants=True,
        )

    def _coo(self, sizes, outer, count, dtype):
        places = torch.randperm(math.prod(sizes[:outer]))[:count]
        if self.layout == "coo":
            places = places.sort().values
        elif len(places) > 2:
            places[-(len(places) // 3) :] = places[: len(places) // 3].clone()
        return torch.sparse_coo_tensor(
            torch.stack(torch.unravel_index(places, tuple(sizes[:outer]))),
            small([len(places), *sizes[outer:]], dtype),
            sizes,
            is_coalesced=self.layout == "coo",
            check_invariants=True,
        )


def small(sizes, dtype=torch.float32):
    return torch.randint(-3, 4, sizes).to(dtype)


def arrays(tensor):
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def rebuilt(like, parts, check=True):
    if like.is_sparse:
        options = {"is_coalesced": like.is_coalesced(), "check_invariants": check}
        return torch.sparse_coo_tensor(*parts, like.shape, **options)
    return torch.sparse_compressed_tensor(
        *parts, like.shape, layout=like.layout, check_invariants=check
    )


def densified(tensor):
    """By way of COO, since eager's `to_dense` fails for some batches."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is torch.strided:
        return tensor
    if tensor._nnz() == 0 or tensor.numel() == 0:
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    if not tensor.is_sparse and tensor.dim() > 2 + tensor.dense_dim():
        return torch.stack([densified(tensor[i]) for i in range(len(tensor))])
    return rebuilt(tensor, [x.contiguous() for x in arrays(tensor)], False).to_sparse().to_dense()


def stored_mask(tensor):
    *indices, values = arrays(tensor)
    return densified(rebuilt(tensor, [*indices, torch.ones(values.shape)], False)) > 0


def assert_same_elements(actual, expected, where):
    """The result is well formed, and equals the reference once both are dense."""
    if isinstance(actual, torch.Tensor) and actual.layout is not torch.strided:
        rebuilt(actual, [x.contiguous() for x in arrays(actual)])
    assert_matches(densified(actual), densified(expected), where=where)


def assert_same_storage(actual, expected, where, entries=True):
    """Also eager's layout and, with `entries`, its very arrays."""
    assert_same_elements(actual, expected, where)
    if not isinstance(expected, torch.Tensor):
        return
    assert describe(actual) == describe(expected), where
    if entries and expected.layout is not torch.strided:
        assert_matches(arrays(actual), arrays(expected), where=where)


def describe(tensor):
    if tensor.layout is torch.strided:
        return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    # Eager calls any tensor of fewer than two entries coalesced.
    coalesced = tensor.is_sparse and (tensor.is_coalesced() or tensor._nnz() < 2)
    return tensor.layout, tensor.dense_dim(), arrays(tensor)[0].dtype, coalesced


def stored_softmax(tensor, mask, dim, function=torch.softmax):
    return function(tensor.masked_fill(~mask, -math.inf), dim).masked_fill(~mask, 0)


def reducing_mm(tensor, mask, other, reduce):
    terms, mask = tensor.unsqueeze(-1) * other, mask.unsqueeze(-1)
    if reduce == "mean":
        return terms.sum(1) / mask.sum(1).clamp(min=1)
    found = getattr(terms.where(mask, -math.inf if reduce == "amax" else math.inf), reduce)(1)
    return found.where(mask.any(1), 0)


_NAMES = {"torch": torch, "F": F, "stored_softmax": stored_softmax, "reducing_mm": reducing_mm}


def evaluate(expression, operands):
    return eval(expression, {**_NAMES, **operands})


def evaluate_densely(expression, operands):
    """`M` marks the entries that `S` stores."""
    dense = {name: densified(x).clone() for name, x in operands.items()}
    expression = re.sub(r"\.(to_sparse\w*|coalesce)\([^()]*(\([^()]*\))?\)", "", expression)
    return evaluate(expression, {**dense, "M": stored_mask(operands["S"])})


def compile_together(expressions, operands, weights=None, **options):
    """One program for all, since each compile has a fixed cost."""

    def function(operands):
        return [evaluate(expression, {**operands, **(weights or {})}) for expression in expressions]

    return ferrule.optimize(function, (operands,), **options)
