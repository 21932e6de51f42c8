"""`kernel` and the Kernel that it returns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule import _compat, _compat_observers, _tree
from ferrule._errors import Error, summary
from ferrule._example import Example
from ferrule._kernel import gradients, operator, schema
from ferrule._kernel.effects import Checked
from ferrule._kernel.programs import Programs

_TRACED = (*_compat.SYMBOLIC, _compat.FakeTensor)


class Kernel:
    """A compiled function. Call it as you would call the function. `ferrule.kernel` makes one."""

    __module__ = "ferrule"
    # Without a `__dict__`, the snapshot of a model that calls a kernel does not copy it.
    __slots__ = ("_effects", "_examples", "_fn", "_function", "_programs", "_signature")

    def __init__(self, example: Example) -> None:
        self._fn = example.function
        self._signature = example.signature
        self._function = example.model.function
        names = self._signature.paths
        checked = Checked(self._function, names)
        model = dataclasses.replace(example.model, function=checked)
        self._programs = Programs(model, names, example.leaves)
        assert checked.effects is not None
        self._effects = checked.effects
        self._examples = [
            torch.empty_like(leaf, device="meta") if isinstance(leaf, torch.Tensor) else leaf
            for leaf in example.leaves
        ]
        if not self._effects.written and self._effects.returns == "()":
            raise Error(
                "the function writes to no argument and returns nothing; "
                "write with out.copy_(...) or out[...] = ..., since out = ... only binds a name"
            )

    @property
    def writes(self) -> tuple[str, ...]:
        """The names of the arguments that a call may write to."""
        return tuple(self._signature.paths[index] for index in sorted(self._effects.written))

    @_compat.outside_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        is_flat = len(args) == signature.flat_count and not kwargs
        leaves = args if is_flat else signature.flatten(args, kwargs)
        if any(isinstance(leaf, _TRACED) for leaf in leaves) or _compat_observers.is_traced():
            return self._function(leaves)  # which becomes a part of the graph being captured
        if _compat_observers.have_tangents(leaves):
            raise _compat_observers.without_tangents("a ferrule.kernel")
        if sources := gradients.tracked(leaves):
            gradients.mark_written([leaves[index] for index in self._effects.written], sources)
            with torch.no_grad():
                result = self._programs(leaves)
            return gradients.mark_results(result, leaves, sources)
        return self._programs(leaves)

    def register(self, name: str) -> _compat.Operator:
        """Defines the torch.library operator "namespace::name", and returns it.

        Its schema follows the example, and declares the arguments that the function writes.
        """
        written, returns, obstacle = self._effects
        trees: Mapping[str, _tree.Tree | None] = self._signature.trees
        try:
            parameters = schema.parameters(self._fn, trees, self._examples, written)
            if returns is None:
                raise schema.InexpressibleError(obstacle)
            if returns != "()":
                self._check_inference()
        except schema.InexpressibleError as error:
            raise Error(f"the kernel cannot be the operator {name}, because {error}") from None
        return operator.define(name, parameters, returns, written, self._function, self._programs)

    def _check_inference(self) -> None:
        fakes = _compat.Fakes()
        leaves = [
            fakes.tensor(x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else x
            for x in self._examples
        ]
        infer: Any = operator.infer_results
        try:
            fakes.run(infer, [self._function, leaves, self._effects.written], {})
        except Exception as error:
            raise schema.InexpressibleError(
                f"the sizes of its results cannot be found without data ({summary(error)}); "
                "write them into arguments instead"
            ) from None


def kernel(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> Kernel:
    """Compiles a function that writes into its arguments.

    `args` and `kwargs` are an example call, and are not changed. Later calls may have other
    sizes, strides, dtypes and numbers. Raises UnsupportedError if it cannot be compiled exactly.
    """
    if isinstance(fn, torch.nn.Module | torch.export.ExportedProgram):
        raise Error(f"kernel takes a function; compile a {type(fn).__name__} with ferrule.optimize")
    return Kernel(Example(fn, args, kwargs))
