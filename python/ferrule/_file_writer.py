"""Lays out the sections of a .ferrule file, and replaces the old file only when all is on disk."""

import contextlib
import ctypes
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO

from ferrule import _manifest, _native
from ferrule._errors import Error
from ferrule._manifest import ALIGNMENT, RESERVED_MARK, SEAL_BYTES, Manifest, Section


class Sections:
    """Without a file it only counts."""

    def __init__(self, file: BinaryIO | None, start: int) -> None:
        self._file = file
        self.end = start

    def of_bytes(self, data: bytes) -> Section:
        offset = self._take(len(data))
        self._write(offset, data)
        return Section(offset, len(data), _manifest.checksum(data))

    def of_memory(self, size: int, find: Callable[[], tuple[int, object]]) -> Section:
        """`find` gives the address, and what keeps it valid."""
        offset = self._take(size)
        if self._file is None:
            return Section(offset, size, 0)
        address, _owner = find()
        if size:
            self._write(offset, memoryview((ctypes.c_char * size).from_address(address)))
        return Section(offset, size, _native.checksum(address, size))

    def reserved(self, size: int) -> Section:
        """Between the marks it leaves a hole, which takes no room on most file systems."""
        offset, mark = self._take(size + SEAL_BYTES), len(RESERVED_MARK)
        if size < 2 * mark:
            self._write(offset, (RESERVED_MARK * 2)[:size])
        else:
            self._write(offset, RESERVED_MARK)
            self._write(offset + size - mark, RESERVED_MARK)
        return Section(offset, size, 0)

    def _take(self, size: int) -> int:
        offset = -(-self.end // ALIGNMENT) * ALIGNMENT
        self.end = offset + size
        return offset

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        if self._file is not None:
            self._file.seek(offset)
            self._file.write(data)


def check_target(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"the path must be a string or a Path, but is a {type(path).__name__}")
    if os.path.exists(path) and not os.path.isfile(path):
        raise Error(f"'{os.fspath(path)}' is not a regular file; name a file to write")
    if not os.path.isdir(os.path.dirname(os.path.abspath(path))) or not os.path.basename(path):
        raise Error(f"'{os.fspath(path)}' is not a file in a folder that exists")


def write(path: str | os.PathLike[str], describe: Callable[[Sections], Manifest]) -> None:
    """`describe` adds the sections. It is called twice, the first time to size the manifest."""
    start = len(_manifest.head(describe(Sections(None, 0)), 0))
    try:
        with _replacing(os.path.realpath(path)) as file:
            sections = Sections(file, start)
            head = _manifest.head(describe(sections), sections.end)
            file.truncate(sections.end)
            file.seek(0)
            file.write(head)
    except OSError as error:
        reason = error.strerror or error
        raise Error(f"'{os.fspath(path)}' cannot be written, and is unchanged: {reason}") from None


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    temporary = os.path.join(os.path.dirname(path), f".ferrule-{secrets.token_hex(8)}.partial")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
