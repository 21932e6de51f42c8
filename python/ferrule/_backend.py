"""The torch.compile backend.

Each of Dynamo's graphs is captured at its first call, when real tensors and the real autocast
state are at hand, and where an UnsupportedError reaches the user unwrapped.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule import (
    _compat,
    _compat_observers,
    _dynamic_shapes,
    _float_arithmetic,
    _options,
    _training,
)
from ferrule._capture import Model
from ferrule._contract import Contract
from ferrule._device_as_cpu import on_one_device
from ferrule._errors import Error
from ferrule._specializer import Specializer
from ferrule._target import Target
from ferrule._tuning.tuner import Tuner
from ferrule._variant import MISS
from ferrule._weights import Weights

# Dynamo reuses a graph for every module of the same class, and each has weights of its own.
_FROZEN_LIMIT = 64


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    settings: dict[str, Any] = {
        "fallback": True,
        "freeze": False,
        "precision": None,
        "tune": False,
        **(options or {}),
    }
    try:
        _options.check(**settings)
        trains = _training.is_needed(module)
        target = Target.of(settings.get("target"), example_inputs, settings["precision"])
        tuner = Tuner.of(settings["tune"], expects_more=trains)
        if mode not in (None, "default"):
            raise Error(f"mode={mode!r} is not available; pass options instead")
        if trains:
            if settings["precision"] is not None:
                raise Error(
                    f"precision={settings['precision']!r} is for inference; call the model under "
                    "torch.no_grad(), or train it under torch.autocast"
                )
            return _training.compile_graph(
                module, example_inputs, settings["fallback"], tuner, target
            )
    except Error as error:
        return _raising(error)
    _float_arithmetic.preserve(module)
    fallback, freeze, precision = settings["fallback"], settings["freeze"], settings["precision"]
    return _Graph(module, example_inputs, fallback, freeze, precision, tuner, target).call


def _raising(error: Error) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        raise error

    return call


class _Graph:
    def __init__(
        self,
        module: torch.fx.GraphModule,
        examples: Sequence[Any],
        fallback: bool,
        freeze: bool,
        precision: str | None,
        tuner: Tuner | None,
        target: Target,
    ) -> None:
        self._module = module
        self._fallback = fallback
        self._precision = precision
        self._tuner = tuner
        self._target = target
        nodes = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._names = [_compat.placeholder_name(node) for node in nodes]
        self._dims = _dynamic_shapes.of_graph(nodes, examples)
        self._grad_mode_after = next(reversed(_compat.grad_modes(module.graph)), None)
        self._live: Specializer | None = None
        self._frozen: dict[tuple[int, ...], _Frozen] = {}
        self._freezable = [
            index
            for index, node in enumerate(nodes)
            if freeze
            and _compat.is_module_state(node, examples[index])
            and not any(self._dims[index])
        ]

    def call(self, *args: Any) -> Any:
        if _compat_observers.have_tangents(args):
            if not self._fallback:
                raise _compat_observers.without_tangents("compiled code")
            warnings.warn("ferrule: a graph with dual tensors runs in PyTorch", stacklevel=2)
            return self._module(*args)
        result = self._run(args)
        if result is MISS:
            return self._module(*args)
        if self._grad_mode_after is not None:
            torch.set_grad_enabled(self._grad_mode_after)
        return result

    def _run(self, args: Sequence[Any]) -> Any:
        if self._freezable and (frozen := self._frozen_for(args)) is not None:
            return frozen.specializer([args[index] for index in frozen.live])
        return self._live_for(args)(args)

    def _live_for(self, args: Sequence[Any]) -> Specializer:
        if self._live is None:
            self._live = self._specializer(args, range(len(args)), Weights(live=True))
        return self._live

    def _frozen_for(self, args: Sequence[Any]) -> "_Frozen | None":
        key = tuple([id(args[index]) for index in self._freezable])
        frozen = self._frozen.get(key)
        if frozen is None and len(self._frozen) < _FROZEN_LIMIT:
            frozen = self._frozen[key] = self._freeze(args)
        if frozen is None or frozen.holds():
            return frozen
        # Buffers that something writes to are state, and state is never frozen.
        parameters = [i for i in self._freezable if isinstance(args[i], torch.nn.Parameter)]
        self._freezable = parameters if parameters != self._freezable else []
        self._frozen.clear()
        return self._frozen_for(args) if self._freezable else None

    def _freeze(self, args: Sequence[Any]) -> "_Frozen":
        weights = Weights(live=False)
        tensors = {index: args[index] for index in self._freezable}
        for index, tensor in tensors.items():
            weights.snapshot(tensor, self._names[index])
        live = [index for index in range(len(args)) if index not in tensors]
        specializer = self._specializer(args, live, weights)
        specializer.ensure([args[index] for index in live])
        return _Frozen(specializer, live, list(tensors.values()))

    def _specializer(
        self, args: Sequence[Any], live: Sequence[int], weights: Weights
    ) -> Specializer:
        """The arguments that are not `live` stay as they are in `args`."""
        fixed = {index: args[index] for index in set(range(len(args))).difference(live)}

        def function(leaves: Sequence[Any]) -> Any:
            given = {**fixed, **dict(zip(live, leaves, strict=True))}
            return self._module.forward(*(given[index] for index in sorted(given)))

        names, dims = [self._names[i] for i in live], [self._dims[i] for i in live]
        contract = Contract(names, [args[i] for i in live], dims)
        model = Model(
            on_one_device(function, self._module.graph, self._target.home),
            weights,
            from_dynamo=True,
            precision=self._precision,
            tuner=self._tuner,
            target=self._target,
        )
        return Specializer(model, contract, self._fallback)


class _Frozen:
    """The graph with one module's weights as constants."""

    def __init__(
        self, specializer: Specializer, live: list[int], tensors: list[torch.Tensor]
    ) -> None:
        self.specializer = specializer
        self.live = live
        self._tensors = tensors  # kept so that their ids stay taken
        self._buffers = [item for item in tensors if not isinstance(item, torch.nn.Parameter)]
        self._versions = list(map(_compat.version, self._buffers))
        self._writes = bool(specializer.model.weights.written())

    def holds(self) -> bool:
        return not self._writes and list(map(_compat.version, self._buffers)) == self._versions
