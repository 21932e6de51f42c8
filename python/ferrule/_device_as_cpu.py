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
        self._fetched: list[torch.Tensor] = []  # what the model has moved to the real CPU

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(map(torch.is_autocast_enabled, ("cpu", self._home.type))):
            reason = f"autocast is not supported on {self._home.type}; convert the model instead"
            raise refusal([Cause(reason=reason)])
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name in ("cpu", self._home.type) and len(args) == 1 and not kwargs:
            return self._transfer(args[0], args[0], name == "cpu")
        given = (*args[1:], *kwargs.values()) if function is torch.Tensor.to else ()
        places = [x for x in given if isinstance(x, str | torch.device)]
        if "device" in kwargs:
            kwargs["device"] = self._moved(kwargs["device"])
        if function is torch.Tensor.to or any(isinstance(x, torch.device) for x in args):
            args = list(map(self._moved, args))
        result = function(*args, **kwargs)
        if not places or places[0] == _CPU:  # which is also what `x.device` gives here
            return result
        return self._transfer(args[0], result, places[0] == "cpu")

    def _is_fetched(self, tensor: torch.Tensor) -> bool:
        return any(tensor is x for x in self._fetched)

    def _transfer(self, source: torch.Tensor, result: torch.Tensor, to_cpu: bool) -> torch.Tensor:
        """Between devices it is a copy, which later writes must not mistake for its source."""
        if result is source and to_cpu != self._is_fetched(source):
            result = source.clone()
        if to_cpu:
            self._fetched.append(result)
        return result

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
