"""Capture knows only the CPU. A model whose tensors are on a GPU is traced as if they were not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._errors import Cause, refusal
from ferrule._trace import find

# All three are equal. A traced tensor's `device` is one of the last two, which says by its
# identity where eager would have the tensor: on the GPU, or away from it, on the real CPU.
_CPU, _HOME, _AWAY = (torch.device("cpu") for _ in range(3))


class DeviceAsCpu(torch.overrides.TorchFunctionMode):
    def __init__(self, home: torch.device, leaves: Sequence[Any], fakes: Sequence[Any]) -> None:
        super().__init__()
        self._home = home
        self._default = torch.get_default_device()
        for leaf, fake in zip(leaves, fakes, strict=True):
            if isinstance(leaf, torch.Tensor):
                _mark(fake, _is_away(leaf))

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(map(torch.is_autocast_enabled, ("cpu", self._home.type))):
            reason = f"autocast is not supported on {self._home.type}; convert the model instead"
            raise refusal([Cause(reason=reason)])
        kwargs = dict(kwargs or {})
        place = self._destination(function, args, kwargs)
        operands = find(torch.Tensor, [*args, *kwargs.values()])
        is_away = all(map(_is_away, (operands or [self._default]) if place is None else [place]))
        if "device" in kwargs:
            kwargs["device"] = self._moved(kwargs["device"])
        if function is torch.Tensor.to or any(isinstance(x, torch.device) for x in args):
            args = list(map(self._moved, args))
        is_upload = getattr(function, "__name__", "") == self._home.type  # `x.cuda()`
        is_upload &= len(args) == 1 and kwargs.keys() <= {"non_blocking"}
        result = args[0] if is_upload else function(*args, **kwargs)
        if place is not None and operands and result is operands[0] and _is_away(result) != is_away:
            result = result.clone()  # a later write must not reach its source
        for tensor in find(torch.Tensor, [result]):
            is_operand = any(tensor is x for x in operands)
            _mark(tensor, _is_away(tensor) if is_operand else is_away)
        return result

    def _destination(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The device that the call asks for, a tensor on it, or None."""
        name = getattr(function, "__name__", "")
        if name in ("cpu", self._home.type):
            return name
        if name in ("to", "type_as"):
            places = find(torch.Tensor | torch.device | str, [*args[1:], *kwargs.values()])
            return places[0] if places else None
        return kwargs.get("device")

    def _moved(self, value: Any) -> Any:
        names = (self._home.type, str(self._home))
        return _CPU if isinstance(value, str | torch.device) and str(value) in names else value


def _is_away(place: Any) -> bool:
    """Of a tensor or a device."""
    if isinstance(place, _compat.FakeTensor):
        return place.device is _AWAY
    if isinstance(place, torch.Tensor):
        return type(place) in (torch.Tensor, torch.nn.Parameter) and place.is_cpu
    return place is not _HOME and str(place) == "cpu"


def _mark(tensor: torch.Tensor, is_away: bool) -> None:
    if isinstance(tensor, _compat.FakeTensor) and tensor.device == _CPU:
        _compat.set_fake_device(tensor, _AWAY if is_away else _HOME)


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
