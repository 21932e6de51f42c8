"""Chooses the programs that are saved, since a saved model cannot be captured again.

They are those for the example and for general sizes; for sizes of 1 and 0; for a few sizes at which
the model takes another branch; and for the calls so far that none of those fits.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ferrule import _compile, _native, _placeholders
from ferrule._contract import sizes_of
from ferrule._errors import Error
from ferrule._sparse.form import Form, arrays_of, build, is_sparse
from ferrule._specializer import Specializer, layouts
from ferrule._trace import Value, dense_strides
from ferrule._variant import CapturedVariant, Variant

_ALL_PATTERNS_UP_TO = 3  # symbols; with more, each is 1 alone, or all are
_BRANCH_LIMIT = 6
_PROBES = sorted({2, *(2**power + step for power in range(2, 14) for step in (-1, 0, 1))})
_ELEMENT_LIMIT = 2**36  # of a probe, which takes addresses but no memory


@dataclass
class Origin:
    """What `optimize` was given."""

    model: Callable[..., Any]
    calls: Sequence[Callable[[], list[Any]]]  # the example, and one with general sizes


def cover(specializer: Specializer, origin: Origin) -> tuple[list[Variant], int]:
    """The variants, and how many at their start are essential. The caller holds the lock."""
    while True:
        found = _Search(specializer, origin)
        if all(variant.is_current() for variant in found.variants):
            return list(found.variants), found.essential


class _Search:
    def __init__(self, specializer: Specializer, origin: Origin) -> None:
        self._specializer = specializer
        self.variants: list[CapturedVariant] = []
        # The general program first, so that a port has its rank.
        for make in reversed(origin.calls):
            if not self._serve(make()):
                raise Error("the example can no longer be compiled; call optimize again")
        self.essential = len(self.variants)
        self._general, self._leaves = self.variants[0], origin.calls[-1]()
        sizes = self._general.all_sizes
        self._sizes = sizes.function()
        self._values = sizes._replace(terms=_names(len(sizes.facts))).reader()(self._leaves)
        for values in self._small_values():
            self._serve(self._stand_ins(values))
        self._probe()
        self._other_counts()
        called = [x.call() for x in specializer.variants if isinstance(x, CapturedVariant)]
        for leaves in sorted(called, key=lambda leaves: repr(layouts(leaves))):
            self._serve(leaves)

    def _serve(self, leaves: Sequence[Any] | None) -> bool:
        """Adds a program for the call if it needs one. False if it can have none."""
        if leaves is None or self._is_served(leaves):
            return leaves is not None
        variant = self._specializer.spare(leaves)
        if variant is not None and variant not in self.variants:
            self.variants.append(variant)
        return variant is not None

    def _is_served(self, leaves: Sequence[Any]) -> bool:
        with _compile.public_errors():
            try:
                return any(variant.accepts(leaves) for variant in self.variants)
            except _native.Overlap:  # it fits, but for an expanded argument that is written
                return True

    def _small_values(self) -> Iterator[list[int]]:
        count = len(self._values)
        axes = range(count)
        lengths = range(1, count + 1) if count <= _ALL_PATTERNS_UP_TO else (1, count)
        for length in lengths:
            for ones in itertools.combinations(axes, length):
                yield [1 if axis in ones else value for axis, value in enumerate(self._values)]
        for zero in axes:
            yield [0 if axis == zero else value for axis, value in enumerate(self._values)]

    def _probe(self) -> None:
        """Walks away from the example's sizes, until the model fails or fixes the size."""
        limit = len(self.variants) + _BRANCH_LIMIT
        for axis, start in enumerate(self._values):
            above = [value for value in _PROBES if value > start]
            below = [value for value in reversed(_PROBES) if value < start]
            for walk in (above, below):
                for value in walk:
                    leaves = self._stand_ins(
                        [*self._values[:axis], value, *self._values[axis + 1 :]]
                    )
                    if leaves is None or self._is_served(leaves):
                        continue
                    if len(self.variants) >= limit or not self._serve(leaves):
                        break
                    if len(self.variants[-1].all_sizes.facts) < len(self._values):
                        break

    def _other_counts(self) -> None:
        """An example with fewer than two entries may have fixed their number."""
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, torch.Tensor) and is_sparse(leaf) and leaf._nnz() < 2:
                for count in (2, 1, 0):
                    other = _sparse_stand_in(leaf, leaf.shape, count)
                    self._serve([*self._leaves[:index], other, *self._leaves[index + 1 :]])

    def _stand_ins(self, values: Sequence[int]) -> list[Any] | None:
        """None if the user has not declared a call with these values of the symbols."""
        numbers = iter(self._sizes(*values))
        sizes = [[int(next(numbers)) for _ in sizes_of(leaf)] for leaf in self._leaves]
        pairs = list(zip(self._leaves, sizes, strict=True))
        tensors = [own for leaf, own in pairs if isinstance(leaf, torch.Tensor)]
        if any(min(own, default=0) < 0 for own in tensors):
            return None
        leaves = []
        for leaf, own in pairs:
            if not isinstance(leaf, torch.Tensor):
                leaves.append(own[0] if own else leaf)
            elif is_sparse(leaf):
                leaves.append(_sparse_stand_in(leaf, own, int(next(numbers))))
            elif torch.Size(own).numel() > _ELEMENT_LIMIT:
                return None
            else:
                leaves.append(_stand_in(leaf, own))
        try:
            self._specializer.contract.check(leaves)
        except Error:
            return None
        return leaves


def _names(count: int) -> tuple[str, ...]:
    return tuple(f"f{position}" for position in range(count))


def _stand_in(tensor: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    if list(tensor.shape) == list(sizes):
        return tensor
    order = None if tensor.is_contiguous() else Value.like(tensor).memory_order()
    strides: Any = dense_strides(sizes, order)
    return _placeholders.placeholder(tensor.dtype, sizes, strides)


def _sparse_stand_in(tensor: torch.Tensor, sizes: Sequence[int], count: int) -> torch.Tensor:
    form = Form.of(tensor)
    arrays = map(_stand_in, arrays_of(tensor), form.array_sizes(sizes, count))
    return build(form, list(sizes), list(arrays))
