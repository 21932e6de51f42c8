"""Defines a kernel as a torch.library operator."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ferrule import _compat, _compat_library, _lowering
from ferrule._compat import tree_map_only
from ferrule._compat_operators import existing, named
from ferrule._errors import Error, summary
from ferrule._kernel import gradients, schema
from ferrule._kernel.programs import Programs

OfLeaves = Callable[[Sequence[Any]], Any]

_RESERVED = ("aten", "ferrule", "prim", "prims")
# An operator lasts as long as its library.
_LIBRARIES: list[torch.library.Library] = []


def define(
    name: str,
    parameters: Sequence[schema.Parameter],
    returns: str,
    written: Collection[int],
    function: OfLeaves,
    programs: Programs,
) -> _compat.Operator:
    namespace, short = _split(name)
    library = torch.library.Library(namespace, "FRAGMENT")
    tags = [torch.Tag.pt2_compliant_tag] + [torch.Tag.nondeterministic_seeded] * programs.is_random
    try:
        library.define(short + schema.text(parameters, returns), tags=tags)
    except RuntimeError as error:
        raise Error(f"{name} cannot be defined: {summary(error)}") from None
    _LIBRARIES.append(library)
    operator: _compat.Operator = named(f"{namespace}.{short}.default")
    defaults = [parameter.default for parameter in _compat.parameters(operator)]

    def leaves_of(args: Sequence[Any]) -> list[Any]:
        """The dispatcher omits the last arguments if they are at their defaults."""
        leaves: list[Any] = []
        for parameter, value in zip(parameters, [*args, *defaults[len(args) :]], strict=True):
            if parameter.length is not None and len(value) != parameter.length:
                raise Error(
                    f"argument '{parameter.name}' must have {parameter.length} items, as in the "
                    f"example, but has {len(value)}"
                )
            leaves += [value] if parameter.length is None else value
        return leaves

    def run(*args: Any) -> Any:
        result = programs(leaves_of(args))
        return result if result is None else tree_map_only(torch.Tensor, _contiguous, result)

    def differentiate(*args: Any) -> Any:
        leaves = leaves_of(args)
        if sources := gradients.tracked(leaves):
            gradients.mark_written([leaves[index] for index in written], sources)
        with _compat_library.below_autograd():
            result = operator(*args)
        return gradients.mark_results(result, leaves, sources) if sources else result

    def infer(*args: Any) -> Any:
        return None if returns == "()" else infer_results(function, leaves_of(args), written)

    def lower(*args: Any) -> Any:
        return function(leaves_of(args))

    lower.__name__ = short
    library.impl(short, _compat.outside_dynamo(run), "CPU")
    library.impl(short, differentiate, "Autograd")
    torch.library.register_fake(name, infer, lib=library)
    _lowering.register_lowering(operator)(lower)
    return operator


def infer_results(function: OfLeaves, fakes: Sequence[Any], written: Collection[int]) -> Any:
    """The results are contiguous, because torch's shape functions do not always know eager's."""
    with (
        _compat_library.real_tensors_among_fakes(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        copies = [x.clone() if i in written and x is not None else x for i, x in enumerate(fakes)]
        return tree_map_only(torch.Tensor, lambda x: x.new_empty(x.shape), function(copies))


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.is_contiguous() and tensor.storage_offset() == 0
    return tensor if plain else tensor.clone(memory_format=torch.contiguous_format)


def _split(name: str) -> tuple[str, str]:
    word = r"([A-Za-z_]\w*)"
    match = isinstance(name, str) and re.fullmatch(f"{word}::{word}", name, re.ASCII)
    if not match:
        raise Error(f"an operator's name must look like 'namespace::name', but is {name!r}")
    if match[1] in _RESERVED:
        raise Error(f"the namespace {match[1]!r} is reserved; use one of your own")
    if existing(f"{match[1]}.{match[2]}") is not None:
        raise Error(f"the operator {name} is already defined; choose another name")
    return match[1], match[2]
