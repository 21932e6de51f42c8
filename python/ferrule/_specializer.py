"""The programs of one model: finds one that fits a call, and captures another if none does."""

import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from ferrule import _compat, _compile, _native, _overlap
from ferrule._capture import Capture, Model, capture
from ferrule._contract import Contract, sizes_of
from ferrule._errors import Error, UnsupportedError, describe
from ferrule._progress import Progress
from ferrule._random import Seed
from ferrule._sparse.form import Form, arrays_of, is_sparse
from ferrule._split import SplitProgram
from ferrule._variant import MISS, Variant
from ferrule._witness import Witness

VARIANT_LIMIT = 32


class Specializer:
    def __init__(self, model: Model, contract: Contract, fallback: bool) -> None:
        self.model = model
        self.contract = contract
        self.variants: tuple[Variant, ...] = ()  # the most recently used first
        self._fallback = fallback
        self._autocast = _compat.autocast_now()
        self._store = _compile.new_store()
        self._lock = threading.RLock()
        self._refused_whole = False
        self._refused: dict[Hashable, None] = {}
        self._merged: dict[Hashable, Specializer] = {}
        self._warned: set[str] = set()
        self._witness: Witness | None = None

    def __call__(self, leaves: Sequence[Any], seed: Seed | None = None) -> Any:
        """Returns MISS where the caller must fall back to PyTorch."""
        seed = seed or Seed()
        try:
            result = self._run_existing(leaves, seed)
            return self._run_new(leaves, seed) if result is MISS else result
        except _native.Overlap as error:
            return self._run_overlapping(leaves, seed, error)
        except _native.Error as error:
            self.contract.check(leaves)
            raise Error(str(error)) from None

    def compile(self, leaves: Sequence[Any]) -> Variant:
        """Adds a program for calls like this one. Raises UnsupportedError."""
        with self._lock, Progress() as progress, _compile.public_errors():
            variant = self._compile(leaves, progress)
            for weight in variant.bound:
                if weight.name not in self._store:
                    self._store.bind(weight.name, weight.tensor)
            variant.program.prepare(torch.get_num_threads())
            # A weight that this capture writes is no longer the constant that earlier ones bound.
            valid = [old for old in self.variants if not any(weight.live for weight in old.bound)]
            if len(valid) >= VARIANT_LIMIT:
                self._warn(
                    f"this model has needed more than {VARIANT_LIMIT} programs for different "
                    "sizes or strides, so calls will keep recompiling; pad to a few fixed sizes"
                )
            self.variants = (variant, *valid[: VARIANT_LIMIT - 1])
            return variant

    def ensure(self, leaves: Sequence[Any]) -> bool:
        """Compiles a first program if there is none. False if PyTorch must run the model."""
        if not self.variants and not self._refused_whole:
            try:
                self.compile(leaves)
            except UnsupportedError as error:
                self.give_up(error)
        return bool(self.variants)

    def give_up(self, error: UnsupportedError) -> None:
        """Sends to PyTorch, from now on, the calls that no program fits; or raises the error."""
        if not self._fallback:
            raise error
        self._refused_whole = not self.variants
        self._warn(f"running the whole graph in PyTorch, because {describe(error._causes)}")

    def _compile(self, leaves: Sequence[Any], progress: Progress) -> Variant:
        """An operator that is refused for its arguments gets a second chance, decomposed."""
        native = _compile.native_operators()
        attempts: list[tuple[Capture, UnsupportedError]] = []
        while True:
            captured = self._capture(leaves, native, progress)
            try:
                return Variant(
                    captured, self._load(captured, captured.text, progress), self.contract
                )
            except UnsupportedError as error:
                attempts.append((captured, error))
                refused = {cause.operator for cause in error._causes}
            if not refused <= native or not all(map(_compat.has_decomposition, refused)):
                return self._split(*attempts[0], progress)
            native -= refused

    def _capture(
        self, leaves: Sequence[Any], native: Collection[str], progress: Progress
    ) -> Capture:
        model, contract, autocast = self.model, self.contract, self._autocast

        def run(leaves: Sequence[Any], tick: Callable[[], object] = lambda: None) -> Capture:
            with autocast():
                return capture(model, contract, leaves, native, tick)

        captured = run(leaves, progress.traced)
        if model.state:  # a snapshot; Dynamo guards the state of its own graphs
            self._witness = Witness(run, leaves, captured.text)
        return captured

    def _load(self, captured: Capture, text: str, progress: Progress) -> _native.Program:
        return _compile.load(text, self._store, captured.code_at, progress)

    def _split(self, captured: Capture, error: UnsupportedError, progress: Progress) -> Variant:
        if not self._fallback:
            raise error from None
        program = SplitProgram(captured, error, lambda text: self._load(captured, text, progress))
        self._warn(f"running part of the graph in PyTorch, because {describe(program.causes)}")
        return Variant(captured, program, self.contract)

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
        if self._lock.acquire(blocking=False):
            try:
                self.variants = tuple(sorted(self.variants, key=lambda other: other is not variant))
            finally:
                self._lock.release()

    def _run_new(self, leaves: Sequence[Any], seed: Seed) -> Any:
        if self._refused_whole:
            return MISS
        if self.variants:
            self.contract.check(leaves)
        with self._lock:
            result = self._run_existing(leaves, seed)  # another thread may have compiled by now
            if result is MISS and not (self._refused and _layouts(leaves) in self._refused):
                result = self._compile_and_run(leaves, seed)
            return result

    def _compile_and_run(self, leaves: Sequence[Any], seed: Seed) -> Any:
        if self._witness is not None:
            self._witness.check()
        try:
            variant = self.compile(leaves)
        except UnsupportedError as error:
            self.give_up(self._with_context(error, leaves) if self.variants else error)
            if self.variants:
                _remember(self._refused, _layouts(leaves), None)
            return MISS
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
        with self._lock:
            specializer = self._merged.get(merged.key)
            if specializer is None:
                with self._autocast():
                    specializer = Specializer(merged.model, merged.contract, self._fallback)
                specializer._store = self._store
                _remember(self._merged, merged.key, specializer)
        return specializer(merged.leaves, seed)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"ferrule: {message}", stacklevel=2)


class QuietSpecializer(Specializer):
    """For tools, which report fallback in their own way."""

    def _warn(self, message: str) -> None:
        pass


def _layouts(leaves: Sequence[Any]) -> Hashable:
    def layout(leaf: Any) -> Hashable:
        if not isinstance(leaf, torch.Tensor):
            return tuple(sizes_of(leaf))
        if is_sparse(leaf):
            return leaf.shape, Form.of(leaf), _layouts(arrays_of(leaf))
        return leaf.shape, leaf.stride(), leaf.dtype

    return tuple(map(layout, leaves))


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= VARIANT_LIMIT:
        del table[next(iter(table))]
    table[key] = value
