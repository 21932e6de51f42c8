"""The programs of one model: finds one that fits a call, and captures another if none does."""

import copy
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ferrule import _compat, _compile, _locks, _native, _overlap
from ferrule._capture import Capture, Model, capture
from ferrule._contract import Contract, sizes_of
from ferrule._errors import Cause, Error, UnsupportedError, describe
from ferrule._packing import Packings
from ferrule._progress import Progress
from ferrule._random import Seed
from ferrule._sparse.form import Form, arrays_of, is_sparse
from ferrule._split import SplitProgram
from ferrule._tuning.tuner import Tuner, skip
from ferrule._variant import MISS, CapturedVariant, UndrawnSeed, Variant
from ferrule._weights import Weight
from ferrule._witness import Witness

VARIANT_LIMIT = 32
_NAMES_SHOWN = 20


class Specializer:
    def __init__(self, model: Model, contract: Contract, fallback: bool) -> None:
        self.model = model
        self.contract = contract
        self.variants: tuple[Variant, ...] = ()  # the most recently used first
        self.packings = Packings(model.target)
        self.lock = _locks.RLock()
        self.refused_whole = False
        self.fallbacks: dict[Cause, None] = {}  # why PyTorch has had to run anything
        self._fallback = fallback
        self.autocast = _compat.autocast_now()
        self.lacks_weights = any(weight.absent is not None for weight in model.weights)
        self._built: dict[str, bytes] = {}  # the code of the compile that is under way
        self._spare: dict[Hashable, CapturedVariant | None] = {}  # compiled, but never run
        self._refused: dict[Hashable, None] = {}
        self._merged: dict[Hashable, Specializer] = {}
        self._warned: set[str] = set()
        self._witness: Witness | None = None
        self._witnessed_state = 0

    def __call__(self, leaves: Sequence[Any], seed: Seed | None = None) -> Any:
        """Returns MISS where the caller must fall back to PyTorch."""
        seed = seed or Seed()
        if self.lacks_weights:
            require(weight for variant in self.variants for weight in variant.absent())
        try:
            result = self._run_existing(leaves, seed)
            return self._run_new(leaves, seed) if result is MISS else result
        except _native.Overlap as error:
            return self._run_overlapping(leaves, seed, error)
        except _native.Error as error:
            self.contract.check(leaves)
            raise Error(str(error)) from None

    def compile(self, leaves: Sequence[Any], *, is_made_up: bool = False) -> CapturedVariant:
        """Adds a program for calls like this one. Raises UnsupportedError.

        Tuning runs the call, which a loop might never finish on values that are made up.
        """
        with self.lock, Progress() as progress, _compile.public_errors():
            variant = self._compile(leaves, progress, self._fallback)
            if self.model.tuner is not None and not is_made_up:
                self._tune(self.model.tuner, variant, leaves, progress)
            self._add(variant)
            return variant

    def build(self, leaves: Sequence[Any]) -> CapturedVariant:
        """A whole program for calls like this one, neither prepared nor added."""
        with Progress() as progress, _compile.public_errors():
            return self._compile(leaves, progress, fallback=False)

    def spare(self, leaves: Sequence[Any]) -> CapturedVariant | None:
        """A whole program for exactly this call, for saving. None if there can be none."""
        key = layouts(leaves)
        known = [variant for variant in self.variants if isinstance(variant, CapturedVariant)]
        for variant in known:
            if variant.is_whole and layouts(variant.call()) == key:
                return variant
        cached = self._spare.get(key)
        if key not in self._spare or (cached is not None and not cached.is_current()):
            self._check_witness()
            try:
                self._spare[key] = self.build(leaves)
            except UnsupportedError:
                self._spare[key] = None
            self.review()
        return self._spare[key]

    def replace_weights(self, values: Mapping[Weight, torch.Tensor]) -> None:
        """Takes ownership of these values of frozen weights. If it raises, nothing has changed."""
        with self.lock, _compile.public_errors():
            family = [self, *self._merged.values()]
            dropped = (w for w in self.model.weights if w.recover and w not in values)
            values = {**values, **{weight: weight.value() for weight in dropped}}
            old = [member.variants for member in family]
            packings, new = self.packings.renewed([x for own in old for x in own], values)
            for weight, value in values.items():
                weight.become(value)
            remaining = iter(new)
            for member, own in zip(family, old, strict=True):
                member.packings, member.variants = packings, tuple(next(remaining) for _ in own)
            self._spare = {k: x and x.reloaded(packings.store) for k, x in self._spare.items()}
            packings.drop_originals(new)

    def used_weights(self) -> set[Weight]:
        variants = (x for member in (self, *self._merged.values()) for x in member.variants)
        return {weight for variant in variants for weight in (*variant.bound, *variant.live)}

    def review(self) -> None:
        """Takes note of weights that have got values, or have become state."""
        for member in (self, *self._merged.values()):
            member.variants = tuple(filter(Variant.is_current, member.variants))
            member.lacks_weights = any(w.absent is not None for w in self.model.weights)

    def duplicate(self, model: Model) -> "Specializer":
        """The same programs for a copy of the model. Nothing is compiled unless it falls back."""
        other = copy.copy(self)
        other.model, other.lock = model, _locks.RLock()
        other._built, other._spare, other._merged = {}, {}, {}
        other._refused, other._warned = dict(self._refused), set(self._warned)
        other.fallbacks = dict(self.fallbacks)
        whole = [copy.copy(variant) for variant in self.variants if variant.is_whole]
        for variant in whole:
            variant.adopt(model.weights)
        with _compile.public_errors():
            other.packings, variants = self.packings.renewed(whole, {})
            other.variants = tuple(variants)
            other.packings.drop_originals(variants)
        return other

    def prepare_for_eager(self) -> None:
        """PyTorch is about to run the model."""
        if self.lacks_weights:
            require(self.model.weights)
        if self.packings.drops_originals:
            with self.lock, _compile.public_errors():
                for weight in self.model.weights:
                    weight.move(self.model.target.home)
                self.packings.keep_originals(self.model.weights)

    def ensure(self, leaves: Sequence[Any]) -> bool:
        """Compiles a first program if there is none. False if PyTorch must run the model."""
        if not self.variants and not self.refused_whole:
            try:
                self.compile(leaves)
            except UnsupportedError as error:
                self.give_up(error)
        return bool(self.variants)

    def give_up(self, error: UnsupportedError) -> None:
        """Sends to PyTorch, from now on, the calls that no program fits; or raises the error."""
        if not self._fallback:
            raise error
        self.refused_whole = not self.variants
        self.fallbacks.update(dict.fromkeys(error._causes))
        self._warn(f"running the whole graph in PyTorch, because {describe(error._causes)}")

    def _add(self, variant: Variant) -> None:
        self.packings.prepare(variant)
        self.review()
        if len(self.variants) >= VARIANT_LIMIT:
            self._warn(
                f"this model has needed more than {VARIANT_LIMIT} programs for different "
                "sizes or strides, so calls will keep recompiling; pad to a few fixed sizes"
            )
        self.variants = (variant, *self.variants[: VARIANT_LIMIT - 1])
        self.packings.drop_originals(self.variants)

    def _compile(
        self, leaves: Sequence[Any], progress: Progress, fallback: bool
    ) -> CapturedVariant:
        """An operator that is refused for its arguments gets a second chance, decomposed."""
        native = _compile.native_operators()
        attempts: list[tuple[Capture, UnsupportedError]] = []
        while True:
            captured = self._capture(leaves, native, progress)
            try:
                return self._variant(captured, self._load(captured, captured.text, progress))
            except UnsupportedError as error:
                attempts.append((captured, error))
                refused = {cause.operator for cause in error._causes}
            if not refused <= native or not all(map(_compat.has_decomposition, refused)):
                if not fallback:
                    raise attempts[0][1] from None
                return self._split(*attempts[0], progress)
            native -= refused

    def _tune(
        self, tuner: Tuner, variant: Variant, leaves: Sequence[Any], progress: Progress
    ) -> None:
        if not variant.is_whole:
            return skip("part of it runs in PyTorch")
        if variant.absent():
            return skip("its weights have no values yet")
        self.packings.prepare(variant)
        text, store = variant.recipe.text, self.packings.store
        inputs = variant.inputs(leaves, UndrawnSeed())
        assert inputs is not None
        isa = _compile.best_for(text, self.model.target)
        if choices := tuner.choose(text, isa, store, inputs, variant.recipe.written, progress):
            code = _compile.build(text, lambda location: "", progress, isa=isa, choices=choices)
            variant.code, variant.program = {text: code}, _native.Program(code, store)
            variant.choices = {isa: choices}

    def _variant(
        self, captured: Capture, program: _native.Program | SplitProgram
    ) -> CapturedVariant:
        code, self._built = self._built, {}
        return CapturedVariant(captured, program, code, self.contract, self.model.weights)

    def _trace(
        self,
        leaves: Sequence[Any],
        native: Collection[str],
        tick: Callable[[], object] = lambda: None,
    ) -> Capture:
        with self.autocast():
            return capture(self.model, self.contract, leaves, native, tick)

    def _capture(
        self, leaves: Sequence[Any], native: Collection[str], progress: Progress
    ) -> Capture:
        captured = self._trace(leaves, native, progress.traced)
        if self.model.state:  # a snapshot; Dynamo guards the state of its own graphs
            self._witness = Witness(leaves, native, captured.text)
            self._witnessed_state = len(self.model.weights.written())
        return captured

    def _check_witness(self) -> None:
        """A weight that has since become state would change the graph, though the model has not."""
        if self._witness is not None and self._witnessed_state == len(self.model.weights.written()):
            self._witness.check(self._trace)

    def _load(self, captured: Capture, text: str, progress: Progress) -> _native.Program:
        isa = _compile.best_for(text, self.model.target)
        return self._program(text, _compile.build(text, captured.code_at, progress, isa=isa))

    def _program(self, text: str, code: bytes) -> _native.Program:
        self._built[text] = code
        return _native.Program(code, self.packings.store)

    def _split(
        self, captured: Capture, error: UnsupportedError, progress: Progress
    ) -> CapturedVariant:
        program = SplitProgram(
            captured,
            error,
            lambda text: self._load(captured, text, progress),
            self.model.target.home,
        )
        self.fallbacks.update(dict.fromkeys(program.causes))
        self._warn(f"running part of the graph in PyTorch, because {describe(program.causes)}")
        return self._variant(captured, program)

    def _run_existing(self, leaves: Sequence[Any], seed: Seed) -> Any:
        variants = self.variants
        for variant in variants:
            result = variant.run(leaves, seed)
            if result is not MISS:
                if variant is not variants[0]:
                    self._promote(variant)
                return result
        return MISS

    def _promote(self, variant: Variant) -> None:
        if self.lock.acquire(blocking=False):
            try:
                self.variants = tuple(sorted(self.variants, key=lambda other: other is not variant))
            finally:
                self.lock.release()

    def _run_new(self, leaves: Sequence[Any], seed: Seed) -> Any:
        if self.refused_whole:
            return MISS
        if self.variants or self.model.state:
            self.contract.check(leaves)
        with self.lock:
            result = self._run_existing(leaves, seed)  # another thread may have compiled by now
            if result is MISS and not (self._refused and layouts(leaves) in self._refused):
                result = self._compile_and_run(leaves, seed)
            return result

    def _compile_and_run(self, leaves: Sequence[Any], seed: Seed) -> Any:
        self._check_witness()
        try:
            variant = self.compile(leaves)
        except UnsupportedError as error:
            self.give_up(self._with_context(error, leaves) if self.variants else error)
            if self.variants:
                _remember(self._refused, layouts(leaves), None)
            return MISS
        require(variant.absent())
        result = variant.run(leaves, seed)
        if result is MISS:
            raise Error(f"a program does not fit its own call: {variant.mismatch(leaves)}")
        return result

    def _with_context(self, error: UnsupportedError, leaves: Sequence[Any]) -> UnsupportedError:
        """Says what the nearest program expects, since the call is the likeliest fault."""
        contract = self.contract
        changes = [
            f"argument '{name}' has shape {[*sizes_of(leaf)]} where the example had {[*sizes]}"
            for name, leaf, sizes in zip(contract.names, leaves, contract.sizes, strict=True)
            if tuple(sizes_of(leaf)) != sizes
        ]
        nearest = min(self.variants, key=lambda variant: variant.distance(leaves))
        facts = filter(None, [nearest.mismatch(leaves), *changes])
        error.args = (
            f"{'; '.join(facts) or 'the strides differ'}\n"
            f"For this call, {describe(error._causes)}\n"
            "Check the arguments. If PyTorch accepts them, pass fallback=True to run it there.",
        )
        return error

    def _run_overlapping(self, leaves: Sequence[Any], seed: Seed, error: _native.Overlap) -> Any:
        """Compiles the call as one on the memory that the arguments share."""
        merged = _overlap.merge(self.model, self.contract, leaves)
        if merged is None:
            raise Error(str(error)) from None
        with self.lock:
            specializer = self._merged.get(merged.key)
            if specializer is None:
                with self.autocast():
                    specializer = Specializer(merged.model, merged.contract, self._fallback)
                specializer.packings, specializer.lock = self.packings, self.lock
                _remember(self._merged, merged.key, specializer)
        try:
            return specializer(merged.leaves, seed)
        finally:
            with self.lock:
                self.review()

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"ferrule: {message}", stacklevel=2)


class QuietSpecializer(Specializer):
    """For tools, which report fallback in their own way."""

    def _warn(self, message: str) -> None:
        pass


def require(weights: Iterable[Weight]) -> None:
    """Raises Error, with their names, if any of these has no value yet."""
    names = list(dict.fromkeys(weight.name for weight in weights if weight.absent is not None))
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        raise Error(
            f"the model has no values for {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}; "
            "supply them by these names with load_state_dict or load_weights"
        )


def layouts(leaves: Sequence[Any]) -> Hashable:
    def layout(leaf: Any) -> Hashable:
        if not isinstance(leaf, torch.Tensor):
            return tuple(sizes_of(leaf))
        if is_sparse(leaf):
            return leaf.shape, Form.of(leaf), layouts(arrays_of(leaf))
        return leaf.shape, leaf.stride(), leaf.dtype

    return tuple(map(layout, leaves))


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= VARIANT_LIMIT:
        del table[next(iter(table))]
    table[key] = value
