"""Operators on sparse tensors, against eager where it has them and else the dense computation."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from sparse_cases import CASES
from sparse_support import (
    LAYOUTS,
    SEEDS,
    Kind,
    arrays,
    assert_same_elements,
    assert_same_storage,
    compile_together,
    densified,
    evaluate,
    evaluate_densely,
    rebuilt,
    small,
    stored_mask,
    stored_softmax,
)
from support import assert_matches

import ferrule

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def operands(layout, counts=(17, 11), other=None):
    return {
        "S": Kind(layout).make([6, 6], counts[0] if layout[0] != "b" else counts[0] % 7),
        "T": Kind(other or layout).make([6, 6], counts[1] if layout[0] != "b" else counts[1] % 7),
        "D": small([6, 6]),
        "B": small([2, 6, 6]),
        "v": small([6]),
    }


def copies(given):
    return {name: x.clone() for name, x in given.items()}


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operators(layout, family, captures):
    cases, place = CASES[family], LAYOUTS.index(layout)
    if not SEEDS:  # each case once for the layouts that eager knows best, and some for the others
        cases = cases[place :: 3 if place < 3 else 12]
    given = operands(layout)
    fast = compile_together([case[0] for case in cases], given)
    for (expression, dense, entries), actual in zip(cases, fast(given), strict=True):
        try:
            expected = evaluate(expression, copies(given))
        except (RuntimeError, NotImplementedError):
            assert_same_elements(actual, evaluate_densely(dense, given), expression)
        else:
            assert_same_storage(actual, expected, expression, entries)
    for counts in (0, 0), (1, 0), (0, 1), (1, 1), (2, 36):
        given = operands(layout, counts)
        for (expression, dense, _), actual in zip(cases, fast(given), strict=True):
            assert_same_elements(actual, evaluate_densely(dense, given), f"{expression} {counts}")
    assert len(captures) == 1


def check(function, *args, entries=True):
    """For a function that eager can run. Writes to the arguments are compared too."""
    mine, eagers = [[x.clone() for x in args] for _ in range(2)]
    fast = ferrule.optimize(function, args)
    results = zip([*fast(*mine), *mine], [*function(*eagers), *eagers], strict=True)
    for position, (actual, expected) in enumerate(results):
        assert_same_storage(actual, expected, f"result {position}", entries)
    return fast


@pytest.mark.parametrize("layout", LAYOUTS)
def test_python_sees_what_it_would_in_eager(layout):
    questions = """
        S.layout; S.is_sparse; S.is_sparse_csr; S.sparse_dim(); S.dense_dim(); S.is_coalesced()
        S._nnz(); S.shape; S.numel(); S.dtype; S.device; len(S); isinstance(S, torch.Tensor)
        S.values().shape; S._values().shape; S.indices().shape; S._indices().shape
        S.crow_indices().dtype; S.col_indices().shape; S.ccol_indices().shape; S.row_indices().shape
        S.coalesce().is_coalesced(); S.is_contiguous(); S.stride(); S.t().layout; S.data.layout
        S.to(S.dtype) is S; S.to_sparse() is S; torch.result_type(S, 1j); S.requires_grad
    """.strip().replace("\n", ";")

    def ask(tensor):
        answers = {}
        for question in questions.split(";"):
            with contextlib.suppress(RuntimeError, NotImplementedError):
                answer = evaluate(question.strip(), {"S": tensor})
                answers[question] = list(answer) if isinstance(answer, torch.Size) else answer
        return answers

    tensor = Kind(layout, dense=1).make([4, 6, 2], 3)
    assert ferrule.optimize(ask, (tensor,))(tensor) == ask(tensor)


def test_tensors_are_built_from_arrays():
    def build(indices, positions, columns, values):
        blocks = values.reshape(-1, 1, 1).expand(-1, 2, 1)
        return (
            torch.sparse_coo_tensor(indices, values),
            torch.sparse_coo_tensor(indices.int(), values, (5, 9), dtype=torch.float64).coalesce(),
            torch.sparse_coo_tensor([[2, 0]], [[1.0, 2.0], [3.0, 4.0]]),
            torch.sparse_coo_tensor(size=(2, 3)),
            torch.sparse_csr_tensor(positions, columns, values),
            torch.sparse_csc_tensor(
                ccol_indices=positions, row_indices=columns, values=values, size=(7, 3)
            ),
            torch.sparse_bsr_tensor(positions, columns, blocks.contiguous()),
            torch.sparse_compressed_tensor(
                positions.long(), columns.long(), values, (3, 7), layout=torch.sparse_csr
            ).to_dense(),
            torch.zeros(2, 3, layout=torch.sparse_csr),
        )

    indices = torch.tensor([[1, 0, 1, 3], [2, 0, 2, 4]])
    positions, columns = torch.tensor([0, 1, 1, 4]).int(), torch.tensor([2, 0, 1, 5]).int()
    args = (indices, positions, columns, torch.randn(4))
    fast = check(build, *args)
    args = (indices + 1, positions, columns + 1, torch.randn(4))
    for actual, expected in zip(fast(*args), build(*args), strict=True):
        assert_same_storage(actual, expected, "other indices")
    with pytest.raises(ferrule.Error, match=r"tensor built at test_sparse_operators.py:\d+"):
        fast(indices + 2, *args[1:])


def test_writes_reach_the_tensors_that_share_the_values():
    def write(coo, csr, values):
        turned, copy, listed = csr.t(), coo.t(), csr.to_sparse()
        csr.mul_(2)
        coo.neg_()
        turned.values().add_(1)
        built = torch.sparse_coo_tensor(coo.indices(), values, coo.shape)
        built._values().sub_(3)
        return turned, copy, listed, built, csr @ coo.to_dense(), coo.relu_()

    check(write, Kind("coo").make([4, 4], 5), Kind("csr").make([4, 4], 6), small([5]))


def test_an_index_out_of_range_is_reported():
    tensor = Kind("coo").make([4, 4], 5)
    fast = ferrule.optimize(torch.index_select, (tensor, 0, torch.tensor([1, 2])))
    with pytest.raises(ferrule.Error, match="out of range"):
        fast(tensor, 0, torch.tensor([1, 4]))


def test_changed_indices_are_checked():
    def shift(dense, step):
        tensor = dense.to_sparse()
        before = tensor * 2
        tensor._indices()[1].add_(step)
        return ((tensor + before).to_dense(),)

    fast = check(shift, F.pad(torch.eye(3), (0, 1)), torch.tensor(1))
    with pytest.raises(ferrule.Error, match="whose indices the model has changed"):
        fast(F.pad(torch.eye(3), (0, 1)), torch.tensor(2))


def test_the_number_of_entries_follows_the_data():
    def count(a, b):
        total = a + b
        return total._nnz(), torch.ones(total._nnz()), (a * b).values().numel(), a._nnz() * 2

    fast = ferrule.optimize(count, (Kind("coo").make([4, 5], 7), Kind("coo").make([4, 5], 9)))
    for counts in (7, 9), (0, 0), (1, 0), (20, 3):
        args = [Kind("coo").make([4, 5], n) for n in counts]
        assert_matches(fast(*args), count(*args))


def test_an_unused_result_is_not_computed(captures):
    ferrule.optimize(lambda a: (a @ a, a.sum())[1], (Kind("csr").make([4, 4], 5),))
    assert "ferrule.contract" not in captures[0]


@pytest.mark.parametrize(("layout", "other"), [("csc", "bsr"), ("bsr", "coo")])
def test_unstored_zeros_annihilate(layout, other):
    given = operands(layout, (9, 9), other)
    given["S"] = rebuilt(given["S"], [*arrays(given["S"])[:-1], given["S"].values() * 0 + math.inf])
    given["T"] = rebuilt(given["T"], [*arrays(given["T"])[:-1], given["T"].values() * 0 + 1])
    given["D"].fill_(math.inf)
    stored, ones = densified(given["S"]) != 0, densified(given["T"])
    wanted = {
        "S * T": stored * ones,
        "T * D": ones,
        "T / 0": ones,
        "torch.add(T, T.t(), alpha=1e999).t() * T": ones,
        "T @ D": ones @ torch.ones(6, 6),
        "S @ T": stored.float() @ ones,
    }
    results = compile_together(list(wanted), given)(given)
    for (expression, reached), actual in zip(wanted.items(), results, strict=True):
        assert_same_elements(actual, torch.where(reached > 0, math.inf, 0.0), expression)


def test_memory_grows_with_the_entries():
    def work(S, A):
        weights = torch.sparse.softmax((S * (A @ A.T)).to_sparse(), 1)
        return (S + S.t()).relu() @ A, (weights @ S).to_sparse_bsr((2, 2)), S.amax(0), S[1:]

    size = 300_000  # a dense matrix of it would take 360 GB
    places = torch.tensor([0, 5, 6, size - 1])
    corner, A = Kind("coo").make([4, 4], 9), small([size, 2])
    S = torch.sparse_coo_tensor(places[corner.indices()], corner.values(), [size, size])
    S = S.to_sparse_csr()
    summed, product, largest, rest = ferrule.optimize(work, (S, A))(S, A)
    dense, A = corner.to_dense(), A[places]
    assert_matches(summed[places], (dense + dense.T).relu() @ A)
    product = product.to_sparse().index_select(0, places).index_select(1, places).to_dense()
    assert_matches(product, stored_softmax(dense * (A @ A.T), stored_mask(corner), 1) @ dense)
    assert_matches(largest[places], dense.amax(0).relu())
    assert rest._nnz() == 9 - corner[0]._nnz()


def test_a_factor_of_zero_treats_nan_as_eager_does():
    def scale(tensor, dense, start):
        return (
            torch.addmm(start, tensor, dense, beta=0),
            torch.sparse.sampled_addmm(tensor * math.nan, dense, dense, beta=0),
        )

    check(scale, Kind("csr").make([4, 4], 5), small([4, 4]), torch.full([4, 4], math.nan))


def test_unsorted_columns_from_eagers_product_are_accepted():
    given = operands("csr")
    positions, columns, values = arrays(given["S"])
    backwards = (torch.repeat_interleave(positions.diff()) * 6 - columns).argsort()
    given["S"] = rebuilt(given["S"], [positions, columns[backwards], values[backwards]], False)
    cases = [
        *("S + T", "S * T", "S @ T", "S[:, 1:4]", "S.to_sparse_csc()", "S.amax(0)", "S.t()[:, 1]"),
        *("S.to_sparse() + T", "S.to_sparse()[1:]", "S.to_sparse().to_sparse_csr() @ v"),
        "T.to_sparse().sparse_mask(S) | T * M",
        "torch.sparse.softmax(S.to_sparse(), 1) @ D | stored_softmax(S, M, 1) @ D",
    ]
    cases = [case.split(" | ") for case in cases]
    results = compile_together([case[0] for case in cases], given)(given)
    for case, actual in zip(cases, results, strict=True):
        assert_same_elements(actual, evaluate_densely(case[-1], given), case[0])


def test_a_list_of_a_matrix_has_indices_of_its_own():
    def shift(matrix, other):
        first, second = matrix.to_sparse(), other.to_sparse()
        matrix.col_indices().add_(1)
        second._indices()[1].add_(1)
        return first.to_dense(), second.to_dense(), matrix.to_dense(), other.to_dense()

    check(shift, *(F.pad(small([3, 3]), (0, 1)).to_sparse_csr() for _ in range(2)))


def test_a_sum_or_product_in_place_leaves_the_old_values_of_a_list():
    def scale(indices, values):
        built = torch.sparse_coo_tensor(indices, values, (4, 4), is_coalesced=True)
        before = built.mul_(2)._values()
        return built.mul_(3).to_dense(), before

    check(scale, *arrays(Kind("coo").make([4, 4], 5)))


def test_autocast_reaches_the_products_that_it_does_in_eager():
    def multiply(a, x):
        square = torch.sparse.mm(a, a).to_dense()
        return torch.sparse.mm(a, x @ x), torch.sparse.addmm(x, a, x), a.mv(x[0]), square

    with torch.autocast("cpu", torch.bfloat16):
        check(multiply, Kind("coo").make([4, 4], 5), small([4, 4]))


def test_branches_and_loops_use_sparse_tensors_from_outside():
    def iterate(tensor, x):
        def body(step, x):
            return step + 1, (tensor + tensor.t().to_sparse_csr()) @ x

        _, x = torch.while_loop(lambda step, x: step < 2, body, (torch.tensor(0), x))
        return torch.cond(x.sum() > 0, lambda x: tensor.relu() @ x, lambda x: x @ tensor, (x,))

    tensor, x = Kind("csr").make([5, 5], 9), small([5])
    fast, dense = ferrule.optimize(iterate, (tensor, x)), tensor.to_dense()
    for start in x, -x:
        y = torch.linalg.matrix_power(dense + dense.T, 2) @ start
        assert_matches(fast(tensor, start), dense.relu() @ y if y.sum() > 0 else y @ dense)


@torch.library.custom_op("ferrule_tests::sparse_twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda S, D: S.exp(), r"aten.exp .*py:\d+ .*does not keep zero.*to_dense\(\)"),
        (lambda S, D: S + 1, "does not keep zero"),
        (lambda S, D: S + D[0], "does not keep zero"),
        (lambda S, D: S.clamp(min=1), "does not keep zero"),
        (lambda S, D: S == S, "does not keep zero"),
        (lambda S, D: S**-1, "does not keep zero"),
        (lambda S, D: torch.maximum(S, D), "does not keep zero"),
        (lambda S, D: torch.where(S > 0, S, D), "does not keep zero"),
        (lambda S, D: S * 1j, "complex"),
        (lambda S, D: D / S, "divisor is sparse"),
        (lambda S, D: S.softmax(1), "torch.sparse.softmax"),
        (lambda S, D: S.cumsum(0), "aten.cumsum .*not supported for sparse tensors"),
        (lambda S, D: S.reshape(-1), "aten.reshape .*not supported for sparse tensors"),
        (lambda S, D: F.layer_norm(S, [6]), "aten.layer_norm .*not supported for sparse tensors"),
        (lambda S, D: S.tolist(), "sparse"),
        (lambda S, D: twice(S), "sparse_twice .*not supported for sparse tensors"),
        (lambda S, D: torch.mm(S, D, out=D.clone()), "`out` is not supported"),
        (lambda S, D: S.add_(D.to_sparse_csr()), "write to a clone"),
        (lambda S, D: torch.cond(D.sum() > 0, lambda: -S, lambda: S * 2, ()), "cannot carry"),
        (lambda S, D: S[1].mul_(2), "through a slice of a sparse tensor"),
        (lambda S, D: (S[1:], S.neg_()), "through a slice of a sparse tensor"),
        (lambda S, D: S[1:].add_(S[:5]), "stored in a view"),
        (lambda S, D: S.t().add_(S), "stored in a view"),
        (lambda S, D: (X := S * 2, X[1:], X.zero_()), "a tensor that has slices"),
        (lambda S, D: S.__setitem__((1, 2), 5), "Cannot assign"),
        (lambda S, D: S @ D[:1], "cannot be multiplied"),
        (lambda S, D: S @ D.double(), "float32 and torch.float64"),
        (lambda S, D: torch.mm(S, D[0]), "1 dimensions, not 2"),
        (lambda S, D: S * D[:2], "cannot be broadcast"),
        (lambda S, D: D[0].sparse_mask(S), "one size"),
        (lambda S, D: S.sum(2), "out of range"),
        (lambda S, D: S[6], "out of"),
        (lambda S, D: S.to_sparse_bsr((4, 4)), "do not divide"),
        (lambda S, D: torch.einsum("ij,j->k", S, D[0]), "no operand has"),
        (lambda S, D: torch.sparse_coo_tensor([[0, 1]], D[0]), "do not agree"),
    ],
)
def test_refusals(function, message):
    ferrule.register_lowering(twice)(lambda x: x + x)
    with pytest.raises(ferrule.UnsupportedError, match=message):
        ferrule.optimize(function, (Kind("csr").make([6, 6], 9), small([6, 6])))


def test_a_product_of_vast_lists_takes_memory_only_for_their_entries():
    size, step = 10**9, 10**8
    a, b = (Kind("coo").make([6, 6], count).coalesce() for count in (17, 11))

    def spread(x):
        return torch.sparse_coo_tensor(x.indices() * step, x.values(), (size, size))

    actual = ferrule.optimize(torch.mm, (spread(a), spread(b)))(spread(a), spread(b)).coalesce()
    shrunk = torch.sparse_coo_tensor(actual.indices() // step, actual.values(), (6, 6))
    assert_matches(shrunk.to_dense(), a.to_dense() @ b.to_dense())
