"""`Module.save`: chooses the variants, the code and the weights of a .ferrule file."""

import functools
import importlib.metadata
import json
import os
import warnings
from collections.abc import Sequence
from typing import Any

from ferrule import (
    _compat,
    _compile,
    _coverage,
    _extensions,
    _file_variant,
    _file_writer,
    _manifest,
    _native,
    _ports,
)
from ferrule._errors import Error, refusal
from ferrule._file_writer import Sections
from ferrule._manifest import Code, FeedKind, Manifest, StoredPacking, StoredTensor
from ferrule._progress import Progress
from ferrule._restored import Restored
from ferrule._signature import Signature
from ferrule._specializer import Specializer
from ferrule._stored import calls
from ferrule._stored.constants import UnstorableError
from ferrule._variant import Variant
from ferrule._weights import Weight

_ARCHITECTURES = (("avx512", "avx2"), ("neon",))


def save(
    path: str | os.PathLike[str],
    signature: Signature | calls.StoredSignature,
    specializer: Specializer,
    origin: _coverage.Origin | None,
    instruction_sets: Sequence[str] | None,
) -> None:
    _file_writer.check_target(path)
    target = specializer.model.target
    for_cpu = target.api == "cpu" or instruction_sets is not None
    chosen = _instruction_sets(instruction_sets) if for_cpu else []
    if specializer.fallbacks:
        remedy = (
            "PyTorch runs that part, so the model cannot be saved. Change the model, or "
            "define the operators with ferrule.register_lowering, and optimize it again."
        )
        raise refusal(specializer.fallbacks, remedy)
    with specializer.lock, _compat.real_tensors(), _compile.public_errors():
        if isinstance(specializer, Restored):
            variants = list(map(specializer.unprepared, specializer.recipes))
            essential = specializer.essential
        else:
            assert origin is not None
            variants, essential = _coverage.cover(specializer, origin)
        try:
            contents = _Contents(signature, specializer, variants, essential)
        except UnstorableError as error:
            raise Error(f"the model cannot be saved: {error}") from None
        gpu = [] if target.api == "cpu" else [target.limits()]
        contents.compile([*gpu, *_with_extensions(chosen, variants)])
        _file_writer.write(path, contents.describe)


def _instruction_sets(wanted: Sequence[str] | None) -> list[str]:
    known = [name for family in _ARCHITECTURES for name in family]
    if wanted is None:
        return list(next(x for x in _ARCHITECTURES if _compile.instruction_set() in x))
    names = [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(names, list | tuple | set) or not names or any(x not in known for x in names):
        raise Error(f"instruction_sets must be a list of some of {known}, but is {wanted!r}")
    return [name for name in known if name in names]


def _with_extensions(instruction_sets: Sequence[str], variants: Sequence[Variant]) -> list[str]:
    """The runtime takes an extension's code where the CPU has it, and the plain code elsewhere."""
    useful = (_extensions.useful(x.recipe.text, isa) for isa in instruction_sets for x in variants)
    return [*instruction_sets, *dict.fromkeys(filter(None, useful))]


class _Contents:
    def __init__(
        self,
        signature: Signature | calls.StoredSignature,
        specializer: Specializer,
        variants: Sequence[Variant],
        essential: int,
    ) -> None:
        self._specializer = specializer
        self._weights = specializer.model.weights
        self._arguments = _ports.Arguments(specializer.contract, variants[0].recipe)
        used = {weight for variant in variants for weight in variant.live}
        self._state = [weight for weight in self._weights if weight in used]
        self._variants = self._storable(variants, essential)
        self._arguments.narrow([variant.recipe for variant in self._variants])
        self._results, self._records = self._translate(self._variants)
        self._python = {
            "signature": calls.encode(signature),
            "arguments": self._arguments.entries,
            "tree": _ports.stored_tree(variants[0].recipe.results),
            "results": self._results.entries,
        }
        skipped = self._weights.supplied() if _compat.skips_data() else ()
        self._reserved = {
            weight
            for weight in self._weights
            if weight.absent is not None or (weight in skipped and not weight.in_sparse)
        }
        self._code: list[dict[str, bytes]] = []
        self._stored: list[Weight] = []
        self._packings: dict[str, int] = {}

    def compile(self, instruction_sets: Sequence[str]) -> None:
        """Also packs the weights, unless some are reserved or there is code for a GPU. Then they
        are stored as they are."""
        self._code = [{isa: _code(x, isa) for isa in instruction_sets} for x in self._variants]
        is_complete = all(self._reserved.isdisjoint((*x.bound, *x.live)) for x in self._variants)
        is_complete &= self._specializer.model.target.api == "cpu"
        names = set()
        for code in (data for table in self._code for data in table.values()):
            direct, packed, packings = _native.requirements(code)
            names.update(direct if is_complete else direct + packed)
            self._packings.update(packings if is_complete else ())
        self._stored = [weight for weight in self._weights if weight.name in names]
        if is_complete:
            packings_of = self._specializer.packings
            for variant in self._variants:
                packings_of.prepare(variant)
            packings_of.drop_originals(self._variants)

    def describe(self, sections: Sections) -> Manifest:
        variants = [
            record._replace(
                graph=sections.of_bytes(variant.recipe.text.encode()),
                code=[Code(isa.split()[0], sections.of_bytes(data)) for isa, data in code.items()],
            )
            for variant, record, code in zip(self._variants, self._records, self._code, strict=True)
        ]
        written = {
            record.feeds[position].place
            for variant, record in zip(self._variants, self._records, strict=True)
            for position in variant.recipe.written
            if record.feeds[position].kind is FeedKind.INPUT
        }
        ports = enumerate(self._arguments.ports)
        return Manifest(
            producer=_producer(),
            inputs=[port._replace(written=index in written) for index, port in ports],
            outputs=self._results.ports,
            state=[self._tensor(weight, sections) for weight in self._state],
            weights=[self._tensor(weight, sections) for weight in self._stored],
            packings=[self._packing(*item, sections) for item in self._packings.items()],
            variants=variants,
            python=json.dumps(self._python, separators=(",", ":")),
        )

    def _translate(
        self, variants: Sequence[Variant]
    ) -> tuple[_ports.Results, list[_manifest.Variant]]:
        recipes = [variant.recipe for variant in variants]
        if len(set(map(_ports.structure, recipes))) > 1:
            raise UnstorableError("the kinds of its results depend on the sizes of its arguments")
        results, contract = _ports.Results(recipes), self._specializer.contract
        return results, [
            _file_variant.translate(x, contract, self._arguments, results.entries, self._state)
            for x in recipes
        ]

    def _storable(self, variants: Sequence[Variant], essential: int) -> list[Variant]:
        kept = list(variants[:essential])
        self._translate(kept)
        for variant in variants[essential:]:
            try:
                if not self._arguments.takes(variant.recipe):
                    raise UnstorableError("a sparse argument has another format than the example")
                self._translate([kept[0], variant])
                kept.append(variant)
            except UnstorableError as error:
                sizes = [["*" if n is None else n for n in own] for own in variant.recipe.sizes]
                message = f"the file has no program for arguments of sizes {sizes}, since {error}"
                warnings.warn(f"ferrule: {message}", stacklevel=5)
        return kept

    def _tensor(self, weight: Weight, sections: Sections) -> StoredTensor:
        def find() -> tuple[int, object]:
            value = weight.value().cpu()
            return value.data_ptr(), value

        own, reserved = weight.tensor, weight in self._reserved
        data = sections.reserved(own.nbytes) if reserved else sections.of_memory(own.nbytes, find)
        names = list(dict.fromkeys([weight.name, *self._keys.get(weight, ())]))
        dtype = _ports.element_type(own.dtype)
        return StoredTensor(names, dtype, [*own.shape], [*own.stride()], reserved, data)

    @functools.cached_property
    def _keys(self) -> dict[Any, list[str]]:
        keys: dict[Any, list[str]] = {}
        for key, weight in self._weights.keys.items():
            keys.setdefault(weight, []).append(key)
        return keys

    def _packing(self, key: str, size: int, sections: Sections) -> StoredPacking:
        store = self._specializer.packings.store
        found = store.packing(key)
        if found is None or found[1] != size:
            raise Error("the instruction sets disagree on how weights are packed; save only one")
        return StoredPacking(key, sections.of_memory(size, lambda: (found[0], store)))


def _code(variant: Variant, isa: str) -> bytes:
    with Progress() as progress:
        text, choices = variant.recipe.text, variant.choices.get(isa, "")
        return _compile.build(text, lambda location: "", progress, isa=isa, choices=choices)


def _producer() -> str:
    try:
        return f"ferrule {importlib.metadata.version('ferrule')}"
    except importlib.metadata.PackageNotFoundError:
        return "ferrule"
