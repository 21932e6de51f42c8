"""The programs of a Module from a checkpoint. Each is compiled when a call first needs it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ferrule import _compat, _compile, _native
from ferrule._assembly import Dense, Sparse
from ferrule._capture import Model
from ferrule._contract import Contract, sizes_of
from ferrule._errors import Error
from ferrule._placeholders import span
from ferrule._progress import Progress
from ferrule._random import Seed
from ferrule._recipe import Recipe
from ferrule._sparse.form import arrays_of, is_sparse
from ferrule._specializer import Specializer, require
from ferrule._target import Target
from ferrule._trace import Value, dense_strides
from ferrule._variant import MISS, Variant
from ferrule._weights import Weights

Decode = Callable[[], tuple[Contract, Sequence[Recipe]]]


class Restored(Specializer):
    def __init__(self, weights: Weights, decode: Decode, essential: int, target: Target) -> None:
        """`decode` is called again later, when the user may have imported more of its classes."""
        contract, self.recipes = decode()
        super().__init__(
            Model(_no_model, weights, lowerings={}, target=target), contract, fallback=False
        )
        self.essential = essential
        self.packings.drops_originals = True
        self._decode = decode
        self._is_settled = False

    def unprepared(self, recipe: Recipe) -> Variant:
        for variant in self.variants:
            if variant.recipe is recipe:
                return variant
        with Progress() as progress, _compile.public_errors():
            isa = _compile.best_for(recipe.text, self.model.target)
            code = _compile.build(recipe.text, lambda location: "", progress, isa=isa)
            program = _native.Program(code, self.packings.store)
        return Variant(recipe, program, {recipe.text: code}, self.contract, self.model.weights)

    def _add(self, variant: Variant) -> None:
        self.packings.prepare(variant)
        self.variants = (variant, *self.variants)
        self.packings.drop_originals(self.variants)

    def _run_new(self, leaves: Sequence[Any], seed: Seed) -> Any:
        with self.lock:
            if not self._is_settled and not self.variants:
                self.contract, self.recipes = self._decode()
            self.contract.check(leaves)
            self._is_settled = True
            candidates = [recipe for recipe in self.recipes if _may_fit(recipe, leaves)]
            chosen = self._choose(candidates, leaves)
        if chosen is not None:
            variant, given = chosen
            result = variant.run(given, seed)
            for own, copy in zip(leaves, given, strict=True):
                if copy is not own and _compat.version(copy) > 1:
                    with torch.no_grad():
                        own.copy_(copy)
            if result is not MISS:
                return result
        raise self._misfit(candidates, leaves)

    def _choose(
        self, candidates: Sequence[Recipe], leaves: Sequence[Any]
    ) -> tuple[Variant, Sequence[Any]] | None:
        """The first that fits the call or, failing that, copies of its tensors."""
        for recipe in candidates:
            if (variant := self._variant_of(recipe)).accepts(leaves):
                return variant, leaves
        for recipe in candidates:
            given = _copies(recipe, leaves)
            if given is not None and (variant := self._variant_of(recipe)).accepts(given):
                return variant, given
        return None

    def _variant_of(self, recipe: Recipe) -> Variant:
        weights = self.model.weights
        require(weights[name] for name in (*recipe.bound, *recipe.live))
        variant = self.unprepared(recipe)
        if variant not in self.variants:
            self._add(variant)
        return variant

    def _misfit(self, candidates: Sequence[Recipe], leaves: Sequence[Any]) -> Error:
        shapes = ", ".join(
            f"'{name}' has shape {[*leaf.shape]}" if isinstance(leaf, torch.Tensor) else name
            for name, leaf, dims in zip(
                self.contract.names, leaves, self.contract.dims, strict=True
            )
            if any(dims)
        )
        reason = self._variant_of(candidates[0]).mismatch(leaves) if candidates else ""
        return Error(
            f"the checkpoint has no program for this call: {reason or shapes or 'strides differ'}\n"
            "A checkpoint cannot be captured again. Make such a call before you save the Module."
        )

    def _run_overlapping(self, leaves: Sequence[Any], seed: Seed, error: _native.Overlap) -> Any:
        raise Error(str(error)) from None


def _no_model(leaves: Sequence[Any]) -> NoReturn:
    raise Error("a Module from a checkpoint cannot be captured again")


def _may_fit(recipe: Recipe, leaves: Sequence[Any]) -> bool:
    """A size that varies is at least 2."""
    return all(
        size > 1 if expected is None else size == expected
        for sizes, leaf in zip(recipe.sizes, leaves, strict=True)
        for expected, size in zip(sizes, sizes_of(leaf), strict=True)
    )


def _copies(recipe: Recipe, leaves: Sequence[Any]) -> list[Any] | None:
    """The leaves with the strides of the capture, unless that could change a result."""
    if not recipe.ignores_strides or (recipe.written and _share_memory(leaves)):
        return None
    given, viewed = list(leaves), _viewed_inputs(recipe)
    with torch.inference_mode(False), torch.no_grad():
        for feed, position in recipe.positions():
            leaf = leaves[feed.leaf]
            if feed.order is not None:
                strides: Any = dense_strides(leaf.shape, feed.order)
                if leaf.stride() != tuple(strides):
                    if position in viewed:
                        return None
                    copy = leaf.new_empty_strided(leaf.shape, strides)
                    given[feed.leaf] = copy.copy_(leaf)
    return given


def _viewed_inputs(recipe: Recipe) -> set[int]:
    parts = [x for p in recipe.results.parts for x in (p.arrays if isinstance(p, Sparse) else [p])]
    return {part.place for part in parts if isinstance(part, Dense) and not part.is_output}


def _share_memory(leaves: Sequence[Any]) -> bool:
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    arrays = [x for leaf in tensors for x in (arrays_of(leaf) if is_sparse(leaf) else [leaf])]
    spans = sorted((x.data_ptr(), _end(x)) for x in arrays if x.numel())
    touch = any(end > start for (_, end), (start, _) in itertools.pairwise(spans))
    return touch or any(Value.like(x).may_repeat() for x in arrays)


def _end(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() + span(tensor.shape, tensor.stride()) * tensor.itemsize
