"""Sparse tensors as arguments, weights and results, and in the tools."""

import pytest
import torch
from support import assert_matches, via_backend
from torch import nn
from torch.export import Dim

import ferrule
from ferrule._sparse.form import Form, arrays_of, build

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
BSR, BSC = torch.sparse_bsr, torch.sparse_bsc
every_layout = pytest.mark.parametrize("layout", [COO, CSR, CSC, BSR, BSC], ids=str)


def matrix(layout, count=5, rows=6, columns=8):
    """It has `count` entries, which are blocks of 2x2 if the layout is blocked."""
    side = 2 if layout in (BSR, BSC) else 1
    places = torch.randperm(rows * columns // side**2).view(rows // side, -1) < count
    mask = places.repeat_interleave(side, 0).repeat_interleave(side, 1)
    dense = mask * (torch.rand(rows, columns) + 1)
    return dense.to_sparse(layout=layout, blocksize=(2, 2) if side == 2 else None)


def with_arrays(tensor, change, sizes=None):
    return build(Form.of(tensor), sizes or tensor.shape, change(*arrays_of(tensor)))


def narrow(tensor):
    return with_arrays(tensor, lambda *x: [x[0].int(), x[1].int(), x[2]])


def addresses(tensor):
    return [array.data_ptr() for array in arrays_of(tensor)]


def assert_same(actual, expected):
    assert Form.of(actual) == Form.of(expected) and actual.shape == expected.shape
    assert_matches(arrays_of(actual), arrays_of(expected))


def product(s, x):
    return s @ x


X = torch.arange(24.0).view(8, 3)


@every_layout
@pytest.mark.parametrize("example_count", [0, 5])
def test_one_program_serves_every_number_of_entries(layout, example_count, captures):
    fast = ferrule.optimize(lambda s, x: (s @ x, s * 2), (matrix(layout, example_count), X))
    for count in (0, 1, 2, 12, 7):
        s = matrix(layout, count)
        result, doubled = fast(s, X)
        assert_matches(result, s.to_dense() @ X)
        assert_same(doubled, with_arrays(s, lambda *x: [*x[:-1], x[-1] * 2]))
    assert len(captures) == 1


@pytest.mark.parametrize("example_count", [1, 5])
def test_a_model_that_sees_the_count_is_right_at_0_and_1(example_count, captures):
    def model(s):
        return s.values()[:, None].squeeze(0) * s._nnz(), len(s.values()) + 1

    fast = ferrule.optimize(model, (matrix(CSR, example_count),))
    for count in (0, 1, 2, 9, 5):
        s = matrix(CSR, count)
        assert_matches(fast(s), model(s))
    assert len(captures) == 3 and "len" not in globals()


def uncoalesced(count):
    """Torch calls it coalesced all the same if it has fewer than two entries."""
    return torch.sparse_coo_tensor(torch.randint(3, (2, count)), torch.rand(count), (6, 8))


@pytest.mark.parametrize(
    ("model", "programs"),
    [
        (lambda s: (s @ X, s * 2), 1),
        (lambda s: (s @ X + s.is_coalesced(), s * 2), 2),
    ],
    ids=["unseen", "seen"],
)
def test_an_uncoalesced_example_serves_short_tensors(model, programs, captures):
    fast = ferrule.optimize(model, (uncoalesced(5),))
    for s in map(uncoalesced, (0, 1, 2, 30)):
        actual, expected = fast(s), model(s)
        assert_matches(actual[0], expected[0])
        assert_same(actual[1], expected[1])
    assert len(captures) == programs


@every_layout
def test_arrays_cross_uncopied(layout):
    s = matrix(layout)
    fast = ferrule.optimize(lambda batch: (batch["s"][0], batch["s"][0].detach()), ({"s": [s]},))
    same, alias = fast({"s": [s]})
    assert same is s and alias is not s and addresses(alias) == addresses(s)


def test_results_share_arrays_as_in_eager():
    def model(s, x):
        made = torch.sparse_csr_tensor(s.crow_indices(), s.col_indices(), s.values() + x, s.shape)
        return made, made, made.t(), made.values()

    s, x = matrix(CSR), torch.ones(())
    made, again, turned, values = ferrule.optimize(model, (s, x))(s, x)
    assert_same(made, model(s, x)[0])
    assert made is again and addresses(made) == addresses(turned)
    assert addresses(made) == [*addresses(s)[:2], values.data_ptr()]


def test_batch_and_dense_axes_and_duplicates():
    batched = torch.stack([matrix(CSR).to_dense() for _ in range(3)])[..., None] * torch.rand(2)
    repeated = torch.sparse_coo_tensor([[2, 0, 2]], torch.rand(3, 4), (3, 4))
    args = narrow(batched.to_sparse_csc(dense_dim=1)), repeated
    fast = ferrule.optimize(lambda a, b: (a.to_dense(), b.to_dense(), a.clone(), b.clone()), args)
    results = fast(*args)
    assert_matches(results[:2], (batched, repeated.to_dense()))
    assert_same(results[2], args[0])
    assert_same(results[3], repeated)


def test_another_form_is_captured_again(captures):
    coo, csr = matrix(COO), matrix(CSR)
    wide_blocks = matrix(BSR).to_dense().to_sparse_bsr((2, 4))
    twice = torch.sparse_coo_tensor(coo.indices().repeat(1, 2), coo.values().repeat(2), coo.shape)
    by_columns = with_arrays(coo, lambda i, v: [i.t().contiguous().t(), v])
    gaps = with_arrays(csr, lambda p, c, v: [p, c, v.repeat_interleave(2)[::2]])
    forms = [csr, narrow(csr), gaps, coo, twice, by_columns, matrix(BSR), wide_blocks]
    fast = ferrule.optimize(product, (csr, X))
    for s in forms * 2:
        assert_matches(fast(s, X), s.to_dense() @ X)
    assert len(captures) == len(forms)


N, M = Dim("n"), Dim("m")


@pytest.mark.parametrize(
    ("layout", "spec"),
    [
        (COO, True),
        (CSR, {"s": (N, M), "x": {0: M}}),
        (CSC, ({0: Dim.AUTO, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC})),
        (BSR, {"s": {0: 2 * N, -1: 2 * M}, "x": {0: 2 * M}}),
    ],
    ids=["true", "named", "hints", "derived"],
)
def test_marked_sizes_vary(layout, spec, captures):
    fast = ferrule.optimize(lambda s, x: (s @ x, -s), (matrix(layout), X), dynamic_shapes=spec)
    for count, rows, columns in [(0, 4, 4), (9, 40, 6), (30, 12, 50)]:
        s, x = matrix(layout, count, rows, columns), torch.randn(columns, 3)
        result, negated = fast(s, x)
        assert_matches((result, negated.to_dense()), (s.to_dense() @ x, -s.to_dense()))
    assert len(captures) == 1
    with pytest.raises(ferrule.Error, match=r"argument '[sx]'"):
        fast(matrix(layout, 3, 6, 10), X)


def test_a_million_squared_is_never_dense():
    size = 10**6
    s = torch.sparse_coo_tensor(torch.randint(size, (2, 50)), torch.rand(50), (size, size))
    s, x = s.to_sparse_csr(), torch.rand(size)

    def model(s, x):
        return s @ x, s * 2

    result, doubled = ferrule.optimize(model, (s, x))(s, x)
    assert_matches(result, s @ x)
    assert_same(doubled, s * 2)
    ferrule.verify(model, (s, x))


@pytest.mark.parametrize(
    ("s", "x", "message"),
    [
        (matrix(CSR).to_dense(), X, "'s' has layout torch.strided, but must be sparse"),
        (matrix(CSR), X.to_sparse(), "'x' has layout torch.sparse_coo, but must be dense"),
        (matrix(CSR, 5, 6, 10), X, r"'s' must have shape \[6, 8\], but got \[6, 10\]"),
        (matrix(CSR).double(), X, "'s' must have dtype torch.float32"),
        (matrix(CSR).to_dense().to_sparse(1), X, r"'s' must have dense_dim\(\) 0, but got 1"),
        (matrix(CSR).to("meta"), X, "'s' is on device meta"),
        (matrix(CSR).cfloat(), X, "'s' is a complex sparse tensor"),
        (None, X, "'s' must be a tensor"),
    ],
    ids=["dense", "sparse", "shape", "dtype", "hybrid", "meta", "complex", "none"],
)
def test_a_wrong_argument_is_named(s, x, message, spmm):
    with pytest.raises(ferrule.Error, match=message):
        spmm(s, x)


@pytest.fixture(scope="module")
def spmm():
    return ferrule.optimize(product, (matrix(CSR), X))


def test_a_layout_that_the_model_cannot_take_is_named():
    fast = ferrule.optimize(lambda s: s.crow_indices() + 1, (matrix(CSR),))
    with pytest.raises(ferrule.Error, match=r"'s' has layout torch.sparse_coo.*had layout .*_csr"):
        fast(matrix(COO))


def test_unsupported_examples_are_refused():
    for s, reason in [(matrix(COO).cfloat(), "complex"), (matrix(COO).to("meta"), "device meta")]:
        with pytest.raises(ferrule.UnsupportedError, match=f"argument 's' is .*{reason}"):
            ferrule.optimize(product, (s, X))
        with pytest.raises(ferrule.UnsupportedError, match=f"the model holds is .*{reason}"):
            ferrule.optimize(lambda x, s=s: s @ x, (X,))


def changed(array, position, value):
    array = array.clone()
    array[..., position] = value
    return array


BAD_INDICES = [
    lambda *x: [*x[:-2], changed(x[-2], -1, 10**9), x[-1]],
    lambda *x: [*x[:-2], changed(x[-2], 0, -1), x[-1]],
]
BAD_POSITIONS = [
    lambda p, c, v: [changed(p, 1, 10**9), c, v],
    lambda p, c, v: [changed(p, 0, 1), c, v],
    lambda p, c, v: [changed(p, -1, len(c) + 1), c, v],
]
BAD_SIZES = [lambda p, c, v: [p[:-1], c, v], lambda p, c, v: [p.repeat(2), c, v]]


@every_layout
def test_malformed_arguments_are_reported(layout, spmm):
    good = matrix(layout)
    for fault in BAD_INDICES + (BAD_POSITIONS + BAD_SIZES) * (layout != COO):
        with pytest.raises(ferrule.Error, match="argument 's' is a malformed sparse tensor"):
            spmm(with_arrays(good, fault), X)
    assert_matches(spmm(good, X), good.to_dense() @ X)


def test_a_product_in_a_branch_does_not_stand_for_the_check():
    def model(s, x):
        return torch.cond(x.sum() < 0, lambda: s @ x, lambda: x[:6] * 2, ()), -s

    fast = ferrule.optimize(model, (matrix(CSR), X))
    with pytest.raises(ferrule.Error, match="argument 's' is a malformed"):
        fast(with_arrays(matrix(CSR), BAD_INDICES[0]), X)


class Mean(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, s):
        return s @ X / self.count(s)


def test_an_export_that_has_read_the_count_is_refused():
    s, other = matrix(CSR), matrix(CSR, 9)
    fast = ferrule.optimize(torch.export.export(Mean(len), (s,), strict=False), (s,))
    assert_matches(fast(other), Mean(len)(other))
    for count in (lambda s: s._nnz(), lambda s: s.values().numel()):
        with pytest.raises(ferrule.Error, match="fixes at 0; pass the model itself"):
            ferrule.optimize(torch.export.export(Mean(count), (s,), strict=False), (s,))


def test_malformed_examples_and_weights_never_reach_eager():
    short, outside = (with_arrays(matrix(CSR), x[0]) for x in (BAD_SIZES, BAD_INDICES))
    with pytest.raises(ferrule.Error, match=r"'s' is a malformed.*do not fit its shape \[6, 8\]"):
        ferrule.optimize(product, (short, X), fallback=True)
    with pytest.raises(ferrule.Error, match=r"'s' is a malformed.*do not divide its shape"):
        ferrule.optimize(product, (with_arrays(matrix(BSR), lambda *x: x, (7, 8)), X))
    with pytest.raises(ferrule.Error, match="'s' is a malformed"):
        ferrule.verify(product, (outside, X))
    for s in (short, outside):
        with pytest.raises(ferrule.Error, match="is a malformed"):
            ferrule.optimize(lambda x, s=s: s @ x, (X,), fallback=True)(X)


GLOBAL = matrix(CSC)


class Holder(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.parameter = nn.Parameter(matrix(COO))
        self.register_buffer("buffer", matrix(BSR))
        self.others = [other]

    def forward(self, x):
        return self.parameter @ x + self.buffer @ x + self.others[0] @ x, self.buffer


def test_weights_are_copied_once():
    holder, closed = Holder(narrow(matrix(CSR))), matrix(CSR)

    def model(x):
        return holder(x), GLOBAL @ x + closed @ x

    (first, buffer), second = model(X)
    buffer = buffer.clone()
    fast = ferrule.optimize(model, (X,))
    for tensor in (holder.parameter, holder.buffer, *holder.others, closed, GLOBAL):
        arrays_of(tensor.detach())[-1].add_(1)
    for x in (X, X.t().contiguous().t()):
        results = fast(x)
        assert_matches((results[0][0], results[1]), (first, second))
        assert_same(results[0][1], buffer)
        results[0][1].values().zero_()


class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", matrix(CSR))

    def forward(self, s):
        self.state.values().mul_(0.5)
        return s.mul_(3)


def test_writes_to_values_reach_arguments_and_buffers():
    model, s = Decay(), matrix(COO)
    fast, expected = ferrule.optimize(model, (s,)), s * 9
    assert fast(fast(s)) is s and s._version > 0
    assert_same(s, expected)
    assert_same(fast.state, model.state * 0.25)
    ferrule.verify(model, (s,))


def test_writes_that_cannot_be_made_are_refused():
    s = matrix(COO)
    with pytest.raises(ferrule.UnsupportedError, match="which entries"):
        ferrule.optimize(lambda a, b: a.add_(b), (s, matrix(COO)))
    fast = ferrule.optimize(lambda a, b: (a.mul_(2), b * 1), (s, matrix(COO)))
    with pytest.raises(ferrule.Error, match=r"'a.values\(\)' is written to, but overlaps"):
        fast(s, s)


@pytest.mark.parametrize("layout", [COO, CSR], ids=str)
def test_a_backward_pass_raises(layout):
    s = matrix(layout).requires_grad_()
    result, doubled = ferrule.optimize(lambda s, x: (s @ x, s * 2), (s, X))(s, X)
    assert_matches(result, s.detach().to_dense() @ X)
    for loss in (result.sum(), doubled.values().sum()):
        with pytest.raises(ferrule.Error, match="is for inference"):
            loss.backward()


def test_fallback_runs_the_model_in_eager():
    def model(s, x):
        return torch.linalg.svdvals(s @ x), s * 2

    with pytest.warns(UserWarning, match="whole graph in PyTorch"):
        fast = ferrule.optimize(model, (matrix(CSR), X), fallback=True)
    s = matrix(CSR, 9)
    assert_matches(fast(s, X)[0], model(s, X)[0])


def test_torch_compile_leaves_sparse_operators_to_eager():
    holder, s = Holder(matrix(CSR)), matrix(CSR)

    def model(s, x):
        return (s @ x.sin()).relu() + holder(x.cos())[0]

    with torch.no_grad():
        assert_matches(via_backend(model, freeze=True)(s, X), model(s, X))


def has_diagonal(s):
    return (s.indices()[0] == s.indices()[1]).any()


def test_python_may_branch_on_a_sparse_tensor(captures):
    def model(s, x):
        for _ in range(5):
            x = x + 1 if has_diagonal(s) else x.sin()
        return s @ x if s.values().sum() > 0 else -(s @ x)

    fast = ferrule.optimize(model, (matrix(COO), X))
    for offset in (0, 1):
        for sign in (1, -1):
            s = (sign * torch.eye(6, 8).roll(offset, 1)).to_sparse()
            assert_matches(fast(s, X), model(s, X))
    assert len(captures) == 1


def iterates(s, x):
    while (s @ x).sum() > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (iterates, "more than 3 conditions"),
        (lambda s, x: x if has_diagonal(s) else -x, "shares memory with an argument"),
        (lambda s, x: x.add_(1) * 2 if has_diagonal(s) else -x, "writes to a tensor from outside"),
        (lambda s, x: x + 1 if s.values().sum() > torch.rand(()) else -x, "a tensor's values"),
        (lambda s, x: s @ x if x.sum() > 0 else -x, "a tensor's values"),
    ],
    ids=["loop", "alias", "write", "random", "dense"],
)
def test_other_branches_are_refused(model, reason):
    with pytest.raises(ferrule.UnsupportedError, match=reason):
        ferrule.optimize(model, (matrix(COO), X))


def test_explain_shows_each_layout(capsys, tmp_path):
    def model(s):
        turned = s.t()
        return turned * 2

    ferrule.explain(model, (matrix(BSR),), html=tmp_path / "page.html")
    text = capsys.readouterr().out
    by_rows = "{dense 0 / 2, compressed 1 / 2, dense 0, dense 1}"
    by_columns = "{dense 1 / 2, compressed 0 / 2, dense 0, dense 1}"
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert f"argument 's' f32[6, 8] BSR {by_rows} 5" in rows
    assert any(f"f32[8, 6] BSC {by_columns} 5" in x and x.endswith("turned = s.t()") for x in rows)
    assert by_columns in (tmp_path / "page.html").read_text()


@every_layout
def test_verify_finds_the_entry_and_the_operator(layout):
    def model(s, x):
        return s * x.cos().sum()

    dense = torch.zeros(6, 8)
    dense[3, 4] = 1
    s = dense.to_sparse(layout=layout, blocksize=(2, 2) if layout in (BSR, BSC) else None)
    ferrule.verify(model, (s, X))
    ferrule.register_lowering(torch.ops.aten.cos)(lambda x: x)
    with pytest.raises(ferrule.Error, match=r"(?s)result: 1 of .* at \[3, 4\].*aten.cos .*s \* x"):
        ferrule.verify(model, (s, X))
