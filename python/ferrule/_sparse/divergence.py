"""Finds the first operator of a sparse model whose compiled result differs from eager's.

PyTorch cannot replay Ferrule's sparse operators. So the model runs in eager, and each operator is
also compiled alone, for the operands that it has there.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule import _compat, _lowering, _source
from ferrule._capture import Model
from ferrule._contract import Contract
from ferrule._copies import copy_all
from ferrule._divergence import Divergence
from ferrule._errors import UnsupportedError
from ferrule._specializer import Specializer
from ferrule._tolerance import Reference, widen
from ferrule._trace import Call, find, substitute
from ferrule._weights import Weights


def first_divergence(
    run: Callable[[], object], lowerings: _lowering.Lowerings
) -> Divergence | None:
    """`run` calls the model in eager."""
    comparer = _Comparer(lowerings)
    # In inference mode composite operators arrive whole, as they do in a capture.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(), comparer:
        run()
    return comparer.found


class _Comparer(_compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, lowerings: _lowering.Lowerings) -> None:
        super().__init__()
        self.found: Divergence | None = None
        self._lowerings = lowerings

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.found is None and _has_one_answer(operator):
            call = Call(operator, args, kwargs, [], _source.current())
            with contextlib.suppress(UnsupportedError):
                if (difference := self._difference(call)) is not None:
                    self.found = Divergence(call, difference, False)
        return operator(*args, **kwargs)

    def _difference(self, call: Call) -> str | None:
        def function(leaves: Sequence[Any]) -> list[Any]:
            remaining = iter(leaves)
            args, kwargs = substitute(
                torch.Tensor, lambda _: next(remaining), call.args, call.kwargs
            )
            return find(torch.Tensor, [call.operator(*args, **kwargs)])

        def eager(wide: bool) -> dict[int, Any]:
            return dict(enumerate(function(copy_all(tensors, widen if wide else torch.clone))))

        tensors = find(torch.Tensor, [*call.args, *call.kwargs.values()])
        reference = Reference(eager)
        if not reference.results:
            return None
        contract = Contract(
            ["operand"] * len(tensors), tensors, [(None,) * x.dim() for x in tensors]
        )
        model = Model(function, Weights(live=False), lowerings=self._lowerings)
        results = Specializer(model, contract, fallback=False)(copy_all(tensors))
        return next(filter(None, map(reference.difference, reference.results, results)), None)


def _has_one_answer(operator: Any) -> bool:
    return (
        isinstance(operator, _compat.Operator)
        and torch.Tag.nondeterministic_seeded not in operator.tags
        and "empty" not in operator.name()
    )
