"""The checks of test_cuda_emulated.py, which runs this with the path of the emulated driver."""

import ctypes
import gc
import sys
from pathlib import Path

import numpy
import pytest
import torch
from gpu_cases import CASES, check
from support import assert_matches
from test_dlpack import Producer

import ferrule
from ferrule import _compat_devices, _native

DLPACK_CUDA = 2
STREAM = 77
FOLDER = Path(sys.argv[1]).parent
driver = ctypes.CDLL(sys.argv[1])


def on_device(*values):
    """Three floats of another library's."""
    address, data = ctypes.c_uint64(), (ctypes.c_float * 4)(0, *values)
    assert driver.cuCtxPushCurrent_v2(1) == driver.cuMemAlloc_v2(ctypes.byref(address), 16) == 0
    assert driver.cuMemcpyHtoDAsync_v2(address, data, 16, None) == driver.cuCtxSynchronize() == 0
    driver.cuCtxPopCurrent_v2(None)
    return Producer(data=address.value, device=(DLPACK_CUDA, 0))


def check_the_limits():
    limits = "cuda threads=1024 local=49152 units=3 lanes=1 float64=1 architecture=86"
    assert _native.device("cuda", -1) == ["cuda:0 (emulator)", limits]


def check_that_buffers_stay_on_the_device():
    def function(x):
        return x.add_(1) * 2, x.bfloat16()

    ferrule.optimize(function, (torch.ones(3),), target="cuda").save(FOLDER / "model")
    model, theirs = ferrule.load(FOLDER / "model"), on_device(1, 2, 3)
    x, before = _native.Tensor(theirs), driver.emulatorTransferred()
    doubled, _ = model(x)
    again, half = model(doubled)
    assert driver.emulatorTransferred() == before
    assert again.__dlpack_device__() == (DLPACK_CUDA, 0)
    interface = half.__cuda_array_interface__
    assert (interface["typestr"], interface["shape"], interface["strides"]) == ("<V2", (3,), (2,))
    assert again.__cuda_array_interface__["typestr"] == "<f4"
    assert numpy.from_dlpack(again, device="cpu", copy=True).tolist() == [10, 14, 18]
    assert numpy.from_dlpack(x, device="cpu", copy=True).tolist() == [2, 3, 4]


def check_that_work_goes_to_the_hosts_stream():
    ferrule._compile.new_host.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compat_devices, "stream_of", lambda device: lambda: STREAM)
        fast = ferrule.optimize(torch.neg, (torch.ones(3),), target="cuda")
    assert_matches(fast(torch.ones(3)), -torch.ones(3))
    assert driver.emulatorLaunches(STREAM) == 1


def check_that_only_arguments_and_results_are_copied():
    layers = torch.nn.Sequential(torch.nn.Linear(8, 90), torch.nn.Linear(90, 4))
    fast = ferrule.optimize(layers, (torch.ones(8),), target="cuda")
    before = driver.emulatorTransferred()
    assert_matches(fast(torch.ones(8)), layers(torch.ones(8)))
    assert driver.emulatorTransferred() - before == (8 + 4) * 4


def check_running_out_of_memory():
    x = torch.ones(4)
    outer = ferrule.optimize(lambda x: x[:, None] * x, (x,), dynamic_shapes=True, target="cuda")
    with pytest.raises(MemoryError, match=r"out of memory on cuda:0 .*CUDA status 2"):
        outer(torch.ones(9000))
    assert outer(x).sum() == 16


check_the_limits()
for name in CASES:
    check(name, "cuda")
check_that_only_arguments_and_results_are_copied()
check_running_out_of_memory()
check_that_work_goes_to_the_hosts_stream()
gc.collect()
assert driver.emulatorAllocated() == 0
check_that_buffers_stay_on_the_device()
