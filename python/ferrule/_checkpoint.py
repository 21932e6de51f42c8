"""What a pickled Module holds: JSON that describes it, and a list of tensors. It has no code.

The names of the records and of their fields are part of the format, as docs/saving.md says.
"""

import base64
import dataclasses
import hashlib
import json
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ferrule import _assembly, _checks, _compat, _compile, _coverage, _placeholders, _tree
from ferrule._contract import Contract, Dim, Kind
from ferrule._errors import Error
from ferrule._formula import Fact, Formula
from ferrule._recipe import Feed, Recipe
from ferrule._restored import Restored
from ferrule._signature import Signature
from ferrule._sparse.boundary import Format
from ferrule._sparse.form import Form, build
from ferrule._specializer import Specializer
from ferrule._stored import calls, constants, nesting
from ferrule._weights import SparseWeight, Weight, Weights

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
    _coverage.refuse_fallbacks(specializer, "pickled")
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
        tensors = _describe_weights(weights, content)
    body = json.dumps(content, separators=(",", ":"))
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
            weights = _restore_weights(content, tensors)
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


def _describe_weights(weights: Weights, content: dict[str, Any]) -> list[torch.Tensor | None]:
    keyed = {x for w in weights.keys.values() for x in getattr(w, "arrays", [w])}
    groups: dict[Hashable, int] = {}
    tensors: list[torch.Tensor | None] = []
    content["weights"] = []
    for weight in weights:
        own = weight.tensor
        entry = {
            "name": weight.name,
            "dtype": constants.encode(own.dtype),
            "sizes": [*own.shape],
            "strides": [*own.stride()],
            "state": weight.live,
            "storage": None
            if weight.is_literal
            else groups.setdefault(weight.storage, len(groups)),
            "extent": weight.extent,
        }
        tensors.append(_stored_tensor(weight, weight in keyed, entry))
        content["weights"].append(entry)
    content["sparse"] = [
        [w.name, _encode(Form.of(w.tensor)), [*w.tensor.shape], [array.name for array in w.arrays]]
        for w in weights.sparse
    ]
    content["keys"] = {
        key: weights.sparse.index(w) if isinstance(w, SparseWeight) else w.name
        for key, w in weights.keys.items()
    }
    return tensors


def _stored_tensor(weight: Weight, is_keyed: bool, entry: dict[str, Any]) -> torch.Tensor | None:
    """A copy, since `torch.multiprocessing` moves the memory of what it pickles."""
    absent = weight.absent is not None
    if not _compat.skips_data():
        return None if absent else weight.value() if weight.live else weight.copy()
    if not (absent or is_keyed):  # no state dict could supply it later
        entry["bytes"] = base64.b64encode(_compat.tensor_bytes(weight.value())).decode()
        return None
    entry["reserved"] = "zeros" if not absent and _is_zero(weight.value()) else "data"
    return _placeholders.like(weight.tensor)


def _is_zero(tensor: torch.Tensor) -> bool:
    memory = tensor.as_strided([tensor.numel()], [1])
    return not memory.view(torch.uint8).any()


def _restore_weights(content: Any, tensors: Sequence[Any]) -> Weights:
    weights = Weights(live=False)
    for entry, stored in zip(content["weights"], tensors, strict=True):
        name, state = entry["name"], bool(entry["state"])
        layout = constants.decode(entry["dtype"]), entry["sizes"], entry["strides"]
        tensor, absent = _loaded_tensor(entry, layout, stored), None
        if tensor is None:
            tensor = _placeholders.placeholder(*layout)
            absent = torch.empty_strided(*layout[1:], dtype=layout[0], device="meta")
        storage = name if entry["storage"] is None else entry["storage"]
        extent = entry["extent"][0], entry["extent"][1]
        weights.add(Weight(name, tensor, storage, True, state, state, extent, absent))
    for name, form, sizes, names in content["sparse"]:
        arrays = [weights[array] for array in names]
        for array in arrays:
            array.in_sparse = True
        tensor = build(_decode(form), sizes, [array.tensor for array in arrays])
        weights.add_sparse(SparseWeight(name, tensor, arrays))
    for key, place in content["keys"].items():
        weights.keys[key] = weights.sparse[place] if isinstance(place, int) else weights[place]
    return weights


def _loaded_tensor(entry: Any, layout: tuple[Any, ...], stored: Any) -> torch.Tensor | None:
    """None if the checkpoint has no values for it."""
    dtype, sizes, strides = layout
    with torch.inference_mode(False):
        if "bytes" in entry:
            data = bytearray(base64.b64decode(entry["bytes"]).ljust(dtype.itemsize, b"\0"))
            return torch.frombuffer(data, dtype=dtype).as_strided(sizes, strides).clone()
        if stored is None or _placeholders.has_no_data(stored) or _compat.skips_data():
            return None
        if (stored.dtype, [*stored.shape], [*stored.stride()]) != layout:
            raise ValueError(f"the tensor of '{entry['name']}' is not the one that was saved")
        tensor: torch.Tensor = stored.detach().cpu()
        if tensor.is_inference():
            tensor = tensor.clone()
        # Reserved space reads as zeros until something is written to it.
        unwritten = entry.get("reserved") == "data" and tensor.numel() > 0 and _is_zero(tensor)
        return None if unwritten else tensor
