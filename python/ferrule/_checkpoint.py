"""What a pickled Module holds: JSON that describes it, and a list of tensors. It has no code.

The names of the records and of their fields are part of the format, as docs/saving.md says.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch

from ferrule import (
    _checkpoint_weights,
    _compat,
    _compile,
    _coverage,
    _recipe_json,
)
from ferrule._contract import Contract
from ferrule._errors import Error
from ferrule._recipe import Recipe
from ferrule._restored import Restored
from ferrule._signature import Signature
from ferrule._specializer import Specializer
from ferrule._stored import calls, constants
from ferrule._target import Target

VERSION = 1
_HEADING = "ferrule-checkpoint"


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
                "contract": _recipe_json.encode(specializer.contract.parts()),
                "recipes": _recipe_json.encode(tuple(recipes)),
                "essential": essential,
            }
            if specializer.model.target.api != "cpu":
                content["target"] = specializer.model.target.api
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
            return Contract.of_parts(_recipe_json.decode(content["contract"])), _recipe_json.decode(
                content["recipes"]
            )

        with _compat.real_tensors():
            weights = _checkpoint_weights.restore(content, tensors)
            target = Target.named(content.get("target", "cpu"))
            restored = Restored(weights, decode, content["essential"], target)
        return calls.StoredSignature(content["signature"]), restored
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"the checkpoint of a ferrule.Module is damaged: {error}") from None


def _digest(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()
