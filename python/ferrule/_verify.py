"""`verify`: runs one call compiled and in eager PyTorch, and compares all that it does."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule import _lowering, _options, _tree
from ferrule._copies import copy_all
from ferrule._divergence import first_divergence
from ferrule._errors import Error, UnsupportedError, refusal, summary
from ferrule._example import Example
from ferrule._random import Seed
from ferrule._same_draws import with_same_draws
from ferrule._snapshot import Snapshot
from ferrule._sparse import divergence as sparse
from ferrule._specializer import Specializer
from ferrule._target import CPU, Target
from ferrule._tolerance import Reference, widen
from ferrule._variant import MISS
from ferrule._weights import Weights

_LISTED = 5
_NOTHING_COMPILED = "The whole model would run in PyTorch, so there is nothing to verify."


def verify(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    precision: str | None = None,
    target: str = "cpu",
) -> None:
    """Compares the compiled model with eager on this call: results, arguments and buffers.

    Raises Error if they differ, naming the first operator that diverges and its source line.
    With a `precision`, each tensor may be as far off as that precision allows. Neither the model
    nor the arguments are changed.
    """
    _options.check(precision=precision)
    example = Example(model, args, kwargs)
    example.model.precision = precision
    example.model.target = Target.of(target, (), precision)
    if Target.of(None, example.leaves) != CPU:
        raise Error("verify compares with eager on the cpu; move the model and the arguments there")
    specializer = Specializer(example.model, example.contract, fallback=True)
    try:
        variant = specializer.compile(example.leaves)
    except UnsupportedError as error:
        raise refusal(error._causes, _NOTHING_COMPILED) from None
    if variant.streams and variant.draws_in_regions:
        raise UnsupportedError(
            "Eager cannot be given the random numbers that cond or while_loop draws, "
            "so there is nothing to compare with."
        )
    # The compiled call goes first, since eager would read a malformed sparse tensor out of bounds.
    leaves, seed = copy_all(example.leaves), Seed()
    with torch.random.fork_rng(devices=[]):
        result = specializer(leaves, seed)
    if result is MISS:
        raise UnsupportedError(_NOTHING_COMPILED)
    run = functools.partial(_run_eager, example)
    try:
        reference = Reference(
            with_same_draws(run, seed) if variant.streams else run, precision=precision
        )
    except RuntimeError as error:
        if not variant.has_sparse_tensors:
            raise
        # Eager lacks many operators for some layouts.
        reason = (
            f"Eager cannot run this call, so there is nothing to compare with: {summary(error)}"
        )
        raise UnsupportedError(reason) from error
    actual = _effects(example, result, leaves, example.model.weights)
    differences = _differences(actual, reference)
    if differences:
        if len(differences) > _LISTED:
            differences[_LISTED:] = [f"and {len(differences) - _LISTED} more"]
        listed = "".join(f"\n  {difference}" for difference in differences)
        if precision is not None:
            verify(model, args, kwargs)  # raises if something else is to blame
            raise Error(
                f"the compiled model differs from eager{listed}\n"
                f"It agrees without precision={precision!r}, so that is too little for this call."
            )
        # With the state as it was before the call.
        fresh = Example(model, args, kwargs)
        fresh.model.target = example.model.target
        culprit = _culprit(fresh, variant.has_sparse_tensors)
        raise Error(f"the compiled model differs from eager{listed}\n{culprit}")


def _run_eager(example: Example, wide: bool) -> dict[str, Any]:
    weights = Weights(live=False)
    model = Snapshot(example.function, weights.snapshot).model
    if wide:
        for tensor in [weight.tensor for weight in (*weights, *weights.sparse)]:
            tensor.data = widen(tensor)
    leaves = copy_all(example.leaves, widen if wide else torch.clone)
    with torch.no_grad():
        result = example.signature.flat(model)(leaves)
    # The call may have assigned other tensors to the model's attributes, so look for them again.
    state = Weights(live=True)
    Snapshot(model, state.snapshot)
    return _effects(example, result, leaves, state)


def _effects(
    example: Example, result: Any, arguments: Sequence[Any], weights: Weights
) -> dict[str, Any]:
    """All that a call leaves behind, by name."""
    results: list[Any] = []
    paths = _tree.paths(_tree.flatten(result, results), "result")
    named = zip(example.contract.names, arguments, strict=True)
    return {
        **dict(zip(paths, results, strict=True)),
        **{f"argument '{name}'": x for name, x in named if isinstance(x, torch.Tensor)},
        **{f"buffer '{weight.name}'": weight.tensor for weight in weights},
    }


def _differences(actual: Mapping[str, Any], reference: Reference) -> list[str]:
    differences = []
    for name in dict.fromkeys([*reference.results, *actual]):
        if name in actual and name in reference.results:
            if (difference := reference.difference(name, actual[name])) is not None:
                differences.append(f"{name}: {difference}")
        elif name.startswith("result"):
            side = "the compiled model" if name in actual else "eager"
            differences.append(f"{name}: only {side} returns it")
    return differences


def _culprit(example: Example, has_sparse_tensors: bool) -> str:
    try:
        if has_sparse_tensors:
            run = functools.partial(example.model.function, copy_all(example.leaves))
            found = sparse.first_divergence(run, example.model.lowerings)
        else:
            found = first_divergence(example)
    except Exception as error:  # the differences must reach the user all the same
        return f"The search for the first operator that diverges failed with {summary(error)}"
    if found is None and has_sparse_tensors:
        return "No operator diverges when it is compiled alone."
    if found is None:
        return (
            "No operator diverges, so eager runs other operators than were captured. Look for "
            "code that depends on torch.compiler.is_compiling() or on Python's state."
        )
    operator = found.call.operator
    _, location, code, _ = found.call.source.cause(operator, "")
    place = "  ".join(filter(None, [str(operator).removesuffix(".default"), location, code]))
    lines = ["The first operator that diverges is", f"  {place}", f"  {found.difference}"]
    if (function := example.model.lowerings.get(operator)) is not None:
        lines.append(f"It is compiled with the lowering {_lowering.label(function)}.")
    if found.only_when_fused:
        lines.append("It diverges only when it is fused with the operators before it.")
    return "\n".join(lines)
