"""The private torch APIs, and the files of its package, that list its operators."""

import importlib
from pathlib import Path

import torch


def registered_schemas() -> list[str]:
    """Of every operator that `torch.ops` can reach."""
    importlib.import_module("torch._prims")  # it registers its operators from Python
    return [str(schema) for schema in torch._C._jit_get_all_schemas()]


def dispatched_operators() -> set[str]:
    """The names of those that take kernels. The others exist only in TorchScript's interpreter."""
    return set(torch._C._dispatch_get_all_op_names())


def native_declarations() -> Path | None:
    """RegistrationDeclarations.h or, in a build without headers, native_functions.yaml."""
    package = Path(torch.__file__).parent
    candidates = [
        package / "include/ATen/RegistrationDeclarations.h",
        package.parent / "torchgen/packaged/ATen/native/native_functions.yaml",
    ]
    return next((path for path in candidates if path.is_file()), None)
