"""The programs of single operators. Each serves all sizes, and is kept on disk with its recipe, so
that a later process need not capture it."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ferrule import _cache, _checks, _compat_backend, _compile, _lowering, _native, _recipe_json
from ferrule._assembly import Assembly, Constant, Dense, Part, Sparse
from ferrule._capture import Model
from ferrule._contract import Contract, Dim
from ferrule._errors import Cause, UnsupportedError, refusal
from ferrule._progress import Progress
from ferrule._recipe import Recipe
from ferrule._sparse.boundary import CARRIER
from ferrule._specializer import Specializer
from ferrule._target import DEVICE_NAME, Target
from ferrule._variant import MISS
from ferrule._weights import Weights

_KIND = "operator"
_MOST_PROGRAMS = 64
_TENSOR = torch.Tensor


class Program:
    def __init__(self, recipe: Recipe, code: bytes) -> None:
        self.recipe = recipe
        self._program = _native.Program(code, _store())
        self._check = _checks.predicate(recipe.checks)
        self._fed = [feed.leaf for feed in recipe.feeds]
        self._build = recipe.results.builder()
        self._places = _places_of(recipe.results, len(self._fed))

    def run(self, leaves: Sequence[Any], generator: torch.Generator | None) -> Any:
        """MISS if the call does not fit. Torch's dispatcher counts the writes."""
        if self._check is not None and not self._check(leaves):
            return MISS
        inputs = [
            leaf if isinstance(leaf := leaves[index], _TENSOR) else CARRIER.expand(leaf)
            for index in self._fed
        ]
        if self.recipe.streams:
            seed = torch.empty((), dtype=torch.int64, device="cpu")
            if not self._program.accepts([*inputs, seed]):
                return MISS
            inputs.append(seed.random_(-(2**63), None, generator=generator))
        outputs = self._program.try_run(inputs, 1)
        return MISS if outputs is None else self._build(outputs, inputs, leaves)

    def teach(
        self,
        shortcuts: _native.Shortcuts,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        carries: bool,
        sizes: Sequence[int],
    ) -> None:
        """Unless `run` has more to do than to pass tensors on."""
        if self._check is None and not self.recipe.streams and self._places is not MISS:
            program, fed, places = self._program, self._fed, self._places
            shortcuts.learn(tuple(args), kwargs, program, carries, sizes, fed, places)


def _places_of(results: Assembly, inputs: int) -> Any:
    """As `Shortcuts.learn` takes them, or MISS if a result has to be built."""

    def is_plain(part: Part) -> bool:
        return part.view is None if isinstance(part, Dense) else part == Constant(None)

    def in_tuples(nest: Any) -> Any:
        return tuple(map(in_tuples, nest)) if isinstance(nest, list | tuple) else nest

    if not all(map(is_plain, results.parts)):
        return MISS
    return in_tuples(results.builder()(range(results.outputs), range(-1, ~inputs, -1), ()))


class Family:
    """The programs for one operator's calls that agree in all but sizes and strides."""

    def __init__(self, description: str) -> None:
        self.programs: list[Program] = []
        self._name = _cache.key(description, _environment())
        with contextlib.suppress(ValueError, UnsupportedError):
            self.programs = [Program(recipe, _code(recipe.text)) for recipe in self._read()]

    def add(self, function: Callable[[Sequence[Any]], Any], leaves: Sequence[Any]) -> Program:
        """Raises UnsupportedError."""
        try:
            program = _compile_program(function, leaves, varies=True)
        except UnsupportedError as error:
            if all(cause.reason == "no lowering" for cause in error._causes):
                raise
            program = _compile_program(function, leaves, varies=False)
        self.programs = [*self.programs[1 - _MOST_PROGRAMS :], program]
        if not _lowering.registered():
            with contextlib.suppress(ValueError):
                recipes = tuple(x.recipe for x in self.programs if not x.recipe.bound)
                text = json.dumps(_recipe_json.encode(recipes))
                _cache.write(self._name, f"{_cache.key(text)}\n{text}".encode(), _KIND)
        return program

    def _read(self) -> Sequence[Recipe]:
        """A damaged entry counts as empty."""
        data = (_cache.read(self._name, _KIND) or b"").decode(errors="replace")
        digest, _, text = data.partition("\n")
        is_usable = digest == _cache.key(text) and not _lowering.registered()
        return _recipe_json.decode(json.loads(text)) if is_usable else ()


def _compile_program(
    function: Callable[[Sequence[Any]], Any], leaves: Sequence[Any], *, varies: bool
) -> Program:
    names = [f"operand {index}" for index in range(len(leaves))]
    dims = [
        tuple(Dim(f"{name}.{axis}") if varies else None for axis in range(leaf.dim()))
        if isinstance(leaf, _TENSOR)
        else (Dim(name) if varies and leaf > 1 else None,)
        for name, leaf in zip(names, leaves, strict=True)
    ]
    with _compat_backend.outside_a_kernel():
        model = Model(function, Weights(live=False), target=_target())
        specializer = Specializer(model, Contract(names, leaves, dims), fallback=False)
        variant = specializer.build(leaves)
    if any(isinstance(part, Sparse) for part in variant.recipe.results.parts):
        raise refusal([Cause(reason="the device has no sparse tensors")])
    for weight in variant.bound:  # constants, which are named by their contents
        if weight.name not in _store():
            _store().bind(weight.name, weight.tensor)
    return Program(variant.recipe, variant.code[variant.recipe.text])


def _code(text: str) -> bytes:
    with Progress() as progress:
        return _compile.build(text, lambda location: "", progress, isa=_target().limits())


@functools.cache
def _target() -> Target:
    return Target("opencl", home=torch.device(DEVICE_NAME, 0))


@functools.cache
def _store() -> _native.Store:
    """One for all operators, which thus share their working memory."""
    return _compile.new_store(_target())


@functools.cache
def _environment() -> str:
    """All that a recipe depends on besides the call."""
    sources = sorted(Path(__file__).parents[1].glob("**/*.py"))
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, sources)]
    return _cache.key(
        str(torch.__version__), _native.compiler_id(), _target().limits(), repr(stamps)
    )
