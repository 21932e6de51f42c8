"""What a pickled Module holds: JSON that describes it, and a list of tensors. It has no code.

The names of the records and of their fields are part of the format, as docs/saving.md says.
"""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch

from ferrule import (
    _assembly,
    _checkpoint_weights,
    _checks,
    _compat,
    _compile,
    _coverage,
    _tree,
)
from ferrule._contract import Contract, Dim, Kind
from ferrule._errors import Error
from ferrule._formula import Fact, Formula
from ferrule._recipe import Feed, Recipe
from ferrule._restored import Restored
from ferrule._signature import Signature
from ferrule._sparse.boundary import Format
from ferrule._sparse.form import Form
from ferrule._specializer import Specializer
from ferrule._stored import calls, constants, nesting

VERSION = 1
_HEADING = "ferrule-checkpoint"
_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Recipe, Feed, Format, Form, Formula, Fact, Dim, Kind),
        *(_checks.SameValue, _checks.SameOffset, _checks.SameFormat),
        *(_assembly.Assembly, _assembly.Dense, _assembly.Sparse, _assembly.Number),
        *(_assembly.Argument, _assembly.Constant),
    )
}


def describe(
    signature: Signature | calls.StoredSignature,
    specializer: Specializer,
    origin: _coverage.Origin | None,
) -> tuple[str, list[torch.Tensor | None]]:
    weights = specializer.model.weights
    with specializer.lock, _compat.real_tensors(), _compile.public_errors():
        if isinstance(specializer, Restored):
            recipes, essential = specializer.recipes, specializer.essential
        else:
            assert origin is not None
            variants, essential = _coverage.cover(specializer, origin)
            recipes = [variant.recipe for variant in variants]
        try:
            content = {
                "signature": calls.encode(signature),
                "contract": _encode(specializer.contract.parts()),
                "recipes": _encode(tuple(recipes)),
                "essential": essential,
            }
        except (constants.UnstorableError, ValueError) as error:
            raise Error(f"the Module cannot be pickled: {error}") from None
        table, tensors = _checkpoint_weights.describe(weights)
    body = json.dumps(content | table, separators=(",", ":"))
    return f"{_HEADING} {VERSION} {_digest(body)}\n{body}", tensors


def restore(description: str, tensors: Sequence[Any]) -> tuple[calls.StoredSignature, Restored]:
    try:
        heading, _, body = description.partition("\n")
        name, version, digest = heading.split(" ")[:3]
        if name == _HEADING and int(version) > VERSION:
            raise Error(
                f"the checkpoint has version {version}, but this Ferrule reads up to {VERSION}; "
                "upgrade Ferrule"
            )
        if name != _HEADING or digest != _digest(body):
            raise ValueError("its checksum is wrong")
        content = json.loads(body)

        def decode() -> tuple[Contract, Sequence[Recipe]]:
            return Contract.of_parts(_decode(content["contract"])), _decode(content["recipes"])

        with _compat.real_tensors():
            weights = _checkpoint_weights.restore(content, tensors)
            restored = Restored(weights, decode, content["essential"])
        return calls.StoredSignature(content["signature"]), restored
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"the checkpoint of a ferrule.Module is damaged: {error}") from None


def _digest(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()


def _encode(value: Any) -> Any:
    kind = type(value)
    if kind is _tree.Tree or kind is dict:
        return {"tree": value if kind is dict else nesting.encode(value)}
    if _RECORDS.get(kind.__name__) is kind:
        if kind is Formula:
            value.check()
        fields = dataclasses.asdict(value) if kind is Dim else value._asdict()
        return {"record": kind.__name__, **{name: _encode(x) for name, x in fields.items()}}
    return list(map(_encode, value)) if isinstance(value, tuple) else constants.encode(value)


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_decode, data))
    if isinstance(data, dict) and "record" in data:
        fields = {name: _decode(x) for name, x in data.items() if name != "record"}
        record = _RECORDS[data["record"]](**fields)
        if isinstance(record, Formula):
            record.check()
        return record
    return data["tree"] if isinstance(data, dict) and "tree" in data else constants.decode(data)
