"""The private torch APIs behind training: AOTAutograd, its partitioner and its autograd node."""

import contextlib
import dataclasses
import importlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import RestartAnalysis, SkipFrame

from ferrule import _compat
from ferrule._compat_operators import existing, named
from ferrule._errors import Error

# These tell Dynamo what to do next. Its other exceptions are failures like any other.
DYNAMO_SIGNALS = (RestartAnalysis, SkipFrame)

Module = torch.fx.GraphModule
Boxed = Callable[[list[Any]], Any]  # takes its arguments as one list


def differentiate(
    module: Module,
    examples: Sequence[Any],
    forward: Callable[[Module, int | None], Boxed],
    backward: Callable[[Module], Boxed],
    partitioned: Callable[[Module], object],
) -> Callable[..., Any]:
    """Traces Dynamo's graph and its gradients as two graphs of ATen operators.

    `forward` also gets the position of its first result that only the backward reads, if any does.
    `partitioned` sees the backward graph at once, and `backward` when it is first needed.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    first_saved = None

    def partition(joint: Module, inputs: Any, **settings: Any) -> tuple[Module, Module]:
        nonlocal first_saved
        first_saved = settings["num_fwd_outputs"]
        for node in joint.graph.nodes:
            # A checkpoint would draw these again from a restored generator. They are kept instead.
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                parts = [user for user in node.users if user.target is operator.getitem]
                for kept in (node, *parts):
                    kept.meta.pop("recompute", None)
        graphs = min_cut_rematerialization_partition(joint, inputs, **settings)
        partitioned(graphs[1])
        return graphs

    def compile_forward(graph: Module, _: Any) -> Boxed:
        # No saved tensor is ever overwritten, and saying so allows `retain_graph`.
        metadata: Any = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
        if hasattr(metadata, "bw_donated_idxs"):
            metadata.bw_donated_idxs = []
        return _boxed(forward(graph, first_saved))

    compiler = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=lambda graph, _: _boxed(backward(graph)),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with _backward_without_autocast(), _keeping_checks():
        _allow_measured_sizes()
        return compiler(module, examples)


def _backward_without_autocast() -> Any:
    """In eager, the forward's autocast does not reach the backward."""
    from torch._functorch import config

    if hasattr(config, "backward_pass_autocast"):
        return config.patch(backward_pass_autocast="off")
    plain, thread = torch.autograd.grad, threading.get_ident()

    def grad(*args: Any, **kwargs: Any) -> Any:
        with without_autocast() if threading.get_ident() == thread else contextlib.nullcontext():
            return plain(*args, **kwargs)

    return _compat.replaced(torch.autograd, "grad", grad)


@contextlib.contextmanager
def _keeping_checks() -> Iterator[None]:
    """Old versions drop the check for a singular matrix, since nothing reads a result of it."""
    effects: Any = importlib.import_module("torch._higher_order_ops.effects")
    check = existing("aten._linalg_check_errors.default")
    with contextlib.ExitStack() as stack:
        if check is None:
            pass
        elif hasattr(effects, "SIDE_EFFECTS"):
            if check not in effects.SIDE_EFFECTS:
                effects._register_effectful_op(check, effects._EffectType.ORDERED)
                stack.callback(effects._deregister_effectful_op, check)
        elif effects._get_effect(check) is None:
            handle = effects._register_effectful_op(check, effects._EffectType.ORDERED)
            stack.callback(handle.destroy)
        yield


def _allow_measured_sizes() -> None:
    """The gradient of `x[mask] = values` has a size that depends on data, and its forward none."""
    mode = getattr(torch._guards.TracingContext.try_get(), "fake_mode", None)
    if (shapes := getattr(mode, "shape_env", None)) is not None:
        shapes.settings = dataclasses.replace(
            shapes.settings, allow_dynamic_output_shape_ops=True, allow_scalar_outputs=True
        )


def _boxed(function: Boxed) -> Boxed:
    def call(args: list[Any]) -> Any:
        return function(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def is_gradient_of_result(node: torch.fx.Node) -> bool:
    """Whether a placeholder of the backward graph is an incoming gradient."""
    return "tangents" in str(node.target)


def with_missing_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the backward get None, not zeros, for a result that the loss does not depend on."""

    def call(*args: Any) -> Any:
        first = torch._C._autograd._get_sequence_nr()
        results = function(*args)
        if (node := _own_node(results, first)) is not None:
            node.set_materialize_grads(False)
        return results

    return call


def _own_node(results: Iterable[Any], first: int) -> Any:
    for result in results:
        if isinstance(result, torch.Tensor):
            node: Any = (result._base if _compat.is_view(result) else result).grad_fn  # type: ignore[union-attr]
            compiled = hasattr(getattr(node, "_forward_cls", None), "compiled_fw")
            if compiled and node._sequence_nr() >= first:
                return node
    return None


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise Error("torch.compile does not support double backward")


def without_second_derivatives(gradients: Sequence[Any]) -> Sequence[Any]:
    """Under `create_graph`, old versions may hand out gradients as if they were constants."""
    if not torch.is_grad_enabled():
        return gradients
    tracked = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    return [_NoSecondDerivative.apply(x, tracked) if torch.is_tensor(x) else x for x in gradients]


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def _call_beside_token(token: Any, function: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    result = function(*args, **kwargs)
    return token, *(result if isinstance(result, tuple) else [result])


def unwrap_effects(module: torch.fx.GraphModule) -> None:
    """AOTAutograd orders checks such as `linalg.inv`'s by a token. A trace keeps their order."""
    target = named("higher_order.with_effects")
    nodes = module.graph.find_nodes(op="call_function", target=target)
    for node in nodes:
        with module.graph.inserting_before(node):
            plain = module.graph.call_function(_call_beside_token, node.args, node.kwargs)
        node.replace_all_uses_with(plain, propagate_meta=True)
        module.graph.erase_node(node)
    if nodes:
        module.recompile()
