"""The private torch APIs that run one of eager's own kernels during a trace."""

from typing import Any

import torch

from ferrule._compat import Operator


def run_portable_kernel(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the definition that serves every device, which can only call other operators."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
