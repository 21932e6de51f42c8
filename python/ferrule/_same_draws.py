"""Gives eager PyTorch a compiled call's random numbers, so that the two can be compared."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule import _compat, _random
from ferrule._capture import Model
from ferrule._contract import Contract
from ferrule._errors import Error, UnsupportedError
from ferrule._specializer import QuietSpecializer
from ferrule._trace import find, substitute
from ferrule._weights import Weights

Run = Callable[[bool], Mapping[Any, Any]]


def with_same_draws(run: Run, seed: _random.Seed) -> Run:
    """`run(wide)` is eager's side of a comparison. `seed` is that of the compiled side."""

    def seeded(wide: bool) -> Mapping[Any, Any]:
        if wide:
            raise Error("float64 would draw other random numbers")
        with _CompiledDraws(seed):
            return run(wide)

    with torch.random.fork_rng(devices=[]):
        seed.get()
    return seeded


class _CompiledDraws(_compat.TorchDispatchMode):
    """Compiles each random operator alone, with the stream that it has in the whole model."""

    supports_higher_order_operators = True

    def __init__(self, seed: _random.Seed) -> None:
        super().__init__()
        self._seed = seed

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, _compat.Operator) or not _random.draws(operator, args, kwargs):
            return operator(*args, **kwargs)
        if _compat.is_composite(operator):
            with self:
                return _compat.run_composite(operator, False, *args, **kwargs)

        def function(leaves: Sequence[Any]) -> Any:
            remaining = iter(leaves)
            given, named = substitute(torch.Tensor, lambda _: next(remaining), args, kwargs)
            return operator(*given, **named)

        tensors = [x.detach() for x in find(torch.Tensor, [*args, *kwargs.values()])]
        contract = Contract(
            ["operand"] * len(tensors), tensors, [(None,) * x.dim() for x in tensors]
        )
        alone = QuietSpecializer(Model(function, Weights(live=False)), contract, fallback=False)
        try:
            variant = alone.compile(tensors)
        except UnsupportedError:
            return operator(*args, **kwargs)
        result = alone(tensors, self._seed)
        self._seed = self._seed.skip(variant.streams)
        return result
