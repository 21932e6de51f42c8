"""What the figures were measured on, and how fast it can multiply, add and move memory."""

import contextlib
import functools
import os
import platform
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch

# OpenVINO follows oneDNN's setting. ONNX Runtime has none.
_AVX2 = {
    "FERRULE_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}


def describe() -> dict[str, str]:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = name[1] if name else platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    packages = ("torch", "transformers", "onnxruntime", "openvino")
    setting = {"CPU": f"{processor} ({os.cpu_count()} logical cores, {vectors})"}
    return setting | ({"held to": "AVX2"} if _is_held_to_avx2() else {}) | versions(packages)


def versions(packages: tuple[str, ...]) -> dict[str, str]:
    """Of those that are installed."""
    found = {}
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def fma_limit(threads: int) -> float:
    """FLOP/s of a loop that does nothing else, the best of many short trials."""
    return _probe("fma_probe.c", threads)


def fma_rate(threads: int) -> float:
    """The same loop's FLOP/s just now. The clock, and on a shared machine the neighbours, vary."""
    return _probe("fma_probe.c", threads, "now")


def bandwidth(threads: int) -> float:
    """Bytes per second from and to main memory, the best of several trials."""
    return _probe("bandwidth_probe.c", threads)


def hold_to_avx2() -> None:
    """Starts the program again, unless the libraries have already seen these settings."""
    if not _is_held_to_avx2():
        os.execve(sys.executable, sys.orig_argv, os.environ | _AVX2)


def _is_held_to_avx2() -> bool:
    return all(os.environ.get(name) == value for name, value in _AVX2.items())


def _probe(name: str, threads: int, *arguments: str) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    probe = Path(_built(name).name) / "probe"
    return float(subprocess.check_output([probe, *arguments], env=environment))


@functools.cache
def _built(name: str) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    flags += ["-mno-avx512f"] * (os.environ.get("FERRULE_ISA") == "avx2")
    source = Path(__file__).with_name(name)
    subprocess.run(["cc", *flags, source, "-o", Path(folder.name) / "probe"], check=True)
    return folder
