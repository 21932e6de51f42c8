"""Made-up inputs as a safetensors file, written without NumPy."""

import json
import math
import random
import struct
from collections.abc import Sequence
from typing import Any

from ferrule._commands.usage import UsageError

_LIMIT_BYTES = 4 << 30
_PERIOD = 4099  # a prime, so that rows differ
# The name in safetensors, and the codes of `struct`.
_TYPES = {
    "bool": ("BOOL", "?"),
    "int8": ("I8", "b"),
    "int16": ("I16", "h"),
    "int32": ("I32", "i"),
    "int64": ("I64", "q"),
    "uint8": ("U8", "B"),
    "uint16": ("U16", "H"),
    "uint32": ("U32", "I"),
    "uint64": ("U64", "Q"),
    "float16": ("F16", "e"),
    "bfloat16": ("BF16", "f"),
    "float32": ("F32", "f"),
    "float64": ("F64", "d"),
    "complex64": ("C64", "ff"),
}


def supports(dtype: str) -> bool:
    return dtype in _TYPES


def write(path: str, tensors: Sequence[Any]) -> None:
    """Floats are uniform from 0 to 1. The rest are 1, which suits masks, divisors and indices."""
    patterns = [_pattern(tensor["dtype"]) for tensor in tensors]
    header, end = {}, 0
    for tensor, pattern in zip(tensors, patterns, strict=True):
        start, end = end, end + math.prod(tensor["shape"]) * (len(pattern) // _PERIOD)
        dtype, shape = _TYPES[tensor["dtype"]][0], tensor["shape"]
        header[tensor["name"]] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    if end > _LIMIT_BYTES:
        raise UsageError(f"the inputs would take {end} bytes; at most {_LIMIT_BYTES} are generated")
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry, pattern in zip(header.values(), patterns, strict=True):
            start, end = entry["data_offsets"]
            file.writelines(pattern[: end - at] for at in range(start, end, len(pattern)))


def _pattern(dtype: str) -> bytes:
    codes = _TYPES[dtype][1]
    if codes[0] not in "efd":
        return struct.pack(f"<{codes}", 1) * _PERIOD
    draw = random.Random(0).random
    numbers = (struct.pack(f"<{codes}", *(draw() for _ in codes)) for _ in range(_PERIOD))
    return b"".join(number[2:] if dtype == "bfloat16" else number for number in numbers)
