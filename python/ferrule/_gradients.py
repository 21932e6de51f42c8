"""Gradients under torch.compile: the forward is compiled, and the backward reruns it in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._errors import Cause, refusal
from ferrule._specializer import Specializer
from ferrule._variant import MISS, Variant


class Gradients:
    def __init__(self, module: torch.fx.GraphModule, differentiable: list[bool]) -> None:
        self.module = module
        self.differentiable = differentiable
        self._enables_grad = any(_compat.grad_modes(module.graph))
        nodes = [node for node in module.graph.nodes if node.op == "placeholder"]
        # Dynamo's examples are in their state after the graph, writes included.
        self._tracked = [_requires_grad(node) for node in nodes]

    @staticmethod
    def if_needed(module: torch.fx.GraphModule) -> "Gradients | None":
        """Dynamo's guards cover `requires_grad`, so this is decided once."""
        nodes = list(module.graph.nodes)
        if not any(map(_requires_grad, nodes)):
            return None
        return Gradients(module, [_requires_grad(node) for node in nodes[-1].args[0]])

    def enabled(self) -> bool:
        return self._enables_grad or torch.is_grad_enabled()

    def check(self, variant: Variant, names: Sequence[str], args: Sequence[Any]) -> None:
        """Refuses writes that the backward could not take into account."""
        written = variant.written_arguments
        if not written:
            return
        storages = [_compat.storage_identity(x) for x in args if isinstance(x, torch.Tensor)]
        for index in written:
            if self._tracked[index]:
                reason = f"it writes to '{names[index]}', which needs gradients"
            elif storages.count(_compat.storage_identity(args[index])) > 1:
                reason = f"it needs gradients and writes to '{names[index]}', which shares memory"
            else:
                continue
            raise refusal([Cause(reason=reason)], "Call it under torch.no_grad().")

    def run(self, specializer: Specializer, args: Sequence[Any]) -> Any:
        if not any(self.differentiable):
            return specializer(args)
        call = _Call(self, specializer)
        with torch.enable_grad():
            try:
                return _Recompute.apply(call, *args)
            except _FallBackError:
                return MISS


class _FallBackError(Exception):
    """Leaves the autograd function, which cannot return MISS."""


class _Call:
    def __init__(self, gradients: Gradients, specializer: Specializer) -> None:
        self.gradients = gradients
        self.specializer = specializer
        self.grad_mode = torch.is_grad_enabled()
        self.autocast = _compat.autocast_now()


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *args: Any) -> tuple[Any, ...]:
        written = call.specializer.variants[0].written_arguments
        before = [x.clone() if i in written else x for i, x in enumerate(args)] if written else args
        results = call.specializer(args)
        if results is MISS:
            raise _FallBackError
        ctx.call, ctx.written = call, written
        # Inference tensors cannot be saved, and have no version to check.
        saved = [isinstance(x, torch.Tensor) and not x.is_inference() for x in before]
        ctx.others = {index: x for index, x in enumerate(before) if not saved[index]}
        ctx.save_for_backward(*[x if keep else None for x, keep in zip(before, saved, strict=True)])
        ctx.set_materialize_grads(False)
        # Autograd forbids later writes to a view that a function returns, and eager does not.
        results = tuple(x.detach() if _compat.is_view(x) else x for x in results)
        pairs = zip(results, call.gradients.differentiable, strict=True)
        ctx.mark_non_differentiable(
            *[x for x, wanted in pairs if isinstance(x, torch.Tensor) and not wanted]
        )
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        call: _Call = ctx.call
        needed = ctx.needs_input_grad[1:]
        with torch.enable_grad():
            args = [ctx.others.get(index, x) for index, x in enumerate(ctx.saved_tensors)]
            # The aliases keep the gradient of each argument apart, and stop it there.
            args = [x.view_as(x) if need else x for x, need in zip(args, needed, strict=True)]
            args = [x.clone() if index in ctx.written else x for index, x in enumerate(args)]
        with torch.set_grad_enabled(call.grad_mode), call.autocast():
            results = call.gradients.module(*args)
        pairs = [
            (result, gradient)
            for result, gradient in zip(results, gradients, strict=True)
            if gradient is not None and result.requires_grad
        ]
        if not pairs:
            return (None,) * (len(args) + 1)
        found = iter(
            torch.autograd.grad(
                [result for result, _ in pairs],
                [x for x, need in zip(args, needed, strict=True) if need],
                [gradient for _, gradient in pairs],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return None, *(next(found) if need else None for need in needed)


def _requires_grad(node: object) -> bool:
    example = _compat.example_value(node) if isinstance(node, torch.fx.Node) else None
    return isinstance(example, torch.Tensor) and example.requires_grad
