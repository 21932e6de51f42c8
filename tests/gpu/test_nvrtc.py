"""NVRTC compiles every kernel for CUDA. That needs no GPU."""

import struct

import pytest
from gpu_cases import CASES, build
from gpu_models import MODELS, load

import ferrule
from ferrule import _native, _target

pytestmark = pytest.mark.skipif(not _target.load_nvrtc(), reason="needs NVRTC")

UNITS = {80: 108, 90: 132}  # of an A100 and an H100
CUDA_MACHINE = 190


def check_cubins(texts):
    assert texts
    for text in texts:
        for architecture, units in UNITS.items():
            limits = f"threads=1024 local=49152 units={units} architecture={architecture}"
            code = _native.compile(text, f"cuda {limits}")
            [machine] = struct.unpack_from("<H", code, code.index(b"\x7fELF") + 18)
            assert machine == CUDA_MACHINE
            assert f".target sm_{architecture}".encode() in code


@pytest.mark.parametrize("name", MODELS)
def test_a_model_compiles(name, captures):
    model, arguments = load(name)
    ferrule.optimize(model, (), arguments)
    check_cubins(captures)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_compiles(name, captures):
    ferrule.optimize(*build(name))
    check_cubins(captures)
