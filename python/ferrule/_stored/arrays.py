"""The tensors of any library as native ones, and back. No library is imported for that."""

import array
import functools
import importlib
import importlib.util
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ferrule import _native
from ferrule._errors import Error, summary
from ferrule._native import Tensor

_STRUCT_CODES = {"bool": "?", "int64": "q", "float16": "e", "float32": "f", "float64": "d"}


class SparseArrays(NamedTuple):
    """A sparse tensor without torch. `layout` is "coo", "csr", "csc", "bsr" or "bsc".

    `arrays` holds the index arrays and then the values, as torch's constructors take them.
    """

    layout: str
    shape: tuple[int, ...]
    arrays: tuple[Any, ...]
    coalesced: bool = True


SparseArrays.__module__ = "ferrule"


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def native(subject: str, value: Any) -> Tensor:
    """In the value's own memory if DLPack can describe that, and otherwise a read-only copy."""
    if type(value) is Tensor:
        return value
    try:
        if is_numpy(value):
            return _from_numpy(value)
        if is_torch(value):
            return Tensor(torch_tensors().exportable(subject, value))
        if hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule":
            return Tensor(value)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise Error(f"{subject} cannot be read through DLPack ({summary(error)})") from error
    raise Error(
        f"{subject} must be a NumPy array, a torch tensor or another DLPack producer, "
        f"but got a {type(value).__name__}"
    )


def integers(numbers: Sequence[int], shape: Sequence[int]) -> Tensor:
    memory = array.array("q", numbers)
    return _native.tensor_at(memory, memory.buffer_info()[0], "int64", shape)


def numbers(tensor: Tensor) -> list[Any]:
    if tensor.dtype == "bfloat16":  # the upper half of a float32
        halves = struct.iter_unpack("2s", tensor.tobytes())
        return [struct.unpack("<f", b"\0\0" + half)[0] for (half,) in halves]
    return [
        number for (number,) in struct.iter_unpack(_STRUCT_CODES[tensor.dtype], tensor.tobytes())
    ]


def to_numpy(tensor: Tensor) -> Any:
    """NumPy has no bfloat16 of its own. Without `ml_dtypes`, such a tensor stays as it is."""
    numpy = sys.modules["numpy"]
    if tensor.dtype != "bfloat16":
        return numpy.from_dlpack(tensor)
    if importlib.util.find_spec("ml_dtypes") is None:
        return tensor
    bits = numpy.from_dlpack(seen_as(tensor, "uint16", False))
    return bits.view(importlib.import_module("ml_dtypes").bfloat16)


def _from_numpy(value: Any) -> Tensor:
    numpy = sys.modules["numpy"]
    if type(value) is not numpy.ndarray and hasattr(value, "mask"):
        raise BufferError("its mask would be lost; pass `filled()`")
    try:
        return Tensor(value)
    except (BufferError, AttributeError):
        pass
    if value.dtype.name == "bfloat16":
        bits = _from_numpy(value.view("uint16"))
        return seen_as(bits, "bfloat16", bits.readonly)
    # A scalar, the other byte order, a field of a record, or read-only before NumPy 2.1.
    copy = Tensor(numpy.array(value, dtype=value.dtype.newbyteorder("=")))
    return seen_as(copy, copy.dtype, True)


def seen_as(tensor: Tensor, dtype: str, readonly: bool) -> Tensor:
    return _native.tensor_at(tensor, tensor.address, dtype, tensor.shape, tensor.strides, readonly)


@functools.cache
def torch_tensors() -> Any:
    return importlib.import_module("ferrule._stored.torch_tensors")
