"""One compiled capture, and the short path that a call takes through it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from ferrule import _checks, _native
from ferrule._capture import Capture
from ferrule._contract import Contract, sizes_of
from ferrule._placeholders import imitation
from ferrule._random import Seed
from ferrule._recipe import Recipe
from ferrule._sparse.boundary import CARRIER, Unpacker, describe, unpacker
from ferrule._sparse.form import Form, arrays_of
from ferrule._split import SplitProgram
from ferrule._weights import Weight, Weights

MISS: Any = object()
_Self = TypeVar("_Self", bound="Variant")
_increment_version = torch.autograd.graph.increment_version


class UndrawnSeed(Seed):
    """Leaves torch's generator as it is."""

    def get(self) -> torch.Tensor:
        return torch.zeros((), dtype=torch.int64, device="cpu")


class Variant:
    def __init__(
        self,
        recipe: Recipe,
        program: _native.Program | SplitProgram,
        code: Mapping[str, bytes],
        contract: Contract,
        weights: Weights,
    ) -> None:
        self.recipe = recipe
        self.program = program
        self.code = code  # by graph text
        self.choices: Mapping[str, str] = {}  # of tuning, by instruction set
        self.is_whole = not isinstance(program, SplitProgram)
        self.streams = recipe.streams
        self.adopt(weights)
        self._check = _checks.predicate(recipe.checks)
        self._written = recipe.written
        self.build_results = recipe.results.builder()
        self._ones = _ones(recipe.sizes)
        self._arguments = [feed.leaf for feed in recipe.feeds]
        sparse = {feed.leaf: feed.sparse for feed in recipe.feeds if feed.sparse}
        unpackers: dict[int, Unpacker] = {
            index: _carry for index in self._arguments if not contract.is_tensor(index)
        }
        unpackers.update((index, unpacker(expected)) for index, expected in sparse.items())
        self._formats = {
            index: (contract.names[index], describe(expected.form, expected.index_dtype))
            for index, expected in sparse.items()
        }
        # From the last, since an argument that becomes several inputs moves those after it.
        self._unpackers = [
            (self._arguments.index(index), unpackers[index])
            for index in sorted(unpackers, reverse=True)
        ]
        self._takes_all = len(self._arguments) == len(contract.names)
        self._direct = self._takes_all and not (unpackers or self._live or self.streams)
        self._unchecked = self._direct and self._check is None
        self.is_pure = self._unchecked and self.is_whole and not self._written

    def adopt(self, weights: Weights) -> None:
        self.bound = [weights[name] for name in self.recipe.bound]
        self.live = [weights[name] for name in self.recipe.live]
        self._live = [weight.tensor for weight in self.live]

    def absent(self) -> list[Weight]:
        return [weight for weight in (*self.bound, *self.live) if weight.absent is not None]

    def is_current(self) -> bool:
        """A weight that a later capture writes is no longer the constant that this one bound."""
        return not any(weight.live for weight in self.bound)

    def reloaded(self: _Self, store: _native.Store) -> _Self:
        """The same code on another store."""

        def load(text: str) -> _native.Program:
            return _native.Program(self.code[text], store)

        other, program = copy.copy(self), self.program
        is_split = isinstance(program, SplitProgram)
        other.program = program.reloaded(load) if is_split else load(self.recipe.text)  # type: ignore[union-attr]
        return other

    def accepts(self, leaves: Sequence[Any]) -> bool:
        """Whether the program is whole and fits the call. Nothing runs."""
        inputs = self.inputs(leaves, UndrawnSeed())
        program = self.program
        return (
            inputs is not None and not isinstance(program, SplitProgram) and program.accepts(inputs)
        )

    def inputs(self, leaves: Sequence[Any], seed: Seed | None = None) -> Sequence[Any] | None:
        """The program's inputs, or None if the call is already known not to fit."""
        if self._check is not None and not self._check(leaves):
            return None
        if self._direct:
            return leaves
        inputs = [*leaves] if self._takes_all else [leaves[index] for index in self._arguments]
        for position, unpack in self._unpackers:
            if (tensors := unpack(inputs[position])) is None:
                return None
            inputs[position : position + 1] = tensors
        inputs += self._live
        if self.streams:
            inputs.append((seed or Seed()).get())
        return inputs

    def distance(self, leaves: Sequence[Any]) -> int:
        """How many sizes are 1 in the call or in the capture, but not in both."""
        return len(self._ones ^ _ones([sizes_of(leaf) for leaf in leaves]))

    def mismatch(self, leaves: Sequence[Any]) -> str:
        """What the program expected of a call that it has just missed, if it can tell."""
        for index, (name, expected) in self._formats.items():
            found = describe(Form.of(leaves[index]), arrays_of(leaves[index])[0].dtype)
            if found != expected:
                return f"argument '{name}' has {found}, where an earlier call had {expected}"
        inputs = self.inputs(leaves)
        if inputs is not None and isinstance(self.program, _native.Program):
            try:
                self.program.run(inputs, 1)
            except _native.Error as error:
                return str(error)
        return ""

    def run(self, leaves: Sequence[Any], seed: Seed) -> Any:
        """Returns MISS, having done nothing, if the call breaks an assumption of the capture."""
        inputs = leaves if self._unchecked else self.inputs(leaves, seed)
        if inputs is None:
            return MISS
        outputs = self.program.try_run(inputs, torch.get_num_threads())
        if outputs is None:
            return MISS
        for position in self._written:
            _increment_version(inputs[position])
        return self.build_results(outputs, inputs, leaves)


class CapturedVariant(Variant):
    """One whose model is at hand."""

    def __init__(
        self,
        capture: Capture,
        program: _native.Program | SplitProgram,
        code: Mapping[str, bytes],
        contract: Contract,
        weights: Weights,
    ) -> None:
        super().__init__(capture.recipe, program, code, contract, weights)
        self.fixed_axes = capture.inputs.fixed_axes()
        self.draws_in_regions = capture.draws_in_regions
        self.has_sparse_tensors = bool(capture.sparse)
        self.all_sizes = capture.inputs.all_sizes()
        makers = list(map(imitation, capture.inputs.leaves))
        self.call = lambda: [make() for make in makers]  # leaves like those that it was made for


def _carry(number: Any) -> Sequence[torch.Tensor] | None:
    return (CARRIER.expand(number),) if type(number) is int and number >= 0 else None


def _ones(shapes: Sequence[Sequence[Any]]) -> set[tuple[int, int]]:
    return {
        (leaf, axis)
        for leaf, sizes in enumerate(shapes)
        for axis, size in enumerate(sizes)
        if type(size) is int and size == 1
    }
