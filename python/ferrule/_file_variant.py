"""A recipe as one of a file's variants: what Python does around a call, for the runtime to do."""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _manifest, _ports
from ferrule._assembly import Constant, Dense, Number, Part, Sparse
from ferrule._checks import Check, SameFormat, SameOffset, SameValue
from ferrule._contract import Contract
from ferrule._formula import Fact, Formula
from ferrule._manifest import FactKind, Feed, FeedKind, Guard, Result, ResultKind, Section
from ferrule._ports import Arguments, element_type
from ferrule._recipe import Recipe
from ferrule._size_ops import NotIntegralError, SizeOps
from ferrule._sparse.form import accessors
from ferrule._stored.constants import UnstorableError
from ferrule._weights import Weight

_INT64 = element_type(torch.int64)
_NOWHERE = Section(0, 0, 0)


def translate(
    recipe: Recipe,
    contract: Contract,
    arguments: Arguments,
    results: Sequence[dict[str, Any]],
    state: Sequence[Weight],
) -> _manifest.Variant:
    """It has no sections yet. Raises UnstorableError."""
    try:
        return _Translator(recipe, contract, arguments, state).variant(results)
    except NotIntegralError:
        raise UnstorableError(
            "a size or a result depends on arithmetic with floats, which a file cannot hold; "
            "compute it with integers, or in a tensor"
        ) from None


class _Translator:
    def __init__(
        self, recipe: Recipe, contract: Contract, arguments: Arguments, state: Sequence[Weight]
    ) -> None:
        self._recipe = recipe
        self._contract = contract
        self._arguments = arguments
        self._state = state
        self._ops = SizeOps()
        self._guards: list[Guard] = []
        self._feeds: list[Feed] = []

    def variant(self, entries: Sequence[dict[str, Any]]) -> _manifest.Variant:
        recipe = self._recipe
        self._feed_arguments()
        names = [weight.name for weight in self._state]
        self._feeds += [Feed(FeedKind.STATE, names.index(name)) for name in recipe.live]
        self._feeds += [Feed(FeedKind.SEED)] * bool(recipe.streams)
        for check in recipe.checks:
            self._guard(check)
        results = [
            result
            for part, entry in zip(_ports.leaves_of(recipe), entries, strict=True)
            if "output" in entry
            for result in self._results(part)
        ]
        sizes = list(self._ops.facts), list(self._ops.ops)
        return _manifest.Variant(
            _NOWHERE, [], *sizes, self._guards, self._feeds, results, recipe.ignores_strides
        )

    def _feed_arguments(self) -> None:
        for leaf, sparse, _ in self._recipe.feeds:
            first = self._arguments.first[leaf]
            if sparse is None:
                kind = FeedKind.INPUT if self._contract.is_tensor(leaf) else FeedKind.CARRIER
                self._feeds.append(Feed(kind, first))
                continue
            count = len(accessors(sparse.form.layout))
            self._feeds += [Feed(FeedKind.INPUT, first + array) for array in range(count)]
            if sparse.shape is None:
                self._feeds.append(Feed(FeedKind.CARRIER, self._arguments.shapes[leaf]))
            elif leaf in self._arguments.shapes:
                for axis, size in enumerate(sparse.shape):
                    self._pin(Fact("size", (leaf, axis)), size, self._contract.label(leaf, axis))

    def _pin(self, fact: Fact, value: int, label: str) -> None:
        self._require(Formula((fact,), (f"f0 == {value}",)), f"{label} to be {value}")

    def _require(self, formula: Formula, text: str) -> None:
        facts = list(map(self._fact, formula.facts))
        self._guards += [Guard(self._ops.condition(term, facts), text) for term in formula.terms]

    def _guard(self, check: Check) -> None:
        if isinstance(check, Formula):
            if not all(map(self._is_fixed, check.facts)):
                self._require(check, "sizes for which the model does what it did at its capture")
            return
        name = self._contract.names[check.leaf]
        if isinstance(check, SameOffset):
            raise UnstorableError(f"it uses the storage offset of '{name}', which DLPack lacks")
        if isinstance(check, SameValue) and check.leaf in self._arguments.first:
            self._pin(Fact("number", (check.leaf,)), check.value, name)
        # A memory format decides only the strides of results, unless strides matter anyway.
        if isinstance(check, SameFormat) and not self._recipe.ignores_strides:
            wanted = "channels-last" if check.channels_last else "not channels-last"
            self._require(_has_format(check), f"strides of '{name}' that are {wanted}")

    def _is_fixed(self, fact: Fact) -> bool:
        """Whether the program itself insists on the capture's value."""
        return fact.kind == "size" and self._recipe.sizes[fact.place[0]][fact.place[1]] is not None

    def _fact(self, fact: Fact) -> int:
        kind, (leaf, *rest) = fact
        if kind == "output":
            return self._read(FactKind.OUTPUT, leaf, 0)
        first, sparse = self._arguments.first[leaf], self._arguments.formats.get(leaf)
        if kind == "number":
            return self._read(FactKind.ELEMENT, first, 0)
        if kind == "size" and sparse is not None:
            return self._read(FactKind.ELEMENT, self._arguments.shapes[leaf], rest[0])
        if kind == "count" and sparse is not None:
            values = first + len(accessors(sparse.form.layout)) - 1
            return self._read(FactKind.SIZE, values, sparse.form.batch)
        if kind == "array stride":
            return self._read(FactKind.STRIDE, first + rest[0], rest[1])
        return self._read({"size": FactKind.SIZE, "stride": FactKind.STRIDE}[kind], first, rest[0])

    def _read(self, kind: FactKind, tensor: int, position: int) -> int:
        return self._ops.fact(_manifest.Fact(kind, tensor, position))

    def _numbers(self, formula: Formula) -> list[int]:
        facts = list(map(self._integer_fact, formula.facts))
        return [self._ops.number(term, facts) for term in formula.terms]

    def _integer_fact(self, fact: Fact) -> int:
        if fact.kind == "output" and fact.place[0] in dict(self._recipe.results.floats):
            raise NotIntegralError
        return self._fact(fact)

    def _results(self, part: Part) -> list[Result]:
        if isinstance(part, Dense):
            return [self._dense(part)]
        if isinstance(part, Sparse):
            shape = Result(ResultKind.NUMBERS, 0, _INT64, self._numbers(part.sizes))
            return [*map(self._dense, part.arrays), shape]
        if isinstance(part, Constant):
            part = Number(type(part.value).__name__, Formula((), (repr(part.value),)))
        assert isinstance(part, Number)
        if part.kind == "int":
            return [Result(ResultKind.NUMBER, 0, _INT64, self._numbers(part.value))]
        if part.kind == "float":
            dtype = element_type(_ports.float_dtype(part, self._recipe))
            return [Result(ResultKind.VIEW_OF_OUTPUT, part.value.facts[0].place[0], dtype)]
        facts = list(map(self._integer_fact, part.value.facts))
        holds = self._ops.condition(part.value.terms[0], facts)
        return [Result(ResultKind.NUMBER, 0, element_type(torch.bool), [holds])]

    def _dense(self, part: Dense) -> Result:
        dtype, rank = element_type(part.dtype), len(part.sizes)
        if part.conjugated or part.negated:
            raise UnstorableError("it returns a conjugated view; call resolve_conj() on that")
        if part.view is None and part.is_output:
            return Result(ResultKind.OUTPUT, part.place, dtype)
        if part.view is None:
            return Result(ResultKind.VIEW_OF_INPUT, part.place, dtype, *self._layout(part))
        *numbers, start = self._numbers(part.view)
        start = self._ops.times(start, part.dtype.to_real().itemsize) if part.in_parts else start
        kind = ResultKind.VIEW_OF_OUTPUT if part.is_output else ResultKind.VIEW_OF_INPUT
        return Result(kind, part.place, dtype, numbers[:rank], numbers[rank:], start)

    def _layout(self, part: Dense) -> tuple[list[int], list[int], int]:
        """That of one of the program's inputs."""
        feed, axes = self._feeds[part.place], range(len(part.sizes))
        if feed.kind is FeedKind.STATE:
            tensor = self._state[feed.place].tensor
            sizes, strides = (
                list(map(self._ops.constant, x)) for x in (tensor.shape, tensor.stride())
            )
        else:
            sizes = [self._read(FactKind.SIZE, feed.place, axis) for axis in axes]
            strides = [self._read(FactKind.STRIDE, feed.place, axis) for axis in axes]
        return sizes, strides, self._ops.constant(0)


def _has_format(check: SameFormat) -> Formula:
    """`Layout.suggests_channels_last`, on the sizes f0 to f4 and the strides that follow them."""
    rank = len(check.strides)
    facts = [Fact(kind, (check.leaf, axis)) for kind in ("size", "stride") for axis in range(rank)]
    parts, reach = [f"f{axis} != 0" for axis in (*range(rank), rank + 1)], "0"
    for axis in (1, *range(rank - 1, 1, -1), 0):
        parts.append(f"f{rank + axis} >= {reach}")
        parts += [f"{reach} != f{rank + 1}"] * (axis == 0)
        reach = f"f{rank + axis} * f{axis}"
    return Formula(tuple(facts), (f"{'not ' * (not check.channels_last)}({' and '.join(parts)})",))
