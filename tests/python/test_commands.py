"""The `ferrule` command. Most tests call its `main`, since a process would import torch again."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from support import assert_matches, eager_can
from torch.export import Dim

import ferrule
from ferrule import _native
from ferrule._commands.main import main

ISA = _native.instruction_sets()[0]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 8)
        self.linear = torch.nn.Linear(8, 3)

    def forward(self, ids, *, extra):
        return {"scores": self.linear(self.table(ids).sum(1)) * extra["gain"] + extra["shift"]}


def arguments(rows, length):
    return (torch.randint(10, (rows, length)),), {"extra": {"gain": torch.randn(3), "shift": 2}}


@pytest.fixture(scope="module")
def model():
    return Model().eval()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    shapes = {"ids": (Dim("rows"), Dim("length", max=9)), "extra": {"gain": None, "shift": None}}
    program = torch.export.export(model, *arguments(3, 5), dynamic_shapes=shapes)
    torch.export.save(program, folder / "model.pt2")
    program._example_inputs = None
    torch.export.save(program, folder / "bare.pt2")
    assert main(["compile", str(folder / "model.pt2"), "--isa", ISA]) == 0
    return folder


@pytest.fixture
def command(folder, capfd, monkeypatch):
    """Runs a command line in the folder, and returns what it printed."""
    monkeypatch.chdir(folder)

    def run(line, status=0):
        capfd.readouterr()
        actual = main(line.split())
        output, errors = capfd.readouterr()
        assert actual == status and "Traceback" not in errors, errors
        return errors if status else output

    return run


@pytest.mark.parametrize("name", ["model", "bare"])
def test_dynamic_shapes_and_their_limits_survive(name, model, command):
    if name == "bare":
        command(f"compile --isa {ISA} bare.pt2 -o bare.ferrule")
    loaded = ferrule.load(f"{name}.ferrule")
    for sizes in [(3, 5), (1, 2), (40, 9)]:
        args, kwargs = arguments(*sizes)
        assert_matches(loaded(*args, **kwargs), model(*args, **kwargs))
    args, kwargs = arguments(3, 10)
    with pytest.raises(ferrule.Error, match="ids"):
        loaded(*args, **kwargs)


def test_a_program_without_an_example_keeps_its_guards(command):
    class Branches(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 4 == 0 else x - 1

    program = torch.export.export(Branches(), (torch.ones(8),), dynamic_shapes=((Dim.AUTO,),))
    if eager_can(program.module(), torch.ones(7)):
        pytest.skip("this torch's exported programs do not keep such guards")
    program._example_inputs = None
    torch.export.save(program, "branches.pt2")
    assert main(["compile", "branches.pt2", "--tune"]) == 1
    command(f"compile branches.pt2 --isa {ISA}")
    loaded = ferrule.load("branches.ferrule")
    assert loaded(torch.ones(12)).eq(2).all()
    for size in (1, 7):
        with pytest.raises(ferrule.Error):
            loaded(torch.ones(size))


@pytest.mark.parametrize("same_version", [False, True])
def test_a_program_that_cannot_be_read_names_the_torch_that_wrote_it(command, same_version):
    with zipfile.ZipFile("model.pt2") as old, zipfile.ZipFile("other.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name).replace(b'"graph_module"', b'"renamed"')
            if name.endswith(".json") and not same_version:
                data = data.replace(torch.__version__.encode(), b"3.41.0")
            new.writestr(name, data)
    message = command("compile other.pt2", 1)
    assert "cannot load" in message
    assert ("exported with torch" in message) != same_version
    assert ("torch 3.41, and may need" in message) != same_version


def test_compile_tunes_within_a_budget_and_reports_the_gain(folder, capfd):
    arguments = ["compile", str(folder / "model.pt2"), "-o", str(folder / "tuned.ferrule")]
    assert main([*arguments, "--isa", ISA, "--tune", "0.01"]) == 0
    assert "tuning gained" in capfd.readouterr().err
    assert main(["compile", "--tune", "absent.pt2"]) == 1
    assert "absent.pt2 does not exist" in capfd.readouterr().err
    assert main([*arguments, "--tune", "soon"]) == 2
    assert "'soon' is not a positive number of seconds" in capfd.readouterr().err


def test_compile_names_what_it_cannot_compile(command, folder):
    class Eigenvalues(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x)

    torch.export.save(torch.export.export(Eigenvalues(), (torch.eye(3),)), "eigen.pt2")
    message = command("compile eigen.pt2", 1)
    assert "eigh" in message and "fallback" not in message
    assert not (folder / "eigen.ferrule").exists()


def test_run(model, command):
    (ids,), kwargs = arguments(4, 7)
    np.save("ids.npy", ids.numpy())
    np.save("gain.npy", kwargs["extra"]["gain"].numpy())
    command("run model.ferrule ids.npy gain.npy -o scores.npy")
    assert_matches(torch.from_numpy(np.load("scores.npy")), model(ids, **kwargs)["scores"])
    assert "--save-state" in command("run --help")


def test_inspect(command, folder):
    text = " ".join(command("inspect model.ferrule").split())
    assert f"instruction sets {ISA} variants" in text and f"code for {ISA}" in text
    assert "input ids int64[?, ?]" in text and "float32[?, 3]" in text
    assert "ferrule-graph" not in text and "table.weight" not in text
    text = command("inspect model.ferrule --graph --weights")
    assert "aten.embedding" in text and "table.weight" in text
    description = json.loads(command("inspect --json --graph model.ferrule"))
    assert description["bytes"] == (folder / "model.ferrule").stat().st_size
    assert description["variants"][0]["graph"]["text"].startswith("ferrule-graph")


def test_weights_can_be_written_at_the_offsets_that_inspect_gives(command):
    with torch.device("meta"):
        empty = torch.nn.Linear(8, 3, bias=False)
    x, weight = torch.randn(2, 8), torch.randn(3, 8)
    ferrule.optimize(empty, (x,)).save("reserved.ferrule", instruction_sets=[ISA])
    (entry,) = json.loads(command("inspect --json reserved.ferrule"))["weights"]
    row = f"weight float32[3, 8] [8, 1] {entry['offset']} 96 reserved, "
    assert row + "missing" in " ".join(command("inspect reserved.ferrule").split())
    assert "weight" in command("bench reserved.ferrule", 1)
    with open("reserved.ferrule", "r+b") as file:
        file.seek(entry["offset"])
        file.write(weight.numpy().tobytes())
    assert row + "written" in " ".join(command("inspect reserved.ferrule").split())
    assert_matches(ferrule.load("reserved.ferrule")(x), x @ weight.t())


def test_bench(command):
    report = json.loads(command("bench model.ferrule -s ids=4x6 -t 1 -t 2 --seconds 0 --json"))
    assert report["generated"] == {"ids": [4, 6], "extra['gain']": [3]}
    assert [row["threads"] for row in report["timings"]] == [1, 2]
    assert all(r["least_ms"] <= r["median_ms"] <= r["most_ms"] for r in report["timings"])
    np.save("few.npy", np.zeros((2, 2), np.int64))
    text = command("bench model.ferrule --seconds 0 ids=few.npy")
    assert "generated extra['gain']: float32[3]" in text and "ids" not in text


def test_prefix(command, tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule._commands.prefix.PACKAGE", tmp_path)
    assert "cmake --install" in command("prefix", 1)
    (tmp_path / "include/ferrule").mkdir(parents=True)
    (tmp_path / "include/ferrule/runtime.h").touch()
    assert command("prefix") == f"{tmp_path}\n"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "choose a command"),
        ("frobnicate", 2, "invalid choice"),
        ("compile", 2, "MODEL.pt2"),
        ("compile model.pt2 --isa sse2", 2, "'sse2' is not one of"),
        ("compile model.pt2 -o model.pt2", 2, "would replace"),
        ("compile absent.pt2", 1, "absent.pt2 does not exist"),
        ("compile model.pt2 -o absent/model.ferrule", 1, "the folder absent does not exist"),
        ("compile model.ferrule -o other.ferrule", 1, "not a .pt2 file"),
        ("compile checkpoint.pt2", 1, "export the model"),
        ("compile damaged.pt2", 1, "cannot load damaged.pt2"),
        ("inspect absent.ferrule", 1, "absent.ferrule"),
        ("inspect model.pt2", 1, "model.pt2"),
        ("run", 2, "ferrule-run"),
        ("run model.pt2", 1, "model.pt2"),
        ("bench model.ferrule", 2, "--shape ids=2x2"),
        ("bench model.ferrule -s ids=4", 2, "is int64[?, ?]"),
        ("bench model.ferrule -s other=4", 2, "--shape names 'other'"),
        ("bench model.ferrule -s ids=99999999999x9", 2, "at most"),
        ("bench model.ferrule -s ids=4x10", 1, "ids"),
        ("bench model.ferrule -t 0", 2, "from 1 to 4096"),
    ],
)
def test_failures(line, status, message, command):
    if "checkpoint" in line:
        torch.save({"weight": torch.ones(2)}, "checkpoint.pt2")
    if "damaged" in line:
        with zipfile.ZipFile("model.pt2") as whole, zipfile.ZipFile("damaged.pt2", "w") as damaged:
            for name in whole.namelist():
                is_graph = "models/" in name or name.endswith("exported_program.json")
                damaged.writestr(name, whole.read(name)[: 9 if is_graph else None])
    assert message in command(line, status)


def test_only_compile_needs_torch(folder):
    def run(*arguments):
        script = (
            "import runpy, sys; sys.modules.update(torch=None, numpy=None); "
            "runpy.run_module('ferrule', run_name='__main__')"
        )
        line = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout + done.stderr

    assert run("inspect", "model.ferrule")[0] == 0
    assert run("run", "model.ferrule", "--describe")[0] == 0
    assert run("bench", "model.ferrule", "-s", "ids=2x2", "--seconds", "0")[0] == 0
    message = "ferrule: compiling needs PyTorch, which is not installed\n"
    assert run("compile", "model.pt2") == (1, message)
