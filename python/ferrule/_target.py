"""Where a model's code runs, and where the tensors of its calls live."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ferrule import _native
from ferrule._errors import Error

_NAME = re.compile(r"cpu|(opencl|cuda)(?::(\d{1,4}))?")
_CPU = torch.device("cpu")
DEVICE_NAME = "ferrule"  # of `enable_device`
API_OF = {"cpu": "cpu", "cuda": "cuda", DEVICE_NAME: "opencl"}  # by torch's type of device


class Target(NamedTuple):
    api: str = "cpu"
    number: int = -1  # among the API's devices; -1 is the default one
    home: torch.device = _CPU  # of the arguments and results
    obstacle: str | None = None  # why the device that the arguments are on cannot be used

    @staticmethod
    def of(name: object, values: Iterable[Any] = (), precision: str | None = None) -> "Target":
        """Without a name, the device of the tensors among `values` decides."""
        devices = (x.device for x in values if isinstance(x, torch.Tensor))
        home = next((x for x in devices if API_OF.get(x.type, "cpu") != "cpu"), _CPU)
        if name is None:
            try:
                return Target.of(API_OF[home.type], values, precision)
            except Error as error:
                return Target(obstacle=str(error))
        target = Target.named(name)
        if API_OF[home.type] == target.api != "cpu":
            number = home.index if home.type == "cuda" else -1
            if target.number not in (-1, number):
                raise Error(f"the arguments are on {home}, so leave the number out of {name!r}")
            target = Target(target.api, number, home)
        if target.api != "cpu":
            if precision is not None:
                raise Error(f"precision={precision!r} is only for the cpu; convert the model")
            target.limits()  # says early what is missing
        return target

    @staticmethod
    def named(name: object) -> "Target":
        """Opens nothing."""
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if match is None:
            raise Error(
                f"target={name!r} is not available in this version; "
                "use 'cpu', 'opencl' or 'cuda', or one device such as 'opencl:1'"
            )
        return Target(match[1] or "cpu", int(match[2] or -1))

    def limits(self) -> str:
        """Of a GPU, as the compiler takes them."""
        try:
            limits = _native.device(self.api, self.number)[1]
        except _native.Error as error:
            raise Error(str(error)) from None
        if self.api == "cuda" and not load_nvrtc():
            raise Error(
                "compiling for CUDA needs NVRTC, but libnvrtc cannot be loaded; install a CUDA "
                "build of torch, or the CUDA toolkit, or pip install nvidia-cuda-nvrtc"
            )
        return " ".join([limits, *os.environ.get("FERRULE_DEVICE_LIMITS", "").split(",")]).strip()

    def torch_device(self) -> torch.device:
        """What torch calls the GPU."""
        return self.home if self.home != _CPU else _torch_device(self.api, self.number)

    def problem_with(self, tensor: torch.Tensor) -> str | None:
        if tensor.is_cpu or tensor.device == self.home:
            return None
        if self.obstacle is not None:
            return f"is on device {tensor.device}, and {self.obstacle}"
        if self.home != _CPU:
            return f"is on device {tensor.device}, but others are on {self.home}"
        remedy = f"pass target={API_OF[tensor.device.type]!r}, or move it to the cpu"
        return f"is on device {tensor.device}, but the target is {self.api!r}; {remedy}"


CPU = Target()


@functools.cache
def _torch_device(api: str, number: int) -> torch.device:
    label = _native.device(api, number)[0]
    return torch.device(label.partition(" ")[0] if api == "cuda" else DEVICE_NAME)


@functools.cache
def load_nvrtc() -> bool:
    """Torch's own copy lies in a Python package, where the compiler would not find it."""
    spec = importlib.util.find_spec("nvidia")
    folders = map(Path, (spec.submodule_search_locations if spec else None) or ())
    paths = [path for folder in folders for path in folder.glob("*/lib/libnvrtc.so.*")]
    wanted = f".so.{(torch.version.cuda or '').partition('.')[0]}"
    for path in sorted(paths, key=lambda path: not path.name.endswith(wanted)):
        with contextlib.suppress(OSError):
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return bool(ctypes.CDLL(str(path)))
    for suffix in (".13", ".12", ".11.2", ""):
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(f"libnvrtc.so{suffix}"))
    return False
