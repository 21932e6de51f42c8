"""The disk cache of compiled programs, the records of tuning, and the recipes of operators.

An entry appears by one atomic rename, so readers need no lock and a kill leaves at most a
temporary file. Programs carry their own checksum. Any failure here costs only speed.
"""

import contextlib
import hashlib
import os
import re
import tempfile
import time
from pathlib import Path

from ferrule._errors import Error

_DEFAULT_BYTES = 1 << 30
_STALE_SECONDS = 3600
_TAG_BYTES = 16
# Only files with these names are ever deleted, whatever else the folder holds.
_ENTRY = re.compile(r"[0-9a-f]{64}\.(program|tuning|operator)")
_TEMPORARY = re.compile(r"[0-9a-f]{64}\.\w+\.partial")


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def read(name: str, kind: str = "program") -> bytes | None:
    if _limit() == 0:
        return None
    path = _folder() / f"{name}.{kind}"
    try:
        data = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data[_TAG_BYTES:] if data.startswith(_tag(name)) else None


def write(name: str, data: bytes, kind: str = "program") -> None:
    limit, folder, data = _limit(), _folder(), _tag(name) + data
    if len(data) > limit:
        return
    with contextlib.suppress(OSError):
        # The entries are machine code, so other users must not be able to add any.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(".partial", f"{name}.", folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
            os.replace(temporary, folder / f"{name}.{kind}")
        finally:
            Path(temporary).unlink(missing_ok=True)
        _trim(folder, limit)


def status() -> dict[str, str | int | bool]:
    """Where the cache is, what it holds and whether it can grow. Creates nothing."""
    folder, sizes = _folder().absolute(), {}
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):
                if _ENTRY.fullmatch(path.name):
                    sizes[path] = path.stat().st_size
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return {
        "folder": str(folder),
        "programs": sum(path.suffix == ".program" for path in sizes),
        "bytes": sum(sizes.values()),
        "limit": _limit(),
        "writable": os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK),
    }


def _tag(name: str) -> bytes:
    """Opens each entry, so that a sound program under another's name is not run."""
    return bytes.fromhex(name)[:_TAG_BYTES]


def _trim(folder: Path, limit: int) -> None:
    """Removes abandoned temporary files, then the entries that were used least recently."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            if _ENTRY.fullmatch(path.name):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif _TEMPORARY.fullmatch(path.name) and time.time() - status.st_mtime > _STALE_SECONDS:
                path.unlink()
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                path.unlink()


def _folder() -> Path:
    if chosen := os.environ.get("FERRULE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ferrule"


def _limit() -> int:
    text = os.environ.get("FERRULE_CACHE_BYTES") or str(_DEFAULT_BYTES)
    if not text.isdecimal():
        raise Error(f"FERRULE_CACHE_BYTES must be a whole number of bytes, but is {text!r}")
    return int(text)
