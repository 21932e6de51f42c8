"""Capture knows only the CPU. A model whose tensors are on a GPU is traced as if they were not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._errors import Cause, refusal

_CPU = torch.device("cpu")


class DeviceAsCpu(torch.overrides.TorchFunctionMode):
    def __init__(self, home: torch.device) -> None:
        super().__init__()
        self._home = home

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(map(torch.is_autocast_enabled, ("cpu", self._home.type))):
            reason = f"autocast is not supported on {self._home.type}; convert the model instead"
            raise refusal([Cause(reason=reason)])
        kwargs = dict(kwargs or {})
        if getattr(function, "__name__", "") == self._home.type and len(args) == 1 and not kwargs:
            return args[0]  # `x.cuda()`
        if "device" in kwargs:
            kwargs["device"] = self._moved(kwargs["device"])
        if function is torch.Tensor.to or any(isinstance(x, torch.device) for x in args):
            args = list(map(self._moved, args))
        return function(*args, **kwargs)

    def _moved(self, value: Any) -> Any:
        names = (self._home.type, str(self._home))
        return _CPU if isinstance(value, str | torch.device) and str(value) in names else value


def on_one_device(
    function: Callable[..., Any], graph: torch.fx.Graph, home: torch.device
) -> Callable[..., Any]:
    """A program's results are all on its GPU, so the function of any other graph refuses."""
    results = map(_compat.example_value, list(graph.nodes)[-1].all_input_nodes)
    others = [x.device for x in results if isinstance(x, torch.Tensor) and x.device != home]
    if home == _CPU or not others:
        return function

    def refuse(*args: Any) -> Any:
        raise refusal([Cause(reason=f"it runs on {home}, but has a result on {others[0]}")])

    return refuse
