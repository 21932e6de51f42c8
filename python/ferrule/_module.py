"""`optimize` and the Module that it returns."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from ferrule import _compat, _dynamic_shapes, _no_gradients, _options
from ferrule._contract import Contract
from ferrule._errors import Error, UnsupportedError, refusal
from ferrule._example import Example
from ferrule._signature import Signature
from ferrule._source import Source
from ferrule._specializer import Specializer
from ferrule._variant import MISS, Variant

_Tensor = torch.Tensor


class Module(torch.nn.Module):
    """A compiled model. Call it as you would call the model. `ferrule.optimize` makes one."""

    __module__ = "ferrule"

    def __init__(
        self, signature: Signature, specializer: Specializer, eager: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.training = False
        self._signature = signature
        self._specializer = specializer
        # Not a submodule: its tensors are the programs' weights, which must never change.
        self._eager = functools.partial(eager)
        contract = specializer.contract
        self._tensors = [i for i in range(len(contract.names)) if contract.is_tensor(i)]
        for name, tensor in specializer.model.weights.state().items():
            self._expose(name, tensor)

    @_compat.outside_dynamo
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        specializer = self._specializer
        if not specializer.variants:
            return self._guarded(None, args, kwargs)
        signature = self._signature
        is_flat = len(args) == signature.flat_count and not kwargs
        leaves = args if is_flat else signature.flatten(args, kwargs)
        for index in self._tensors:
            leaf = leaves[index]
            if type(leaf) is not _Tensor or leaf.requires_grad:
                specializer.contract.check(leaves)
                return self._guarded(leaves, args, kwargs)
        result = specializer(leaves)
        return self._run(None, args, kwargs) if result is MISS else result

    def _guarded(self, leaves: Sequence[Any] | None, args: Any, kwargs: Any) -> Any:
        call = functools.partial(self._run, leaves, args, kwargs)
        return _no_gradients.guarded(call, (args, kwargs), self._specializer.model.weights)

    def _run(self, leaves: Sequence[Any] | None, args: Any, kwargs: Any) -> Any:
        result = MISS if leaves is None else self._specializer(leaves)
        if result is not MISS:
            return result
        with torch.no_grad():
            return self._eager(*args, **kwargs)

    def _expose(self, name: str, state: torch.Tensor) -> None:
        """Makes a tensor that calls write to a buffer, under the model's own name for it."""
        *parents, last = name.split(".")
        owner: torch.nn.Module = self
        with contextlib.suppress(KeyError, AttributeError):  # the name is one of Module's own
            for parent in parents:
                if not hasattr(owner, parent):
                    owner.add_module(parent, torch.nn.Module())
                owner = owner.get_submodule(parent)
            owner.register_buffer(last, state)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Module":
        """`to`, `half` and the like may only leave things as they are."""
        for dtype in self._specializer.model.weights.dtypes() or {torch.float32}:
            probe = fn(torch.empty(0, dtype=dtype, device="cpu"))
            if probe.dtype != dtype or not probe.is_cpu:
                raise Error(
                    "a ferrule.Module cannot be converted; convert the model, then optimize"
                )
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Error("a ferrule.Module cannot be copied or pickled; optimize the model again")


def optimize(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    fallback: bool = False,
    target: str = "cpu",
    precision: str | None = None,
    tune: bool = False,
) -> Module:
    """Compiles a module, function or ExportedProgram for inference.

    `args` and `kwargs` are an example call. Later calls must match it, except for the sizes that
    `dynamic_shapes` lets vary: it takes what `torch.export.export` takes, or True for every size.
    The weights are copied, so later changes to the model have no effect.

    Raises UnsupportedError if the model cannot be compiled exactly, unless `fallback` is true.
    """
    _options.check(fallback=fallback, target=target, precision=precision, tune=tune)
    example = Example(model, args, kwargs, dynamic_shapes)
    specializer = Specializer(example.model, example.contract, fallback)
    try:
        _compile_ahead(specializer, example.leaves)
    except UnsupportedError as error:
        specializer.variants = ()
        specializer.give_up(error)
    return Module(example.signature, specializer, example.snapshot.model)


def _compile_ahead(specializer: Specializer, examples: Sequence[Any]) -> None:
    """Compiles for the example, for all sizes above 1, and for a batch of 1."""
    contract = specializer.contract
    variant = specializer.compile(examples)
    general = contract.sizes
    for sizes in _dynamic_shapes.general_sizes(contract):
        if sizes == contract.sizes:
            break
        try:
            variant = specializer.compile(_dynamic_shapes.with_sizes(examples, sizes))
            general = sizes
            break
        except UnsupportedError:
            if sizes == _dynamic_shapes.required_sizes(contract):
                raise
    _check_not_fixed(contract, variant)
    single = _dynamic_shapes.single_batch_sizes(contract, general)
    if single is not None and single not in (contract.sizes, general):
        with contextlib.suppress(Error):  # a call with these sizes would report it
            specializer.compile(_dynamic_shapes.with_sizes(examples, single))


def _check_not_fixed(contract: Contract, variant: Variant) -> None:
    causes = []
    for index, axis, place in variant.fixed_axes:
        dim = contract.dims[index][axis]
        if dim is not None and dim.required:
            reason = f"dynamic_shapes lets {contract.label(index, axis)} vary; the model fixes it"
            causes.append(Source(*place).cause("", reason))
    if causes:
        raise refusal(causes, "Leave that size out, or use Dim.AUTO to compile for each value.")
