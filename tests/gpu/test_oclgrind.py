"""Oclgrind simulates a GPU, and reports the races and stray accesses that PoCL would hide."""

from pathlib import Path

import pytest
from gpu_cases import CASES, HERE, in_process

DRIVERS = sorted(Path("/usr/lib").glob("**/oclgrind/liboclgrind-rt-icd.so"))
pytestmark = pytest.mark.skipif(not DRIVERS, reason="needs Oclgrind")


def simulate(folder, *arguments, **settings):
    """What the script printed, and what Oclgrind found."""
    log = folder / "log"
    (folder / "oclgrind.icd").write_text(f"{DRIVERS[0]}\n")
    settings = {"DATA_RACES": 1, "CHECK_API": 1, "LOG": log, "MAX_ERRORS": 5} | settings
    environment = {f"OCLGRIND_{name}": str(value) for name, value in settings.items()}
    environment |= {"OCL_ICD_VENDORS": str(folder), "FERRULE_DEVICE": "0"}
    return in_process(environment, *arguments), log.read_text()


def check(folder, names, **settings):
    done, findings = simulate(folder, HERE / "gpu_cases.py", "opencl", *names, **settings)
    assert (done.returncode, findings) == (0, ""), done.stderr + findings


def test_no_kernel_has_a_race_or_a_stray_access(tmp_path):
    check(tmp_path, CASES)


def test_kernels_fit_a_small_device(tmp_path):
    names = ["rows", "products", "thin products", "attention", "ordered", "sparse"]
    check(tmp_path, names, MAX_WGSIZE=24, LOCAL_MEM_SIZE=1024)


def test_a_missing_barrier_would_be_found(tmp_path):
    script = HERE / "gpu_cases.py"
    _, findings = simulate(tmp_path, script, "opencl", "rows", BUILD_OPTIONS="-Dbarrier=mem_fence")
    assert "data race" in findings


WITH_LITTLE_MEMORY = """
import pytest, torch, ferrule

x = torch.ones(4)
outer = ferrule.optimize(lambda x: x[:, None] * x, (x,), dynamic_shapes=True, target="opencl")
with pytest.raises(MemoryError, match=r"out of memory on opencl:0 .*a buffer holds at most"):
    outer(torch.ones(1000))
assert outer(x).sum() == 16

many = lambda x: [(x[:, None] * x).add_(n) for n in range(9)]
with pytest.raises(MemoryError, match="more bytes are needed.*use a smaller batch"):
    ferrule.optimize(many, (torch.ones(200),), target="opencl")(torch.ones(200))
assert outer(x).sum() == 16
"""


def test_running_out_of_memory_is_an_error_that_does_no_harm(tmp_path):
    done, findings = simulate(tmp_path, "-c", WITH_LITTLE_MEMORY, GLOBAL_MEM_SIZE=2**20)
    assert (done.returncode, findings) == (0, ""), done.stderr + findings
