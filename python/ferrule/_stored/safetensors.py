"""Reads safetensors files. The format's own package needs NumPy or torch, and this does not."""

import ctypes
import json
import math
import mmap
import os
from typing import Any

from ferrule import _native
from ferrule._errors import Error

_MOST_HEADER_BYTES = 100_000_000
_MOST_AXES = 64
_DTYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "U16": ("uint16", 2),
    "U32": ("uint32", 4),
    "U64": ("uint64", 8),
    "I8": ("int8", 1),
    "I16": ("int16", 2),
    "I32": ("int32", 4),
    "I64": ("int64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "C64": ("complex64", 8),
}


def read(path: str | os.PathLike[str]) -> dict[str, _native.Tensor]:
    """The tensors by name, in mapped memory. Writing to one does not change the file."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size < 8:
                raise ValueError("it is too short for a header")
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return _tensors(memory)
    except OSError as error:
        raise Error(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{os.fspath(path)} is not a valid safetensors file: {error}") from None


def _tensors(memory: mmap.mmap) -> dict[str, _native.Tensor]:
    start = 8 + int.from_bytes(memory[:8], "little")
    if start > min(len(memory), 8 + _MOST_HEADER_BYTES):
        raise ValueError(
            f"its header claims {start - 8} bytes, but the file has {len(memory)} "
            f"and the limit is {_MOST_HEADER_BYTES}"
        )
    header = json.loads(memory[8:start].decode(), object_pairs_hook=_without_repeats)
    if not isinstance(header, dict):
        raise ValueError("its header is no JSON object")
    header.pop("__metadata__", None)
    for name, entry in header.items():
        _check_entry(name, entry)
    position = 0
    for (begin, end), name in sorted((x["data_offsets"], name) for name, x in header.items()):
        if begin != position:
            raise ValueError(f"'{name}' starts at byte {begin} of the data, and not at {position}")
        position = end
    if start + position != len(memory):
        raise ValueError(f"its tensors take {position} bytes, but it has {len(memory) - start}")

    owner = ctypes.c_char.from_buffer(memory)
    data = ctypes.addressof(owner) + start
    return {
        name: _native.tensor_at(
            owner, data + entry["data_offsets"][0], _DTYPES[entry["dtype"]][0], entry["shape"]
        )
        for name, entry in header.items()
    }


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) != len(pairs):
        raise ValueError("its header repeats a name")
    return table


def _are_counts(numbers: Any) -> bool:
    return isinstance(numbers, list) and all(type(x) is int and x >= 0 for x in numbers)


def _check_entry(name: str, entry: Any) -> None:
    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = map(fields.get, ("dtype", "shape", "data_offsets"))
    if not isinstance(dtype, str) or dtype not in _DTYPES:
        raise ValueError(f"'{name}' has dtype {dtype!r:.40}, which is not supported")
    if not _are_counts(shape) or not _are_counts(offsets) or len(fields["data_offsets"]) != 2:
        raise ValueError(f"'{name}' lacks a valid shape or valid data_offsets")
    sizes, (begin, end) = fields["shape"], fields["data_offsets"]
    if len(sizes) > _MOST_AXES or math.prod(filter(None, sizes)) >= 2**58:
        raise ValueError(f"'{name}' has more than {_MOST_AXES} axes, or impossibly large ones")
    if end - begin != (needed := math.prod(sizes) * _DTYPES[dtype][1]):
        raise ValueError(f"'{name}' has {end - begin} bytes, but its shape {sizes} needs {needed}")
