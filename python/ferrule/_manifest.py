"""The records of a .ferrule file and their bytes. docs/file-format.md describes them."""

import ctypes
import enum
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ferrule import _native

HEADER_BYTES = 48
ALIGNMENT = 64
SEAL_BYTES = 16
RESERVED_MARK = b"\xa5\xc3\xb5\xff\xe1\x96\xf7\xffreserved"
VERSION = 1
_MAGIC = b"\x89FERRULE"

SizeKind = enum.IntEnum("SizeKind", "CONSTANT SYMBOL ADD MUL FLOOR_DIV MIN MAX", start=0)
FactKind = enum.IntEnum("FactKind", "SIZE STRIDE ELEMENT OUTPUT", start=0)
FeedKind = enum.IntEnum("FeedKind", "INPUT CARRIER STATE SEED", start=0)
ResultKind = enum.IntEnum(
    "ResultKind", "OUTPUT VIEW_OF_OUTPUT VIEW_OF_INPUT NUMBER NUMBERS", start=0
)


class ElementType(NamedTuple):
    code: int
    bits: int


class Section(NamedTuple):
    offset: int
    bytes: int
    checksum: int


class Port(NamedTuple):
    name: str
    type: ElementType
    sizes: Sequence[int]
    written: bool = False


class StoredTensor(NamedTuple):
    names: Sequence[str]
    type: ElementType
    sizes: Sequence[int]
    strides: Sequence[int]
    reserved: bool
    data: Section


class StoredPacking(NamedTuple):
    key: str
    data: Section


class SizeOp(NamedTuple):
    kind: SizeKind
    a: int
    b: int


class Guard(NamedTuple):
    condition: int
    text: str


class Fact(NamedTuple):
    kind: FactKind
    tensor: int
    position: int = 0


class Feed(NamedTuple):
    kind: FeedKind
    place: int = 0


class Result(NamedTuple):
    kind: ResultKind
    place: int
    type: ElementType
    sizes: Sequence[int] = ()
    strides: Sequence[int] = ()
    byte_offset: int = 0


class Code(NamedTuple):
    isa: str
    program: Section


class Variant(NamedTuple):
    graph: Section
    code: Sequence[Code]
    facts: Sequence[Fact]
    sizes: Sequence[SizeOp]
    guards: Sequence[Guard]
    feeds: Sequence[Feed]
    results: Sequence[Result]
    takes_copies: bool


class Manifest(NamedTuple):
    producer: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    state: Sequence[StoredTensor]
    weights: Sequence[StoredTensor]
    packings: Sequence[StoredPacking]
    variants: Sequence[Variant]
    python: str


# The `struct` code of each record's integers. Kinds and bools take one byte.
_INTEGERS: dict[type, str] = {
    **dict.fromkeys([Guard, Fact, Feed, Result], "I"),
    **dict.fromkeys([Port, StoredTensor, SizeOp], "q"),
    ElementType: "B",
    Section: "Q",
}


def head(manifest: Manifest, file_bytes: int) -> bytes:
    """The header and the manifest. Their length does not depend on any offset or checksum."""
    body = _encode(manifest, "")
    start = _MAGIC + struct.pack("<4Q", VERSION, file_bytes, len(body), checksum(body))
    return start + struct.pack("<Q", checksum(start)) + body


def checksum(data: bytes) -> int:
    return _native.checksum(ctypes.cast(data, ctypes.c_void_p).value or 0, len(data))  # type: ignore[arg-type]


def _encode(value: Any, integer: str) -> bytes:
    if isinstance(value, bool | enum.IntEnum):
        return bytes([value])
    if isinstance(value, int):
        return struct.pack(f"<{integer}", value)
    if isinstance(value, str):
        text = value.encode(errors="backslashreplace")
        return struct.pack("<Q", len(text)) + text
    if hasattr(value, "_fields"):
        return b"".join(_encode(field, _INTEGERS.get(type(value), "")) for field in value)
    return struct.pack("<Q", len(value)) + b"".join(_encode(item, integer) for item in value)
