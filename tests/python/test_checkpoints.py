"""A Module in PyTorch's own saving: copies, pickles, state dicts, and weights that come later."""

import copy
import io
import pickle
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from support import assert_matches
from torch import nn
from torch._subclasses import FakeTensorMode

import ferrule
from ferrule import _native


class Tied(nn.Module):
    """Packed, folded, tied, unused and written weights, and one that no state dict has."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.conv = nn.Conv1d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm1d(8)
        self.mix = nn.Linear(8, 8)
        self.head = nn.Linear(8, 20)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(2, 2)
        self.mix.register_buffer("calls", torch.ones(()))
        self.register_buffer("steps", torch.arange(8.0), persistent=False)
        self.eval()

    def forward(self, ids):
        self.mix.calls += 1
        x = self.norm(self.conv(self.embed(ids).transpose(1, 2))).transpose(1, 2)
        x = self.mix(x + self.steps + torch.arange(8, device=self.steps.device))
        return self.head(x * torch.tensor([1.0, -1.0] * 4)) * self.mix.calls


IDS = torch.tensor([[1, 5, 7], [19, 0, 2]])


def assert_same_call(fast, model, x=IDS):
    with torch.no_grad():
        assert_matches(fast(x), model(x))


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), weights_only=True, **options)


@pytest.fixture
def no_code(monkeypatch):
    """Calling it forbids generating code, and reading any from the cache."""
    return lambda: monkeypatch.setattr("ferrule._compile.build", None)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: loaded(saved(x))],
)
def test_a_duplicate_has_its_own_state_and_weights(duplicate):
    model = Tied()
    fast = ferrule.optimize(model, (IDS,))
    assert_same_call(fast, model)
    fast.note = "kept"
    other, twin = duplicate(fast), copy.deepcopy(model)
    assert type(other) is ferrule.Module and other.note == "kept"
    assert_matches(dict(other.state_dict()), dict(model.state_dict()))
    assert_same_call(other, twin)
    assert other.mix.calls == 3
    other.load_state_dict((twin := Tied()).state_dict())
    assert_same_call(other, twin)
    assert_same_call(duplicate(other), twin)
    assert_same_call(fast, model)


def test_the_legacy_format_fills_weights_after_the_module_is_made():
    model, file = Tied(), io.BytesIO()
    torch.save(ferrule.optimize(model, (IDS,)), file, _use_new_zipfile_serialization=False)
    with torch.inference_mode():
        fast = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_call(fast, model)


class FallsBack(Tied):
    def __init__(self, whole):
        super().__init__()
        self.whole = whole
        self.register_buffer("total", torch.randn(()))
        self.register_buffer("s", (torch.eye(2) * torch.randn(2)).to_sparse())

    def forward(self, ids, *, scale=2):
        self.total = self.total * scale
        y = self.s @ torch.linalg.svdvals(super().forward(ids)) + self.total
        return y * int(ids.sum()) if self.whole else y


@pytest.mark.filterwarnings("ignore:ferrule", "ignore:Serializing tensors on the meta")
@pytest.mark.parametrize("whole", [False, True])
def test_a_module_that_falls_back_is_pickled_with_its_model(whole, tmp_path):
    model, other = FallsBack(whole), FallsBack(whole)
    fast = ferrule.optimize(model, (IDS,), fallback=True)
    assert_same_call(fast, model)
    assert_matches(fast.state_dict()["total"], model.total)
    for duplicate in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        assert_same_call(duplicate, copy.deepcopy(model))
        duplicate.load_state_dict(other.state_dict())
        assert_same_call(duplicate, copy.deepcopy(other))
        with pytest.raises(ferrule.UnsupportedError, match="cannot be saved"):
            duplicate.save(tmp_path / "m.ferrule")
    assert_same_call(fast, model)
    with torch.serialization.skip_data():
        torch.save(fast, tmp_path / "blank.pt")
    with pytest.raises(ferrule.Error, match="no values for"):
        torch.load(tmp_path / "blank.pt", weights_only=False)(IDS)


def test_a_deep_copy_is_captured_again_with_its_own_weights():
    first, second = nn.Linear(4, 4).eval(), nn.Linear(4, 4).eval()

    def model(x):
        return first(x) if x.shape[0] < 5 else x @ nn.Parameter(first.weight, False)

    fast = ferrule.optimize(model, (torch.randn(2, 4),), dynamic_shapes=True)
    other, x = copy.deepcopy(fast), torch.randn(9, 4)
    other.load_state_dict({f"first.{key}": value for key, value in second.state_dict().items()})
    assert_matches(other(x), x @ second.weight)
    assert_matches(fast(x), x @ first.weight)


def test_state_dict_of_a_submodule_has_the_models_names_and_needs_no_new_code(no_code):
    model, other = nn.Sequential(Tied(), nn.Linear(20, 2)), nn.Sequential(Tied(), nn.Linear(20, 2))
    outer = nn.Sequential(ferrule.optimize(model[0], (IDS,), dynamic_shapes=True), model[1])
    assert_matches(outer.state_dict(), model.state_dict())
    no_code()
    outer.load_state_dict(other.state_dict())
    assert_same_call(outer, other)
    assert_same_call(outer, other, IDS[:1])
    assert_matches(outer.state_dict(), other.state_dict())

    some = {"0.mix.weight": torch.randn(8, 8, dtype=torch.float64), "0.mix.odd": torch.ones(1)}
    ours, theirs = (module.load_state_dict(some, strict=False) for module in (outer, other))
    assert ours == theirs
    assert_same_call(outer, other)
    outer.state_dict()["0.mix.weight"].zero_()  # a copy
    assert_same_call(outer, other)


def test_a_bad_state_dict_changes_nothing():
    model = Tied()
    fast = ferrule.optimize(model, (IDS,))
    for wrong, reason in [
        (torch.ones(3), r"'head.bias' must have shape \[20\]"),
        (torch.ones(20, device="meta"), "holds no data"),
        (None, "must be a tensor"),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            fast.load_state_dict({**Tied().state_dict(), "head.bias": wrong})
    assert_same_call(fast, model)


def test_a_hook_sees_the_state_dict_before_it_is_loaded():
    model, x = nn.Linear(3, 3).eval(), torch.randn(3)
    fast, values = ferrule.optimize(model, (x,)), nn.Linear(3, 3).state_dict()
    for module in (fast, model):
        module.register_load_state_dict_pre_hook(lambda _, x, *rest: x.update(bias=x["bias"] * 2))
        module.load_state_dict(values)
    assert_same_call(fast, model, x)


def test_a_view_of_a_weight_is_never_left_stale():
    model = nn.Linear(3, 3).eval()
    model.turned = model.weight.detach().t()
    fast = ferrule.optimize(model, (torch.ones(3),))
    with pytest.raises(RuntimeError, match="'turned' shared memory with 'weight'"):
        fast.load_state_dict(nn.Linear(3, 3).state_dict())


def test_assigning_to_state_fills_it():
    model = Tied()
    fast = ferrule.optimize(model, (IDS,))
    fast.mix.calls, model.mix.calls = torch.tensor(7.0), torch.tensor(7.0)
    assert_same_call(fast, model)
    with pytest.raises(ferrule.Error, match="state"):
        fast.mix.calls = torch.ones(2)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_weights_are_copied_and_replaced(layout):
    def make(order):
        model = nn.Module()
        model.register_buffer("s", (torch.eye(4)[order] * torch.randn(4)).to_sparse(layout=layout))
        model.forward = lambda x: model.s @ x
        return model

    model, other, x = make([0, 1, 2, 3]), make([2, 0, 3, 1]), torch.randn(4, 2)
    fast = copy.deepcopy(ferrule.optimize(model, (x,)))
    fast.load_state_dict(other.state_dict())
    assert_same_call(fast, other, x)
    assert_matches(loaded(saved(fast)).state_dict()["s"].to_dense(), other.s.to_dense())
    with pytest.raises(RuntimeError, match="16 entries"):
        fast.load_state_dict({"s": torch.ones(4, 4).to_sparse(layout=layout)})


def test_new_weights_reach_what_runs_in_pytorch():
    def make():
        layer = nn.Linear(3, 3).eval()
        return layer, lambda x: torch.linalg.eigvalsh(layer(x) + layer.weight)

    (_, model), (layer, other), x = make(), make(), torch.randn(3, 3)
    with pytest.warns(UserWarning):
        fast = copy.deepcopy(ferrule.optimize(model, (x,), fallback=True))
        assert_same_call(fast, model, x)
    fast.load_state_dict({f"layer.{key}": value for key, value in layer.state_dict().items()})
    assert_same_call(fast, other, x)


def test_originals_are_dropped_where_packing_can_be_undone_and_come_back_for_pytorch():
    layer = nn.Linear(32, 32).eval()

    def model(x):
        return layer(x) if x.shape[0] < 5 else layer(x) * float(x.sum() > -1e9)

    fast = ferrule.optimize(model, (torch.randn(2, 32),), dynamic_shapes=True, fallback=True)
    store = fast._specializer.packings.store
    assert "layer.weight" not in store and store.prepared_bytes >= layer.weight.nbytes
    assert torch.equal(fast.state_dict()["layer.weight"], layer.weight)
    with pytest.warns(UserWarning, match="PyTorch"):
        assert_same_call(fast, model, torch.randn(9, 32))


@pytest.mark.filterwarnings("ignore:ferrule")
@pytest.mark.parametrize("in_place", [True, False])
def test_compiled_calls_see_what_a_call_in_pytorch_did_to_a_weight(in_place):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("w", torch.randn(4, 4))

        def forward(self, x):
            if x.shape[0] > 5:
                self.w = (self.w.add_ if in_place else self.w.add)(int(x.sum() > -1e9))
            return x @ self.w

    model = Model().eval()
    fast = ferrule.optimize(model, (torch.randn(2, 4),), dynamic_shapes=True, fallback=True)
    for rows in (2, 9, 2, 9, 3):
        assert_same_call(fast, model, torch.randn(rows, 4))
    assert_matches(fast.state_dict(), model.state_dict())
    assert fast._specializer.refused_whole != in_place


def without_data(kind):
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        return Tied()


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_a_model_without_data_gets_its_weights_later(kind, tmp_path, no_code):
    fast = ferrule.optimize(without_data(kind), (IDS.to("meta"),))
    model, path = Tied(), tmp_path / "weights.safetensors"
    with pytest.raises(ferrule.Error, match=r"no values for .*'conv\.weight'"):
        fast(IDS)
    fast.save(tmp_path / "m.ferrule", instruction_sets=_native.instruction_sets()[:1])
    no_code()
    save_file({k: x for k, x in model.state_dict().items() if k != "embed.weight"}, path)
    fast.load_weights(path)
    with pytest.raises(ferrule.Error, match="no values for 'steps';"):
        fast(IDS)
    fast.load_state_dict({"steps": model.steps}, strict=False)
    assert_same_call(fast, copy.deepcopy(model))

    with pytest.raises(ferrule.Error, match="lacks"):
        ferrule.load(tmp_path / "m.ferrule")(IDS)
    ferrule.write_weights(tmp_path / "m.ferrule", path)
    ferrule.write_weights(tmp_path / "m.ferrule", {"steps": model.steps})
    assert_same_call(ferrule.load(tmp_path / "m.ferrule"), model)


def test_weights_are_loaded_inside_a_fake_mode():
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    weights = model.state_dict()
    with FakeTensorMode():
        fast = ferrule.optimize(nn.Linear(4, 4).eval(), (torch.randn(2, 4),))
        fast.load_state_dict(weights)
    assert_same_call(fast, model, x)


def test_a_program_exported_on_the_meta_device():
    def make():
        layer = nn.Linear(4, 4).eval()
        return nn.Sequential(layer, Positions())

    class Positions(nn.Module):
        def forward(self, x):
            return x + torch.arange(4, device=x.device).to(x.device, x.dtype)

    with torch.device("meta"):
        example = (torch.randn(2, 4),)
        fast = ferrule.optimize(torch.export.export(make(), example), example)
    fast.load_state_dict((model := make()).state_dict())
    assert_same_call(fast, model, torch.randn(2, 4))


def test_a_huge_model_without_data_allocates_nothing():
    with torch.device("meta"):
        model = nn.Linear(2**18, 2**18, bias=False)  # 256 GiB
    fast = ferrule.optimize(model, (torch.zeros(2, 2**18),))
    assert fast.state_dict()["weight"].is_meta


def records(path):
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        for item in archive.infolist():
            if "/data/" in item.filename:
                file.seek(item.header_offset + 26)
                start = item.header_offset + 30 + sum(memoryview(file.read(4)).cast("H"))
                file.seek(start)
                yield start, file.read(item.file_size)


@pytest.mark.parametrize("kind", ["real", "fake"])
def test_skip_data_reserves_space_and_writes_none(kind, tmp_path):
    model, path = Tied(), tmp_path / "blank.pt"
    fast = ferrule.optimize(model if kind == "real" else without_data(kind), (IDS,))
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(fast, path)
    space = b"".join(data for _, data in records(path))
    assert len(space) >= sum(x.nbytes for x in model.parameters()) and not any(space)
    blank = torch.load(path, weights_only=True)
    with pytest.raises(ferrule.Error, match="no values for"):
        blank(IDS)
    blank.load_state_dict(
        {**model.state_dict(), **({"steps": model.steps} if kind == "fake" else {})}
    )
    assert_same_call(blank, model)


def test_a_file_saved_under_skip_data_reserves_the_state_dict(tmp_path):
    model, path = Tied(), tmp_path / "blank.ferrule"
    fast = ferrule.optimize(model, (IDS,))
    with torch.serialization.skip_data():
        fast.save(path, instruction_sets=_native.instruction_sets()[:1])
    assert "mix.weight" in ferrule.load(path).missing
    other = Tied()
    assert ferrule.write_weights(path, other.state_dict()) == []
    assert_same_call(ferrule.load(path), other)


def test_space_that_skip_data_reserved_can_be_filled_in(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6)).eval(), torch.randn(2, 4)
    path = tmp_path / "blank.pt"
    with torch.serialization.skip_data():
        torch.save(ferrule.optimize(model, (x,)), path)
    with open(path, "r+b") as file:
        for (start, _), value in zip(list(records(path)), model.state_dict().values(), strict=True):
            file.seek(start)
            file.write(value.numpy().tobytes())
    assert_same_call(torch.load(path, weights_only=True), model, x)


def test_a_checkpoint_runs_nothing_and_names_damage():
    fast = ferrule.optimize(lambda x: x[1:], (torch.ones(4),), dynamic_shapes=True)
    restore, (description, *rest) = fast.__reduce_ex__(2)
    heading, body = description.split("\n")
    assert '"(-1) + f0"' in body

    def signed(text):
        return f"ferrule-checkpoint 1 {ferrule._checkpoint._digest(text)}\n{text}"

    for text, reason in [
        (description[:-5], "damaged: its checksum"),
        (description.replace("checkpoint 1", "checkpoint 2", 1), "upgrade Ferrule"),
        (signed(body.replace('"(-1) + f0"', '"torch.save(1, f0)"')), "not plain arithmetic"),
        (signed(body.replace('"(-1) + f0"', '"f0.__class__"')), "not plain arithmetic"),
        (signed(body.replace('"Formula"', '"Popen"')), "damaged"),
    ]:
        with pytest.raises(ferrule.Error, match=reason):
            restore(text, *rest)
    assert heading.startswith("ferrule-checkpoint 1 ")


FRESH = """
import copy, pickle, sys
sys.modules["numpy"] = None
import ferrule
assert "torch" not in sys.modules
import torch
found = torch.load(sys.argv[1], weights_only=True)
fast = pickle.loads(pickle.dumps(copy.deepcopy(found["fast"])))
fast.load_state_dict(fast.state_dict())
result = fast(found["x"])
torch.testing.assert_close(result.logits, found["y"])
assert result[0] is result["logits"] and result.loss is None
assert "transformers" not in sys.modules
fast.save(sys.argv[1] + ".ferrule")
"""


def test_a_fresh_process_without_numpy_or_the_models_classes(tmp_path):
    from transformers.modeling_outputs import SequenceClassifierOutput

    layer, x = nn.Linear(4, 3).eval(), torch.randn(2, 4)
    fast = ferrule.optimize(lambda x: SequenceClassifierOutput(logits=layer(x)), (x,))
    torch.save({"fast": fast, "x": x, "y": fast(x).logits}, tmp_path / "m.pt")
    subprocess.run([sys.executable, "-W", "ignore", "-c", FRESH, tmp_path / "m.pt"], check=True)
    assert type(ferrule.load(tmp_path / "m.pt.ferrule")(x)) is SequenceClassifierOutput
