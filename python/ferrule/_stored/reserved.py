"""Weights that arrive after a file was saved, and the space that it reserves for them."""

import array
import contextlib
import json
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from ferrule import _native
from ferrule._errors import Error
from ferrule._stored import arrays, safetensors

FilePath = str | os.PathLike[str]
Weights = Mapping[str, Any] | FilePath
Entry = Mapping[str, Any]  # a weight or state, as the file's description has it

_MARK = b"\xa5\xc3\xb5\xff\xe1\x96\xf7\xffreserved"
_SEAL = struct.Struct("<QQ")


@contextlib.contextmanager
def file_errors(path: FilePath) -> Iterator[None]:
    try:
        yield
    except _native.Error as error:
        raise Error(str(error)) from None
    except OSError as error:
        raise Error(f"cannot use {os.fspath(path)}: {error.strerror}") from None


def entries(description: Mapping[str, Any]) -> list[Entry]:
    return [*description["weights"], *description["state"]]


def write_weights(path: FilePath, weights: Weights) -> list[str]:
    """Fills the space that a `.ferrule` file reserves, and returns the names that it still lacks.

    `weights` maps any of the model's names to tensors, or is the path of a safetensors file.
    Nothing is written unless all of them fit. The file must not be in use.
    """
    with file_errors(path), open(path, "r+b") as file:
        description = json.loads(_native.Model(path, describe=True, trust_weights=True).description)
        matched = match(description, weights)
        for entry, tensor in matched:
            if not entry["reserved"]:
                check_same(file, entry, tensor)
        for entry, tensor in matched:
            if entry["reserved"]:
                _write(file, entry, tensor)
        os.fsync(file.fileno())
    return still_missing(description, matched)


def match(description: Mapping[str, Any], weights: Weights) -> list[tuple[Entry, _native.Tensor]]:
    """Other names are passed over, since a state dict also has tensors that a model never reads."""
    if not any(entry["reserved"] for entry in entries(description)):
        raise Error(
            "the file holds its weights and reserves no space for others; "
            "call load_state_dict on the ferrule.Module and save it again"
        )
    if isinstance(weights, str | os.PathLike):
        weights = safetensors.read(weights)
    if not isinstance(weights, Mapping):
        raise Error(
            "weights must map names to tensors, or be the path of a safetensors file, "
            f"but got a {type(weights).__name__}"
        )
    matched = []
    for entry in entries(description):
        given = [(name, weights[name]) for name in entry["names"] if name in weights]
        tensors = [_fitting(entry, name, value) for name, value in given]
        for (name, _), other in zip(given[1:], tensors[1:], strict=True):
            if not _are_equal(tensors[0], other):
                raise Error(
                    f"weights '{given[0][0]}' and '{name}' are tied, but their values differ"
                )
        matched += [(entry, tensor) for tensor in tensors[:1]]
    if weights and not matched:
        wanted = next(entry["name"] for entry in entries(description) if entry["reserved"])
        raise Error(
            f"the model has none of these weights: their names are like {next(iter(weights))!r}, "
            f"and its own like {wanted!r}"
        )
    return matched


def still_missing(description: Mapping[str, Any], matched: list[tuple[Entry, Any]]) -> list[str]:
    given = {entry["name"] for entry, _ in matched}
    return [x["name"] for x in entries(description) if x["missing"] and x["name"] not in given]


def check_same(file: BinaryIO, entry: Entry, tensor: _native.Tensor) -> None:
    """A weight that cannot be replaced may be given all the same, if nothing is lost by that."""
    file.seek(entry["offset"])
    if file.read(entry["bytes"]) != _laid_out(entry, tensor).tobytes():
        raise Error(
            f"the file already holds weight '{entry['name']}', with other values; leave it out"
        )


def _fitting(entry: Entry, name: str, value: Any) -> _native.Tensor:
    tensor = arrays.native(f"weight '{name}'", value)
    if tensor.dtype != entry["dtype"] or [*tensor.shape] != entry["shape"]:
        raise Error(
            f"weight '{name}' must have dtype {entry['dtype']} and shape {entry['shape']}, "
            f"but got {tensor.dtype} and {[*tensor.shape]}"
        )
    return tensor


def _are_equal(a: _native.Tensor, b: _native.Tensor) -> bool:
    return (a.address, a.strides) == (b.address, b.strides) or a.tobytes() == b.tobytes()


def _laid_out(entry: Entry, tensor: _native.Tensor) -> "array.array[int]":
    memory = array.array("B", [0]) * int(entry["bytes"])
    address = memory.buffer_info()[0]
    layout = entry["dtype"], entry["shape"], entry["strides"]
    _native.copy(_native.tensor_at(memory, address, *layout), tensor)
    return memory


def _write(file: BinaryIO, entry: Entry, tensor: _native.Tensor) -> None:
    """The space ends with the mark until the last write, so an interruption leaves it missing."""
    memory = _laid_out(entry, tensor)
    size = len(memory)
    tail = size - len(_MARK) if size >= 2 * len(_MARK) else 0
    seal = _SEAL.pack(1, _native.checksum(memory.buffer_info()[0], size))
    data = memoryview(memory)
    unsealed = (2 * _MARK)[: size - tail] + _SEAL.pack(0, 0)
    for start, content in ((tail, unsealed), (0, data[:tail]), (tail, bytes(data[tail:]) + seal)):
        file.seek(entry["offset"] + start)
        file.write(content)
        file.flush()
