"""`ferrule.load` and `ferrule.write_weights`."""

import copy
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from ml_dtypes import bfloat16
from safetensors.torch import save_file
from support import assert_matches
from test_dlpack import READ_ONLY, OldProducer, Producer

import ferrule
from ferrule import _native


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(6, 20)
        self.linear.weight.data = self.linear.weight.data.t().contiguous().t()
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, x, total, *, scale=2.0):
        self.calls += 1
        total += x.sum()
        y = self.linear(x) * scale + self.calls[0]
        return {"y": y, "again": y, "total": total, "rows": x.shape[0], "label": "step"}


def save_step(model, path, device="cpu"):
    example = torch.ones(4, 6, device=device), torch.ones(3, device=device)
    shapes = {"x": {0: torch.export.Dim("batch", min=2)}, "total": None}
    fast = ferrule.optimize(model, example, dynamic_shapes=shapes)
    fast.save(path, instruction_sets=_native.instruction_sets()[:1])
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model = Step().requires_grad_(False)
    return model, save_step(model, tmp_path_factory.mktemp("loading") / "step.ferrule")


@pytest.fixture
def eager(saved):
    return copy.deepcopy(saved[0])


@pytest.fixture
def loaded(saved):
    return ferrule.load(saved[1])


def check(loaded, eager):
    x = torch.randn(3, 6)
    assert_matches(loaded(x, torch.ones(3)), eager(x, torch.ones(3)))


def test_torch_tensors_give_eagers_results(loaded, eager):
    x = torch.randn(5, 6)
    for given in (x, x.t().contiguous().t(), torch.complex(x, -x).conj().imag):
        total = torch.ones(3)
        result = loaded(total=total, x=given, scale=2.0)
        assert_matches(result, eager(x, torch.ones(3)))
        assert result["total"] is total and total._version == 1
        assert result["again"].data_ptr() == result["y"].data_ptr()


@pytest.mark.parametrize("step", [1, -2], ids=["in place", "copied back"])
def test_numpy_arrays_give_numpy_arrays(loaded, eager, step):
    x, memory = torch.randn(2, 6), numpy.zeros(6, "float32")
    result, expected = loaded(x.numpy().astype(">f4"), memory[::step][:3]), eager(x, torch.zeros(3))
    assert type(result["y"]) is numpy.ndarray
    assert_matches(torch.from_numpy(result["y"]), expected["y"])
    assert_matches(torch.from_numpy(memory[::step][:3].copy()), expected["total"])
    assert numpy.count_nonzero(memory) == 3


def test_other_producers_give_dlpack_objects_that_outlive_the_model(saved, eager):
    x, total = torch.ones(2, 6), OldProducer(None)
    y = ferrule.load(saved[1], threads=2)(x.__dlpack__(), total)["y"]
    assert [*total.memory] == [0, 13, 14, 15] and len(total.deletions) == 1
    assert torch.from_dlpack(y).data_ptr() == numpy.from_dlpack(y).ctypes.data == y.address
    assert_matches(torch.from_dlpack(y), eager(x, torch.ones(3))["y"])


def test_a_fitting_argument_is_used_at_its_own_address(tmp_path):
    def touch(rows):
        rows[0] = 1

    fast = ferrule.optimize(touch, (torch.ones(2, 16384),))
    fast.save(tmp_path / "touch.ferrule", instruction_sets=_native.instruction_sets()[:1])
    # The second row is made unreadable, so a copy would end the process.
    script = """
import ctypes, mmap, sys, ferrule, numpy
rows = numpy.frombuffer(mmap.mmap(-1, 2**17), "float32").reshape(2, -1)
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(rows[1].ctypes.data), 2**16, 0) == 0
assert ferrule.load(sys.argv[1])(rows) is None and (rows[0] == 1).all()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "touch.ferrule"], check=True)


def test_bad_arguments_are_named_and_change_nothing(loaded):
    x, total = numpy.ones((2, 6), "float32"), numpy.ones(3, "float32")
    read_only, newer = Producer(flags=READ_ONLY), Producer(version=(2, 0))
    for args, keywords, cause in [
        ((x, read_only), {}, "'total' is written to, but is read-only"),
        ((x, total.astype(">f4")), {}, "'total' is written to, but is read-only"),
        ((x, x[1, :3]), {}, "'total' is written to, but overlaps"),
        ((x, newer), {}, "'total' cannot be read .* of DLPack 2"),
        ((x.astype("float64"), total), {}, "'x': expected dtype float32, got float64"),
        ((x[:, :5], total), {}, "'x'"),
        (([1.0], total), {}, "'x' must be a NumPy array"),
        ((numpy.ma.array(x), total), {}, "mask would be lost"),
        ((torch.ones(2, 6, requires_grad=True), total), {}, "'x' requires grad"),
        ((torch.ones(2, 6, device="meta"), total), {}, "'x'.*meta"),
        ((x, total), {"scale": 3.0}, "scale"),
        ((x,), {}, "total"),
    ]:
        with pytest.raises(ferrule.Error, match=cause):
            loaded(*args, **keywords)
    assert total.tolist() == [1, 1, 1] and [*read_only.memory] == [0, 1, 2, 3]
    assert loaded.state["calls"].tobytes() == bytes(8)


def test_state_can_be_set_reset_and_pickled(loaded, eager):
    torch.from_dlpack(loaded.state["calls"]).fill_(7)
    twin = pickle.loads(pickle.dumps(loaded))
    loaded.reset()
    check(loaded, eager)
    eager.calls.fill_(7)
    check(twin, eager)


def test_runs_on_numpy_without_torch_or_the_compiler(saved, eager, tmp_path):
    package = Path(ferrule.__file__).parent
    shutil.copytree(package, tmp_path / "ferrule", ignore=shutil.ignore_patterns("*compiler.so"))
    script = """
import sys
sys.modules["torch"] = None
sys.meta_path[:] = [x for x in sys.meta_path if "editable" not in type(x).__module__]
import ferrule
model = ferrule.load(sys.argv[1])
assert "numpy" not in sys.modules and ferrule.__file__.startswith(sys.argv[2])
import numpy
numpy.save("y.npy", model(numpy.ones((2, 6), "float32"), numpy.ones(3, "float32"))["y"])
"""
    subprocess.run([sys.executable, "-c", script, saved[1], tmp_path], cwd=tmp_path, check=True)
    expected = eager(torch.ones(2, 6), torch.ones(3))["y"]
    assert_matches(torch.from_numpy(numpy.load(tmp_path / "y.npy")), expected)


def mixed(matrix, half, count):
    return matrix * 2, matrix @ torch.ones(4, 2), half * 2, torch.rand(count)


@pytest.fixture(scope="module")
def mixed_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("loading") / "mixed.ferrule"
    example = torch.eye(4).to_sparse_csr(), torch.ones(3).bfloat16(), 5
    fast = ferrule.optimize(mixed, example, dynamic_shapes=(None, None, torch.export.Dim.DYNAMIC))
    fast.save(path, instruction_sets=_native.instruction_sets()[:1])
    return path


def test_sparse_tensors_integers_and_seeds(mixed_path):
    model = ferrule.load(mixed_path)
    matrix, half = torch.ones(4, 4).tril().to_sparse_csr(), torch.randn(3).bfloat16()
    model.seed(-3)
    *found, drawn = model(matrix, half, 7)
    torch.testing.assert_close(found, [*mixed(matrix, half, 7)[:3]], rtol=0, atol=0)
    assert drawn.shape == (7,) and not torch.equal(model(matrix, half, 7)[3], drawn)
    for wrong, cause in [
        (matrix.to_dense(), "layout csr"),
        (torch.eye(5).to_sparse_csr(), "shape"),
    ]:
        with pytest.raises(ferrule.Error, match=f"'matrix' must have {cause}"):
            model(wrong, half, 7)

    arrays = [x.numpy() for x in (matrix.crow_indices(), matrix.col_indices(), matrix.values())]
    model.seed(-3)
    sparse, _, doubled, again = model(
        ferrule.SparseArrays("csr", (4, 4), arrays), half.float().numpy().astype(bfloat16), 7
    )
    assert sparse[:2] == ("csr", (4, 4)) and sparse.arrays[2].tolist() == [2] * 10
    assert doubled.dtype == bfloat16 and doubled.tolist() == (half * 2).tolist()
    assert again.tolist() == drawn.tolist()


def test_threads_share_a_model(mixed_path):
    model, matrix = ferrule.load(mixed_path, threads=2), torch.eye(4).to_sparse_csr()

    def total(factor):
        return model(matrix * factor, torch.ones(3).bfloat16(), 2)[1].sum().item()

    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(total, range(1, 65))] == [8 * factor for factor in range(1, 65)]


def test_a_pickle_refuses_a_replaced_file(saved, mixed_path, tmp_path):
    path = shutil.copy(saved[1], tmp_path / "model.ferrule")
    data = pickle.dumps(ferrule.load(path))
    shutil.copy(mixed_path, path)
    with pytest.raises(ferrule.Error, match="not the model that was pickled"):
        pickle.loads(data)


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    with torch.device("meta"):
        model = Step().requires_grad_(False)
    return save_step(model, tmp_path_factory.mktemp("loading") / "blank.ferrule", "meta")


def test_weights_are_bound_at_load(blank, saved, eager, tmp_path):
    weights = {name: x.clone().contiguous() for name, x in eager.state_dict().items()}
    save_file(weights, tmp_path / "w.safetensors")
    partial = ferrule.load(blank, weights={"calls": numpy.zeros(2, "float32")})
    with pytest.raises(ferrule.Error, match=r"lacks the weights 'linear\.\w+', 'linear\.\w+';"):
        check(partial, eager)
    from_memory = ferrule.load(blank, weights=weights | {"other": None})
    check(from_memory, copy.deepcopy(eager))
    with pytest.raises(ferrule.Error, match="pickled by path"):
        pickle.dumps(from_memory)
    check(copy.deepcopy(ferrule.load(blank, weights=tmp_path / "w.safetensors")), eager)
    with pytest.raises(ferrule.Error, match="reserves no space"):
        ferrule.load(saved[1], weights=weights)


def test_weights_are_written_in_several_passes(blank, eager, tmp_path):
    path, weights = shutil.copy(blank, tmp_path / "model.ferrule"), eager.state_dict()
    for wrong, cause in [
        (weights | {"calls": torch.ones(3)}, r"'calls' must have dtype float32 and shape \[2\]"),
        (weights | {"calls": torch.ones(2).double()}, "but got float64"),
        (weights | {"calls": torch.ones(2, device="meta")}, "on device meta"),
        ({"module.calls": torch.ones(2)}, "has none of these weights"),
    ]:
        with pytest.raises(ferrule.Error, match=cause):
            ferrule.write_weights(path, wrong)
    assert path.read_bytes() == blank.read_bytes()

    first = {"calls": numpy.zeros(2, "float32"), "linear.weight": torch.ones(20, 6)}
    assert ferrule.write_weights(path, first) == ["linear.bias"]
    with pytest.raises(ferrule.Error, match=r"already holds weight 'linear\.weight'"):
        ferrule.load(path, weights=weights)
    assert ferrule.write_weights(path, {k: x.contiguous() for k, x in weights.items()}) == []
    check(ferrule.load(path, weights=weights), copy.deepcopy(eager))
    model = ferrule.load(path)
    check(model, eager)

    data = bytearray(path.read_bytes())
    data[model.description["weights"][0]["offset"] + 20] ^= 1
    (tmp_path / "damaged").write_bytes(data)
    with pytest.raises(ferrule.Error, match=r"damaged.*checksum"):
        ferrule.load(tmp_path / "damaged")
    assert ferrule.load(tmp_path / "damaged", check_weights=False).missing == ()
