"""Training under torch.compile: a forward and a backward graph, each compiled at its first call."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _compat, _compat_autograd, _dynamic_shapes, _saved_layouts, _unused_results
from ferrule._capture import Model
from ferrule._compat_operators import aten
from ferrule._contract import Contract
from ferrule._device_as_cpu import on_one_device
from ferrule._errors import FALLBACK_REMEDY, Cause, describe, refusal, summary
from ferrule._specializer import VARIANT_LIMIT, Specializer
from ferrule._target import Target
from ferrule._tuning.tuner import Tuner
from ferrule._variant import MISS
from ferrule._weights import Weights

Module = torch.fx.GraphModule


def is_needed(module: Module) -> bool:
    """Dynamo's guards cover the grad mode and `requires_grad`, so this is decided once."""
    if not (torch.is_grad_enabled() or any(_compat.grad_modes(module.graph))):
        return False
    # Dynamo's examples are in their state after the graph, so a tracked write shows as history.
    arguments = map(_compat.example_value, _placeholders(module))
    results = map(_compat.example_value, list(module.graph.nodes)[-1].all_input_nodes)
    return any(getattr(x, "requires_grad", False) for x in results) or any(
        getattr(x, "grad_fn", None) is not None for x in arguments
    )


def compile_graph(
    module: Module, examples: Sequence[Any], fallback: bool, tuner: Tuner | None, target: Target
) -> Callable[..., Any]:
    """Raises UnsupportedError if the gradients cannot be traced and there is no fallback."""
    training = _Training(_Options(fallback, tuner, target))
    try:
        function = _compat_autograd.differentiate(
            module, examples, training.forward, training.backward, training.partitioned
        )
    except _compat_autograd.DYNAMO_SIGNALS:
        raise
    except Exception as error:
        causes = (Cause(reason=f"its gradients cannot be traced: {summary(error)}"),)
        if not fallback:
            remedy = f"If you need none, call it under torch.no_grad(). {FALLBACK_REMEDY}"
            raise refusal(causes, remedy) from error
        message = f"ferrule: running the whole graph in PyTorch, because {describe(causes)}"
        warnings.warn(message, stacklevel=2)
        return module
    if training.gradient_count > 1:
        return _compat_autograd.with_missing_gradients(function)
    return function


def _placeholders(module: Module) -> list[torch.fx.Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def _let_views_copy(module: Module) -> None:
    """AOTAutograd chose its views by torch's shape functions, whose strides may not be eager's.

    Its graphs write through no view, so a copy serves where eager's strides allow none.
    """
    for node in module.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()


class _Options(NamedTuple):
    fallback: bool
    tuner: Tuner | None
    target: Target


class _Training:
    def __init__(self, options: _Options) -> None:
        self.gradient_count = 0
        self._options = options
        self._moved: dict[str, int] = {}  # the innermost axis of the saved tensors that get one

    def partitioned(self, backward: Module) -> None:
        nodes = _placeholders(backward)
        self.gradient_count = sum(map(_compat_autograd.is_gradient_of_result, nodes))

    def forward(self, module: Module, first_saved: int | None) -> _compat_autograd.Boxed:
        _compat_autograd.unwrap_effects(module)
        results = list(module.graph.nodes)[-1].args[0]
        saved = list(enumerate(results))[len(results) if first_saved is None else first_saved :]
        axes = _saved_layouts.channel_axes(module.graph)
        visible = set(results[:first_saved])
        moved = {i: axes[node] for i, node in saved if node in axes and node not in visible}
        self._moved = {results[i].name: axis for i, axis in moved.items()}
        _let_views_copy(module)

        def function(leaves: Sequence[Any]) -> list[Any]:
            values = list(module.forward(*leaves))
            for position, axis in moved.items():
                values[position] = _saved_layouts.with_innermost(values[position], axis)
            return values

        stage = _Stage(function, module, self._options)

        def call(args: list[Any]) -> list[Any]:
            # Autograd would give a view the history of its base, even one made by `detach`.
            values = list(stage(args))
            for i, value in enumerate(values[:first_saved]):
                if _compat.is_view(value) and not any(value is given for given in args):
                    values[i] = value.detach()
            return values

        return call

    def backward(self, module: Module) -> _compat_autograd.Boxed:
        _compat_autograd.unwrap_effects(module)
        _let_views_copy(module)
        nodes = _placeholders(module)
        incoming = [i for i, x in enumerate(nodes) if _compat_autograd.is_gradient_of_result(x)]
        stages: dict[tuple[int, ...], _Stage] = {}

        def call(args: list[Any]) -> Any:
            missing = tuple(position for position in incoming if args[position] is None)
            if missing not in stages:
                stages[missing] = self._backward_without(module, missing)
            for position in missing:
                args[position] = _unused_results.zeros(nodes, args, position)
            return _compat_autograd.without_second_derivatives(stages[missing](args))

        return call

    def _backward_without(self, module: Module, missing: tuple[int, ...]) -> "_Stage":
        nodes = _placeholders(module)
        moved = [i for i, node in enumerate(nodes) if node.name in self._moved or i in missing]
        pruned = _unused_results.prune(module, missing) if missing else module

        def function(leaves: Sequence[Any]) -> Any:
            # The graph's views rely on the strides that it was traced with.
            args = list(leaves)
            for i in moved:
                args[i] = _saved_layouts.as_traced(args[i], _compat.example_value(nodes[i]))
            return pruned.forward(*args)

        return _Stage(function, module, self._options)


class _Stage:
    """The forward or the backward. Its casts are already explicit, so autocast must stay out."""

    def __init__(
        self,
        function: Callable[[Sequence[Any]], Any],
        module: Module,
        options: _Options,
    ) -> None:
        self._function = function
        self._traced = on_one_device(function, module.graph, options.target.home)
        self._nodes = nodes = _placeholders(module)
        self._options = options
        # A contract lets only tensors and integers vary.
        self._constants = [
            position
            for position, node in enumerate(nodes)
            if isinstance(_compat.example_value(node), torch.SymFloat | torch.SymBool)
        ]
        self._specializers: dict[str, Specializer] = {}

    def __call__(self, args: list[Any]) -> Any:
        with _compat_autograd.without_autocast():
            key = repr([args[position] for position in self._constants])
            results = (self._specializers.get(key) or self._add(key, args))(args)
            return self._function(args) if results is MISS else results

    def _add(self, key: str, args: Sequence[Any]) -> Specializer:
        if len(self._specializers) >= VARIANT_LIMIT:
            self._specializers.clear()
        names = [node.name for node in self._nodes]
        contract = Contract(names, args, _dynamic_shapes.of_graph(self._nodes, args))
        fallback, tuner, target = self._options
        model = Model(
            self._traced, Weights(live=True), from_dynamo=True, tuner=tuner, target=target
        )
        specializer = self._specializers[key] = Specializer(model, contract, fallback)
        return specializer
