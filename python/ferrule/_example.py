"""A model and an example call, checked and made ready for capture."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule import _dynamic_shapes, _exported
from ferrule._capture import Model
from ferrule._contract import Contract
from ferrule._errors import Error
from ferrule._placeholders import MetaAsCpu, has_no_data, like
from ferrule._signature import Signature
from ferrule._snapshot import Snapshot
from ferrule._sparse.exported import check_counts_unseen
from ferrule._weights import Weights


class Example:
    def __init__(
        self,
        model: Callable[..., Any] | torch.export.ExportedProgram,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        dynamic_shapes: Any = None,
    ) -> None:
        if not isinstance(args, tuple | list):
            kind = type(args).__name__
            raise Error(f"args must be a tuple of example arguments, but is a {kind}")
        if not isinstance(kwargs, Mapping | None):
            kind = type(kwargs).__name__
            raise Error(f"kwargs must be a dict of example arguments, but is a {kind}")
        exported = model if isinstance(model, torch.export.ExportedProgram) else None
        if exported is not None:
            check_counts_unseen(exported)
        function: Any = model if exported is None else _exported.module_of(exported)
        if not callable(function):
            kind = type(model).__name__
            raise Error(f"the model must be a module or a function, but is a {kind}")

        is_module = isinstance(function, torch.nn.Module)
        self.function = function
        self.signature = Signature(function.forward if is_module else function, args, kwargs or {})
        self.leaves = self.signature.flatten(args, kwargs or {})
        if exported is not None and dynamic_shapes is None:
            dims = _dynamic_shapes.of_exported(exported, self.leaves)
        else:
            dims = _dynamic_shapes.parse(dynamic_shapes, self.signature, self.leaves)
        weights = Weights(live=False)
        self.snapshot = Snapshot(function, weights.snapshot)
        self.model = model_of(self.snapshot, self.signature, weights)
        self.contract = Contract(self.signature.paths, self.leaves, dims)

    def on_cpu(self) -> list[Any]:
        """The leaves. If the model has no data, its example needs none."""
        if all(weight.absent is None for weight in self.model.weights):
            return self.leaves
        return [like(leaf) if has_no_data(leaf) else leaf for leaf in self.leaves]


def model_of(snapshot: Snapshot, signature: Signature, weights: Weights) -> Model:
    flat = signature.flat(snapshot.model)

    def on_cpu(leaves: Sequence[Any]) -> Any:
        with MetaAsCpu():
            return flat(leaves)

    return Model(on_cpu if weights.from_meta else flat, weights, snapshot.state)
