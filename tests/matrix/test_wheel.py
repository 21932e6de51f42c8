"""The Ferrule under test is the installed wheel, and runs on the glibc that its tag names."""

import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import ferrule

PACKAGE = Path(ferrule.__file__).parent
MACHINE = platform.machine()
FETCHED = Path(__file__).parents[2] / f"build-portable/glibc/{MACHINE}-conda-linux-gnu/sysroot"

# Threads, files, and exceptions that are caught inside each library.
SCRIPT = """
import os, sys, numpy, pytest, torch, ferrule
from ferrule import _native

assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
torch.manual_seed(0)
model, x = torch.nn.Linear(256, 256).requires_grad_(False).eval(), torch.randn(256, 256)
ferrule.optimize(model, (x,)).save("model.ferrule")
loaded = ferrule.load("model.ferrule", threads=2)
torch.testing.assert_close(torch.from_numpy(loaded(x.numpy())), model(x))
with pytest.raises(ferrule.Error, match="not a"):
    ferrule.load(sys.executable)
with pytest.raises(_native.InvalidInput, match="line 1"):
    _native.compile("no graph", "avx2")
"""


def test_the_package_is_not_the_checkouts():
    assert PACKAGE.is_relative_to(sys.prefix)


def test_it_carries_the_notices_of_what_is_linked_in():
    notices = metadata.distribution("ferrule").read_text("licenses/THIRD_PARTY_NOTICES")
    assert "LLVM" in notices


def test_it_compiles_and_runs_on_glibc_2_28(tmp_path):
    if "manylinux_2_28" not in metadata.distribution("ferrule").read_text("WHEEL"):
        pytest.skip("this is not the portable wheel")
    libraries = Path(os.environ.get("SYSROOT") or FETCHED).resolve() / "lib64"
    if not (libraries / "ld-2.28.so").exists():
        pytest.skip("there is no glibc 2.28 here; `make portable-wheel` fetches one")
    if not Path(sys.prefix, "conda-meta").exists():
        pytest.skip("only conda-forge's Python is sure to start on glibc 2.28")

    def run(*command):
        # The system's libstdc++, which torch would load, needs the system's glibc.
        loader = [libraries / "ld-2.28.so", "--library-path", f"{libraries}:{sys.prefix}/lib"]
        return subprocess.run([*loader, *command], cwd=tmp_path, capture_output=True, text=True)

    result = run(sys.executable, "-c", SCRIPT)
    assert result.returncode == 0, result.stderr
    tool = PACKAGE / "bin/ferrule-run"
    assert "float32[256, 256]" in run(tool, "model.ferrule", "--describe").stdout
    assert "not a" in run(tool, sys.executable, "--describe").stderr
