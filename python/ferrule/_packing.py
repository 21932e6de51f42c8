"""The native store of a model's weights: what is bound to it, and which originals can go."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import torch

from ferrule import _compile, _native
from ferrule._split import SplitProgram
from ferrule._target import Target
from ferrule._variant import Variant
from ferrule._weights import Weight


class Packings:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.store = _compile.new_store(target)
        self.drops_originals = False
        self._direct: set[str] = set()  # the weights that some program's calls read

    def prepare(self, variant: Variant, values: Mapping[Weight, torch.Tensor] = {}) -> None:
        """Binds and packs the variant's weights, or `values` instead, unless one is absent."""
        if any(weight.absent is not None and weight not in values for weight in variant.bound):
            return
        needed = {weight.name for weight in variant.bound}
        if variant.is_whole:
            direct, _, packings = _native.requirements(variant.code[variant.recipe.text])
            self._direct.update(direct)
            if all(self.store.packing(key) for key, _ in packings):
                needed = set(direct)
        else:
            self._direct.update(needed)
        for weight in variant.live:
            weight.restore()
        for weight in variant.bound:
            if weight.name in needed and weight.name not in self.store:
                if weight not in values:
                    weight.restore()
                self.store.bind(weight.name, values.get(weight, weight.tensor).cpu())
        variant.program.prepare(torch.get_num_threads())

    def drop_originals(self, variants: Iterable[Variant]) -> None:
        """Frees each weight that the packings of these prepared variants can give back."""
        for variant in variants if self.drops_originals else ():
            program = variant.program
            if isinstance(program, SplitProgram) or variant.absent():
                continue
            names = set(program.recoverable()) - self._direct
            for weight in variant.bound:
                if weight.name in names and weight.can_be_dropped():
                    if weight.name in self.store:
                        self.store.release(weight.name)
                    weight.drop(functools.partial(program.recover, weight.name))

    def keep_originals(self, weights: Iterable[Weight]) -> None:
        """From now on, since PyTorch is going to read them."""
        for weight in weights:
            weight.restore()
        self.drops_originals = False  # last, since other threads take it to mean that all are back

    def renewed(
        self, variants: Sequence[Variant], values: Mapping[Weight, torch.Tensor]
    ) -> tuple["Packings", list[Variant]]:
        """Other packings, of these values, and the same code on them. Nothing else changes."""
        other = Packings(self.target)
        other.drops_originals = self.drops_originals
        reloaded = [variant.reloaded(other.store) for variant in variants]
        for variant in reloaded:
            other.prepare(variant, values)
        return other, reloaded
