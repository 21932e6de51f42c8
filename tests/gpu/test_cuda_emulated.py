"""The CUDA source and the calls to the driver, run on an emulator. It shows nothing about speed,
and is no stand-in for `make test-gpu`."""

import importlib.util
import json
import shlex
import subprocess
from pathlib import Path

import pytest
from gpu_cases import HERE, in_process

SOURCES = HERE / "emulator"


def nvidia_headers():
    spec = importlib.util.find_spec("nvidia")
    folders = map(Path, spec.submodule_search_locations if spec else ())
    found = [x for folder in folders for x in folder.glob("*/include/*.h")]
    headers = {x.name: x.parent for x in found if x.name in ("cuda.h", "nvrtc.h")}
    return headers.values() if len(headers) == 2 else pytest.skip("needs a CUDA build of torch")


def test_kernels_buffers_and_streams(tmp_path):
    compiler = ["c++", "-std=c++20", "-shared", "-fPIC", "-ffp-contract=off", f"-I{SOURCES}"]
    compiler += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    driver = tmp_path / "libcuda.so.1"
    settings = [
        f"-DEMULATOR_FOLDER={json.dumps(str(tmp_path))}",
        f"-DEMULATOR_COMPILE={json.dumps(shlex.join(compiler))}",
        *(f"-isystem{folder}" for folder in nvidia_headers()),
    ]
    subprocess.run([*compiler, *settings, SOURCES / "driver.cpp", "-o", driver], check=True)
    (tmp_path / "libnvrtc.so").symlink_to(driver)
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "FERRULE_CACHE_DIR": str(tmp_path / "cache")}
    done = in_process(environment, HERE / "emulated_cuda.py", driver)
    assert done.returncode == 0, done.stderr
