"""What the entry points, the files and the tools do with a GPU target."""

import io
import json
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
from gpu_cases import in_process
from support import assert_matches, via_backend
from torch import nn

import ferrule
from ferrule._commands.main import main

TOOL = Path(ferrule.__file__).parent / "bin" / "ferrule-run"
X = torch.linspace(-1, 1, 5 * 24).view(5, 24)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(24, 7)
        self.register_buffer("total", torch.zeros(7))

    def forward(self, x):
        self.total += self.linear(x).relu().sum(0)
        return self.total * 2


@pytest.fixture
def model():
    return Tally().eval().requires_grad_(False)


@pytest.fixture
def without_drivers(tmp_path):
    (tmp_path / "vendors").mkdir()
    return {"OCL_ICD_VENDORS": str(tmp_path / "vendors"), "CUDA_VISIBLE_DEVICES": ""}


def test_state_new_weights_and_checkpoints(model, target):
    fast = ferrule.optimize(model, (X,), target=target)
    for _ in range(2):
        assert_matches(fast(X), model(X))
    model.linear.weight.neg_()
    fast.load_state_dict(model.state_dict())
    assert_matches(fast(X), model(X))
    torch.save(fast, file := io.BytesIO())
    file.seek(0)
    assert_matches(torch.load(file)(X), model(X))


def test_a_file_runs_in_python_and_in_the_tool(model, target, tmp_path):
    path = tmp_path / "model.ferrule"
    ferrule.optimize(model, (X,), target=target).save(path)
    expected, loaded = model(X), ferrule.load(path)
    assert loaded.instruction_set == target
    assert_matches(loaded(X), expected)
    assert_matches(torch.from_numpy(loaded(X.numpy())), model(X))
    numpy.save(tmp_path / "x.npy", X.numpy())
    subprocess.run([TOOL, path, tmp_path / "x.npy", "-o", tmp_path / "y.npy"], check=True)
    assert_matches(torch.from_numpy(numpy.load(tmp_path / "y.npy")), expected)


def test_without_a_driver_a_file_says_so_or_uses_its_other_code(
    model, target, tmp_path, without_drivers
):
    fast = ferrule.optimize(model, (X,), target=target)
    fast.save(tmp_path / "gpu")
    fast.save(tmp_path / "both", instruction_sets=[ferrule._compile.instruction_set()])
    numpy.save(tmp_path / "x.npy", X.numpy())

    def run(name):
        command = [TOOL, tmp_path / name, tmp_path / "x.npy", "-o", tmp_path / "y.npy"]
        return subprocess.run(command, env=without_drivers, capture_output=True, text=True)

    refused = run("gpu")
    assert refused.returncode > 0 and "driver" in refused.stderr and "install" in refused.stderr
    assert run("both").returncode == 0
    assert_matches(torch.from_numpy(numpy.load(tmp_path / "y.npy")), model(X))


WITHOUT_DRIVERS = """
import pytest, torch, ferrule

x = torch.ones(3)
for target, remedy in [("opencl", "install .* pocl-opencl-icd"), ("cuda", "NVIDIA's driver")]:
    with pytest.raises(ferrule.Error, match=remedy):
        ferrule.optimize(torch.neg, (x,), target=target)
assert ferrule.optimize(torch.neg, (x,))(x).sum() == -3
"""


def test_without_drivers_the_cpu_works_and_a_target_says_what_to_install(without_drivers):
    done = in_process(without_drivers, "-c", WITHOUT_DRIVERS)
    assert done.returncode == 0, done.stderr


def test_the_commands(model, target, tmp_path, capfd):
    torch.export.save(torch.export.export(model, (X,)), source := tmp_path / "model.pt2")
    path = str(tmp_path / "model.ferrule")
    assert main(["compile", str(source), "-o", path, "--target", target]) == 0
    assert_matches(ferrule.load(path)(X), model(X))
    capfd.readouterr()
    assert main(["inspect", path]) == 0
    assert target in capfd.readouterr().out
    main(["doctor", "--json"])
    assert any(x.startswith(f"{target}:0 (") for x in json.loads(capfd.readouterr().out)["devices"])


def test_the_backend_trains(target):
    layer = nn.Sequential(nn.Linear(24, 7), nn.Tanh())
    actual, expected = (
        torch.autograd.grad(function(X).square().sum(), list(layer.parameters()))
        for function in (via_backend(layer, target=target), layer)
    )
    assert_matches(actual, expected)


def test_explain_and_verify(model, target, capsys):
    ferrule.verify(model, (X,), target=target)
    ferrule.explain(model, (X,), target=target)
    assert "matmul" in capsys.readouterr().out


def test_tuning_measures_candidates_and_keeps_the_result(target, as_on_a_gpu):
    layer = nn.Linear(24, 70).requires_grad_(False)
    fast = ferrule.optimize(layer, (X,), target=target, tune=True)
    [tuning] = fast.tuning_results()
    assert tuning.measured > 0 and tuning.rejected == 0 and tuning.gain >= 1
    assert_matches(fast(X), layer(X))


def test_a_failure_in_a_kernel_is_an_error_that_does_no_harm(target):
    index = torch.tensor([0, 4])
    fast = ferrule.optimize(lambda x, i: x[i], (X, index), target=target)
    with pytest.raises(ferrule.Error, match="out of range"):
        fast(X, torch.tensor([0, 2**40]))
    assert_matches(fast(X, index), X[index])


def test_a_device_without_float64_refuses_only_that(target, monkeypatch):
    monkeypatch.setenv("FERRULE_DEVICE_LIMITS", "float64=0")

    def function(x):
        return (x * 0.1).softmax(-1).var() + x.sum() + x.cumsum(0).mean()

    assert_matches(ferrule.optimize(function, (X,), target=target)(X), function(X))
    with pytest.raises(ferrule.UnsupportedError, match="float64, which this device lacks"):
        ferrule.optimize(torch.exp, (X.double(),), target=target)


def test_wrong_options_are_named(target):
    for options, message in [
        ({"target": "metal"}, "use 'cpu', 'opencl' or 'cuda'"),
        ({"target": f"{target}:99"}, f"there is no device {target}:99; there is {target}:0"),
        ({"target": target, "precision": "int8"}, "only for the cpu"),
    ]:
        with pytest.raises(ferrule.Error, match=message):
            ferrule.optimize(torch.neg, (X,), **options)
