"""Times the steps of a compiled call, for work on Ferrule itself."""

from typing import Any

import torch

from ferrule import _compile, _native
from ferrule._errors import Error
from ferrule._module import Module


def profile(fast: Module, /, *args: Any, **kwargs: Any) -> list[tuple[str, float]]:
    """The label and seconds of each step. The call runs twice, the first time to warm up."""
    fast(*args, **kwargs)
    variants = fast._specializer.variants  # the one that just ran comes first
    inputs = variants[0].inputs(fast._signature.flatten(args, kwargs)) if variants else None
    if inputs is None or not isinstance(variants[0].program, _native.Program):
        raise Error("this call falls back to PyTorch, so its steps cannot be timed")
    with _compile.public_errors():
        return variants[0].program.profile(inputs, torch.get_num_threads())
