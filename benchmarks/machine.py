"""What the figures were measured on, and how fast it can multiply, add and move memory."""

import contextlib
import os
import platform
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import torch


def describe() -> dict[str, str]:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = name[1] if name else platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    packages = ("torch", "transformers", "onnxruntime", "openvino")
    return {"CPU": f"{processor} ({os.cpu_count()} logical cores, {vectors})"} | versions(packages)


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


def bandwidth(threads: int) -> float:
    """Bytes per second from and to main memory, the best of several trials."""
    return _probe("bandwidth_probe.c", threads)


def _probe(name: str, threads: int) -> float:
    source = Path(__file__).with_name(name)
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder) / "probe"
        subprocess.run(["cc", *flags, source, "-o", probe], check=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        return float(subprocess.check_output([probe], env=environment))
