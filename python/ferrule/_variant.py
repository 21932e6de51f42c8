"""One compiled capture, and the short path that a call takes through it."""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _native
from ferrule._capture import Capture
from ferrule._contract import Contract, sizes_of
from ferrule._random import Seed
from ferrule._sparse.boundary import CARRIER, Unpacker, describe
from ferrule._sparse.form import Form, arrays_of
from ferrule._split import SplitProgram

MISS: Any = object()
_increment_version = torch.autograd.graph.increment_version


class Variant:
    def __init__(
        self, capture: Capture, program: _native.Program | SplitProgram, contract: Contract
    ) -> None:
        self.program = program
        self.bound = capture.bound
        self.fixed_axes = capture.inputs.fixed_axes()
        self.streams = capture.streams
        self.draws_in_regions = capture.draws_in_regions
        self.has_sparse_tensors = bool(capture.sparse)
        self._check = capture.python_check
        self._written = capture.written
        self._build_results = capture.build_results
        self._ones = _ones(capture.inputs.sizes)
        self._live = [weight.tensor for weight in capture.live]
        values, sparse = capture.inputs.values, capture.inputs.sparse
        self._arguments = sorted([*values, *sparse])
        unpackers: dict[int, Unpacker] = {i: _carry for i in values if not contract.is_tensor(i)}
        unpackers.update(capture.unpackers)
        self._formats = {
            index: (contract.names[index], describe(stored.form, stored.arrays[0].dtype))
            for index, stored in sparse.items()
        }
        # From the last, since an argument that becomes several inputs moves those after it.
        self._unpackers = [
            (self._arguments.index(index), unpackers[index])
            for index in sorted(unpackers, reverse=True)
        ]
        self._takes_all = len(self._arguments) == len(contract.names)
        self._direct = self._takes_all and not (unpackers or self._live or self.streams)
        self._unchecked = self._direct and self._check is None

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
        return self._build_results(outputs, inputs, leaves)


def _carry(number: Any) -> Sequence[torch.Tensor] | None:
    return (CARRIER.expand(number),) if type(number) is int and number >= 0 else None


def _ones(shapes: Sequence[Sequence[Any]]) -> set[tuple[int, int]]:
    return {
        (leaf, axis)
        for leaf, sizes in enumerate(shapes)
        for axis, size in enumerate(sizes)
        if type(size) is int and size == 1
    }
