"""What the figures were measured on, and how fast it can multiply and add."""

import os
import platform
import re
import subprocess
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch


def describe() -> dict[str, str]:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = name[1] if name else platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    packages = ("torch", "transformers", "onnxruntime", "openvino")
    return {"CPU": f"{processor} ({os.cpu_count()} logical cores, {vectors})"} | {
        package: metadata.version(package) for package in packages if find_spec(package)
    }


def fma_limit(threads: int) -> float:
    """FLOP/s of a loop that does nothing else, the best of many short trials."""
    source = Path(__file__).with_name("fma_probe.c")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder) / "probe"
        subprocess.run(["cc", *flags, source, "-o", probe], check=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        return float(subprocess.check_output([probe], env=environment))
