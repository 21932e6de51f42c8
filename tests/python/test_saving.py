"""A Module after `save` and `ferrule.load`, and after pickling: neither can be captured again."""

import collections
import enum
import io
import os
import signal
import warnings

import pytest
import torch
from support import assert_matches
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map_only

import ferrule
from ferrule import _file_writer, _native

HERE = _native.instruction_sets()[:1]
Pair = collections.namedtuple("Pair", "low high")


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


def through_checkpoint(fast):
    file = io.BytesIO()
    torch.save(fast, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.fixture
def through_file(tmp_path):
    def reload(fast):
        fast.save(tmp_path / "model.ferrule", instruction_sets=HERE)
        return ferrule.load(tmp_path / "model.ferrule")

    return reload


@pytest.fixture(params=["file", "checkpoint"])
def reload(request, through_file):
    return through_file if request.param == "file" else through_checkpoint


def dense(nest):
    return tree_map_only(torch.Tensor, lambda x: x.to_dense(), nest)


def assert_same_call(loaded, model, *args, **kwargs):
    own = tree_map_only(torch.Tensor, torch.clone, args)
    with torch.no_grad():
        assert_matches(dense(loaded(*own, **kwargs)), dense(model(*args, **kwargs)))
    assert_matches(dense(own), dense(args))


def mlp():
    return nn.Sequential(nn.Linear(5, 40), nn.ReLU(), nn.Linear(40, 3)).eval()


def test_dynamic_sizes_survive_down_to_one_and_zero(reload):
    model = mlp()
    shapes = ({0: Dim("batch"), 1: Dim("length", max=40)},)
    loaded = reload(ferrule.optimize(model, (torch.randn(1, 4, 5),), dynamic_shapes=shapes))
    for sizes in [(1, 4), (3, 40), (1, 1), (7, 1), (0, 2), (2, 0)]:
        assert_same_call(loaded, model, torch.randn(*sizes, 5))
    with pytest.raises(ferrule.Error, match="40"):
        loaded(torch.randn(2, 41, 5))
    with pytest.raises(ferrule.Error, match="float64"):
        loaded(torch.randn(2, 4, 5, dtype=torch.float64))


def test_branches_on_sizes_are_found_or_kept_from_calls(reload):
    def model(x):
        if x.shape[0] == 100:
            return x - 1
        if x.shape[0] == 101:
            return x - 2
        return x * 2 if x.shape[0] > 10 else x + 1

    fast = ferrule.optimize(model, (torch.randn(4),), dynamic_shapes=True)
    fast(torch.randn(100))
    loaded = reload(fast)
    for size in (3, 50, 100):
        assert_same_call(loaded, model, torch.randn(size))
    with pytest.raises(ferrule.Error, match="101"):
        loaded(torch.randn(101))


def test_nested_arguments_and_every_kind_of_result(reload):
    def model(batch, count, mode, scale=2.0):
        x = batch["x"] * scale + (batch["more"][0] if mode is Mode.ADD else 0)
        kept = x[x > 0]
        numbers = x.shape[0] * count // 3, len(x.shape), x.sum().item(), x.shape[0] % 2 == 0
        views = x, x, x.t()[1:], kept[1:], batch["x"][-1], x.view(torch.int32)
        return {"numbers": numbers, "views": views, "pair": Pair(x.max(0), None), "mode": mode}

    def call(rows, count):
        return {"x": torch.randn(rows, 3), "more": [torch.randn(3)]}, count, Mode.ADD

    shapes = {"batch": {"x": {0: Dim.DYNAMIC}, "more": [None]}, "count": Dim.DYNAMIC}
    loaded = reload(ferrule.optimize(model, call(4, 5), dynamic_shapes=shapes))
    for args in (call(4, 5), call(7, 1), call(1, 9)):
        actual, expected = loaded(*args), model(*args)
        numbers = actual.pop("numbers")
        assert numbers == pytest.approx(expected.pop("numbers"), rel=1e-4)
        assert list(map(type, numbers)) == [int, int, float, bool]
        assert_matches(actual, expected)
    batch, count, _ = call(4, 5)
    assert_matches(loaded(mode=Mode.ADD, count=count, batch=batch, scale=2.0)["mode"], Mode.ADD)
    with pytest.raises(ferrule.Error, match="'mode' must be"):
        loaded(batch, count, Mode.SUBTRACT)
    with pytest.raises(ferrule.Error, match="'batch' must be a dict"):
        loaded({"x": batch["x"]}, count, Mode.ADD)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 3)
        self.inner.register_buffer("total", torch.zeros(3))

    def forward(self, x, out):
        self.inner.total += self.inner(x).sum(0)
        out.copy_(x * self.inner.total)
        return self.inner.total.clone()


def test_state_and_writes_survive_with_other_strides(reload):
    model, x = Counting().eval(), torch.randn(4, 3)
    fast = ferrule.optimize(model, (x, torch.zeros(4, 3)))
    assert_same_call(fast, model, x, torch.zeros(4, 3))
    loaded = reload(fast)
    assert_same_call(loaded, model, x, torch.zeros(4, 3))
    assert_same_call(loaded, model, torch.randn(3, 4).t(), torch.zeros(3, 4).t())
    shared = torch.ones(3, 4).t()
    with pytest.raises(ferrule.Error):
        loaded(shared, shared)
    assert shared.eq(1).all()


@pytest.mark.parametrize(
    "model",
    [lambda x: x.contiguous().add_(1) * 2, lambda x: x * x.stride(0), lambda x: (x + 1).resize_(5)],
    ids=["writes", "reads", "resizes"],
)
def test_a_model_that_depends_on_strides_takes_no_copies(reload, model):
    loaded = reload(ferrule.optimize(model, (torch.randn(3, 4),)))
    assert_same_call(loaded, model, torch.randn(3, 4))
    transposed = torch.zeros(4, 3).t()
    with pytest.raises(ferrule.Error, match="strides"):
        loaded(transposed)
    assert not transposed.any()


def test_sparse_arguments_weights_and_results(reload):
    def random(rows, density):
        return (torch.randn(rows, 6) * (torch.rand(rows, 6) < density)).to_sparse_csr()

    weight = random(6, 0.5)

    def model(s, x):
        return s @ (weight @ x), s * 2

    x = torch.randn(6, 2)
    fast = ferrule.optimize(model, (random(5, 0.5), x), dynamic_shapes=({0: Dim.DYNAMIC}, None))
    loaded = reload(fast)
    for s in (random(9, 0.3), random(1, 0.9), random(4, 0)):
        assert_same_call(loaded, model, s, x)
        assert loaded(s, x)[1].layout is torch.sparse_csr


def test_a_coalesced_argument_is_refused_only_if_the_model_can_tell(through_file):
    s = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], [4], check_invariants=True)
    loaded = through_file(ferrule.optimize(lambda s: s.to_dense(), (s,)))
    assert_matches(loaded(s.coalesce()), s.to_dense())
    loaded = through_file(ferrule.optimize(lambda s: s.to_dense() + s.is_coalesced(), (s,)))
    with pytest.raises(ferrule.Error, match="must not be coalesced"):
        loaded(s.coalesce())


def test_a_model_with_fallbacks_is_refused_by_their_names(reload):
    with pytest.warns(UserWarning):
        fast = ferrule.optimize(torch.linalg.eigvalsh, (torch.eye(3),), fallback=True)
    with pytest.raises(ferrule.UnsupportedError, match="linalg_eigh"):
        reload(fast)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x.shape[0] / 4, "float that is computed in Python"),
        (lambda x: x + x.storage_offset(), "storage offset"),
    ],
)
def test_what_only_python_can_do_is_refused_in_a_file_and_kept_in_a_checkpoint(
    through_file, model, reason
):
    x = torch.ones(3)
    fast = ferrule.optimize(model, (x,), dynamic_shapes=True)
    with pytest.raises(ferrule.Error, match=reason):
        through_file(fast)
    assert_matches(through_checkpoint(fast)(x), model(x))


def test_the_bytes_depend_only_on_the_model_and_hold_each_weight_once(tmp_path):
    model, x = nn.Linear(512, 512).eval(), torch.randn(4, 512)
    first, second = (ferrule.optimize(model, (x,), dynamic_shapes=True) for _ in range(2))
    for rows in (0, 1, 9):
        second(torch.randn(rows, 512))
    for name, fast in (("a", first), ("b", second), ("c", through_checkpoint(first))):
        fast.save(tmp_path / name)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    assert (tmp_path / "a").stat().st_size < 1.25 * model.weight.nbytes
    description = ferrule.load(tmp_path / "a").description
    assert description["inputs"][0]["shape"] == description["outputs"][0]["shape"] == [-1, 512]
    assert set(description["instruction_sets"]) in ({"avx2", "avx512"}, {"neon"})


def test_a_failed_or_killed_save_leaves_the_old_file(tmp_path, monkeypatch):
    fast, path = ferrule.optimize(mlp(), (torch.randn(2, 5),)), tmp_path / "model.ferrule"
    path.write_bytes(b"old")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(_file_writer.os, "fsync", full)
    with pytest.raises(ferrule.Error, match="unchanged: No space"):
        fast.save(path, instruction_sets=HERE)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]

    monkeypatch.setattr(_file_writer.os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = os.fork()
    if child == 0:
        try:
            fast.save(path, instruction_sets=HERE)
        finally:
            os._exit(0)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGKILL
    assert path.read_bytes() == b"old"


def test_bad_paths_and_instruction_sets(tmp_path):
    fast = ferrule.optimize(torch.relu, (torch.randn(2),))
    for path, reason in [(tmp_path, "regular"), (tmp_path / "no" / "m", "folder"), (3, "string")]:
        with pytest.raises(ferrule.Error, match=reason):
            fast.save(path)
    for wanted in ([], ["mmx"], 2):
        with pytest.raises(ferrule.Error, match="avx2"):
            fast.save(tmp_path / "m", instruction_sets=wanted)
    assert not list(tmp_path.iterdir())
