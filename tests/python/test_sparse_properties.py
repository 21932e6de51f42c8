"""Random operators on sparse tensors of random kinds, against the dense computation."""

import random

import pytest
import torch
from sparse_support import (
    LAYOUTS,
    SEEDS,
    Kind,
    assert_same_elements,
    compile_together,
    evaluate_densely,
    small,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

DTYPES = [torch.float32, torch.float32, torch.float64, torch.float16, torch.int32, torch.int64]
# `S` and `T` are sparse and `D` dense, all of one shape; `v` is as long as the last axis. {X} and
# {Y} are such sparse tensors or results, {a} and {b} are axes, and {p} is a permutation.
SAME_SHAPE = [
    *("(-{X})", "{X}.abs()", "{X}.relu()", "({X} * 2)", "{X}.clamp(-1, 2)", "{X}.clone()"),
    *("({X} + {Y})", "({X} - {Y})", "({X} * {Y})", "torch.minimum({X}, {Y})", "({X} * D)"),
    *("({X} * v)", "{X}.clone().mul_(D)", "{X}.to_sparse()", "{X}.to_sparse().coalesce()"),
    *("{X}.transpose({a}, {b}).abs().transpose({a}, {b})", "torch.where({X} > 0, {Y}, 0)"),
]
LAST = [
    *("{X}", "{X}.to_dense()", "(D - {X})", "({X} != {Y})", "{X}.permute({p})", "({X} != 0)"),
    *("{X}.sum()", "{X}.sum({a})", "{X}.sum(list({{{a}, {b}}}), keepdim=True)", "{X}.amax({a})"),
    *("{X}.amin(list({{{a}, {b}}}))", "{X}.double().mean({a}, keepdim=True)", "{X}.any({a})"),
    *("{X}.count_nonzero({a})", "torch.linalg.vector_norm({X}.double(), dim={a})"),
    *("({X} @ v)", "({X} @ D.mT)", "(D.mT @ {X})", "({X}.mT @ {Y})", "({X} * (D @ D.mT @ D))"),
    *("F.linear({X}, D.flatten(0, -2))", "torch.einsum('{all},{all}->{some}', {X}, D)"),
    *("torch.einsum('{all},{all}->{some}', {X}, {Y})", "torch.einsum('{all}->{some}', {X})"),
    *("torch.einsum('{all},z->{some}z', {X}, v)", "({X} * {Y}.sum({a}, keepdim=True))"),
    *("{X}.select({a}, -1)", "{X}.narrow({a}, 1, 1)", "{X}.unsqueeze({a})"),
    *("{X}.index_select({a}, torch.tensor([1, 0, 1]))", "torch.cat([{X}, {Y}], {a})"),
    "torch.sparse.softmax(S.double(), {a}) | stored_softmax(S.double(), M, {a})",
    "D.sparse_mask(S if S.layout != torch.sparse_coo else S.coalesce()) | D * M",
]


def random_kind(rng, rank):
    dense = rng.randint(0, rank - 2)
    index_dtype = rng.choice([torch.int32, torch.int64])
    block = rng.choice([(2, 2), (1, 2), (2, 1)])
    return Kind(rng.choice(LAYOUTS), rank - 2 - dense, dense, index_dtype, block)


def fill(rng, template, rank, depth):
    letters = "ijkl"[:rank]
    tensors = [
        fill(rng, rng.choice(SAME_SHAPE), rank, depth - 1) if depth and rng.random() < 0.4 else name
        for name in rng.sample("ST", 2)
    ]
    return template.format(
        X=tensors[0],
        Y=tensors[1],
        a=rng.randrange(rank),
        b=rng.randrange(rank),
        p=rng.sample(range(rank), rank),
        all=letters,
        some="".join(rng.sample(letters, rng.randint(0, rank))),
    )


@pytest.mark.parametrize("seed", range(SEEDS or 6))
def test_random_operators(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, dtype = rng.choice([2, 2, 3, 3, 4]), rng.choice(DTYPES)
    sizes = [
        rng.choice([2, 4, 6] if rank < 4 else [2, 4]) * (1 + (seed % 4 == 3)) for _ in range(rank)
    ]
    kinds = {name: random_kind(rng, rank) for name in "ST"}
    templates = rng.sample(LAST, 4) + rng.sample(SAME_SHAPE, 1)
    cases = [fill(rng, template, rank, 1).split(" | ") for template in templates]

    def operands(sizes, counts):
        pairs = zip(kinds.items(), counts, strict=True)
        sparse = {name: kind.make(sizes, count, dtype) for (name, kind), count in pairs}
        return {**sparse, "D": small(sizes, dtype), "v": small(sizes[-1:], dtype)}

    example = operands(sizes, (3, 2))
    weights = {"T": example.pop("T")} if seed % 4 == 1 else {}
    varies = seed % 4 == 3
    expressions = [case[0] for case in cases]
    fast = compile_together(expressions, example, weights, dynamic_shapes=varies or None)
    for counts in (3, 2), (0, 0), (1, 1), (0, 5), (9, 1), (11, 14), (300, 300):
        given = {**operands(sizes, counts), **weights}
        results = fast({name: given[name] for name in example})
        for case, actual in zip(cases, results, strict=True):
            where = f"{case[0]} for {kinds}, {sizes}, {dtype}, {counts}"
            assert_same_elements(actual, evaluate_densely(case[-1], given), where)
        if varies:
            sizes = [rng.choice([4, 6, 8]) for _ in sizes]
