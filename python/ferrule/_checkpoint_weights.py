"""The weights of a pickled Module: a table that is plain data, and a tensor or None for each."""

import base64
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ferrule import _compat, _placeholders
from ferrule._errors import Error
from ferrule._sparse.form import Form, build
from ferrule._stored import constants
from ferrule._weights import SparseWeight, Weight, Weights


def describe(weights: Weights) -> tuple[dict[str, Any], list[torch.Tensor | None]]:
    keyed = weights.supplied()
    groups: dict[Hashable, int] = {}
    tensors: list[torch.Tensor | None] = []
    content: dict[str, Any] = {"weights": []}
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
            "same_layout": weight.same_layout,
            "parameter": isinstance(own, torch.nn.Parameter),
        }
        tensors.append(_stored_tensor(weight, weight in keyed, entry))
        content["weights"].append(entry)
    content["sparse"] = [
        {
            "name": w.name,
            "form": constants.encode(tuple(Form.of(w.tensor))),
            "sizes": [*w.tensor.shape],
            "arrays": [array.name for array in w.arrays],
            "parameter": isinstance(w.tensor, torch.nn.Parameter),
        }
        for w in weights.sparse
    ]
    content["keys"] = {
        key: weights.sparse.index(w) if isinstance(w, SparseWeight) else w.name
        for key, w in weights.keys.items()
    }
    return content, tensors


def _stored_tensor(weight: Weight, is_keyed: bool, entry: dict[str, Any]) -> torch.Tensor | None:
    """A copy, since `torch.multiprocessing` moves the memory of what it pickles."""
    absent = weight.absent is not None
    if not _compat.skips_data():
        return None if absent else weight.value().cpu() if weight.live else weight.copy()
    if not (absent or is_keyed):  # no state dict could supply it later
        entry["bytes"] = base64.b64encode(_compat.tensor_bytes(weight.value().cpu())).decode()
        return None
    entry["reserved"] = "zeros" if not absent and _is_zero(weight.value()) else "data"
    return _placeholders.like(weight.tensor)


def _is_zero(tensor: torch.Tensor) -> bool:
    memory = tensor.as_strided([tensor.numel()], [1])
    return not memory.view(torch.uint8).any()


@torch.inference_mode(False)
def restore(content: Any, tensors: Sequence[Any]) -> Weights:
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
        tensor, same_layout = _of_its_kind(tensor, entry), bool(entry["same_layout"])
        weights.add(Weight(name, tensor, storage, same_layout, state, state, extent, absent))
    for entry in content["sparse"]:
        arrays = [weights[array] for array in entry["arrays"]]
        for array in arrays:
            array.in_sparse = True
        form = Form(*constants.decode(entry["form"]))
        tensor = build(form, entry["sizes"], [array.tensor for array in arrays])
        weights.add_sparse(SparseWeight(entry["name"], _of_its_kind(tensor, entry), arrays))
    for key, place in content["keys"].items():
        weights.keys[key] = weights.sparse[place] if isinstance(place, int) else weights[place]
    return weights


def _of_its_kind(tensor: torch.Tensor, entry: Any) -> torch.Tensor:
    return torch.nn.Parameter(tensor, requires_grad=False) if entry["parameter"] else tensor


def _loaded_tensor(entry: Any, layout: tuple[Any, ...], stored: Any) -> torch.Tensor | None:
    """None if the checkpoint has no values for it."""
    dtype, sizes, strides = layout
    if "bytes" in entry:
        data = bytearray(base64.b64decode(entry["bytes"]).ljust(dtype.itemsize, b"\0"))
        return torch.frombuffer(data, dtype=dtype).as_strided(sizes, strides).clone()
    if stored is None or _placeholders.has_no_data(stored) or _compat.skips_data():
        return None
    if (stored.dtype, [*stored.shape], [*stored.stride()]) != layout:
        raise ValueError(f"the tensor of '{entry['name']}' is not the one that was saved")
    if not stored.is_cpu:
        raise Error(f"a ferrule.Module cannot be loaded to {stored.device}; map it to the cpu")
    # Never a copy: torch's legacy format fills the memory only after everything is unpickled.
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    tensor.set_(stored.untyped_storage(), stored.storage_offset(), sizes, strides)
    # Reserved space reads as zeros until something is written to it.
    unwritten = entry.get("reserved") == "data" and tensor.numel() > 0 and _is_zero(tensor)
    return None if unwritten else tensor
