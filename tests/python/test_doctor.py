"""`ferrule doctor`. What it says of operators is in test_drift.py."""

import json
import platform
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import ferrule
from ferrule import _drift, _native
from ferrule._commands import doctor
from ferrule._commands.main import main


@pytest.fixture(autouse=True)
def no_survey(monkeypatch):
    monkeypatch.setattr(_drift, "survey", lambda: ({}, {}))


def examine(capsys):
    status = main(["doctor", "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_a_sound_installation(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    ferrule.optimize(torch.sin, (torch.ones(3),))
    [program] = tmp_path.iterdir()
    status, report = examine(capsys)
    assert (status, report["problems"], report["compiles"]) == (0, [], True)
    assert torch.__version__.startswith(report["versions"]["torch"].partition("+")[0])
    assert report["versions"]["python"] == platform.python_version()
    assert report["cpu"]["instruction_sets"] == _native.instruction_sets()
    assert {"avx2", "asimd"} & set(report["cpu"]["features"])
    assert report["devices"][0] == "cpu"
    assert (report["cache"]["programs"], report["cache"]["bytes"]) == (1, program.stat().st_size)
    assert list(tmp_path.iterdir()) == [program]

    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert f"{tmp_path}: 1 program," in text and text.endswith("No problems found.\n")


@pytest.mark.parametrize(
    ("variable", "value", "problem"),
    [
        ("FERRULE_CACHE_DIR", f"{__file__}/cache", "the cache cannot be written"),
        ("FERRULE_CACHE_BYTES", "1 GB", "FERRULE_CACHE_BYTES must be a whole number"),
        ("FERRULE_ISA", "mmx", "FERRULE_ISA is 'mmx'"),
    ],
)
def test_a_bad_setting_is_a_problem(monkeypatch, capsys, variable, value, problem):
    monkeypatch.setenv(variable, value)
    status, report = examine(capsys)
    assert status == 1 and len(report["problems"]) == 1 and problem in report["problems"][0]
    assert main(["doctor"]) == 1
    assert problem in capsys.readouterr().out


def test_a_package_is_found_under_another_name(monkeypatch, tmp_path):
    def version(name):
        if name == "triton":
            raise metadata.PackageNotFoundError(name)
        return "7.7" if name == "pytorch-triton" else real(name)

    real = metadata.version
    (tmp_path / "triton.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(metadata, "packages_distributions", lambda: {"triton": ["pytorch-triton"]})
    assert doctor._versions()["triton"] == "7.7"


def test_a_problem_does_not_steer_the_terminal(monkeypatch, capsys):
    def fail():
        raise RuntimeError("\x1b[2J")

    monkeypatch.setattr(_drift, "survey", fail)
    assert main(["doctor"]) == 1
    assert r"RuntimeError: \x1b[2J" in capsys.readouterr().out


def test_without_torch():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "from ferrule._commands.main import main; sys.exit(main(['doctor']))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "did not run" in done.stdout and "not checked" in done.stdout
