"""Walks a source tree, and hands each file to the reader for its language."""

import os
from collections.abc import Callable, Iterable, Iterator

from ferrule._ops.files import read_text
from ferrule._ops.scan import codegen, cpp, python
from ferrule._ops.schemas import BadInput
from ferrule._ops.selection import Mention

_CPP = ".cpp .cc .cxx .c++ .cu .cuh .h .hh .hpp .inc .inl .mm .hip .sycl"
_READERS: dict[str, Callable[[str, str, list[str]], Iterable[Mention]]] = {
    **dict.fromkeys(_CPP.split(), cpp.mentions),
    ".py": python.mentions,
    ".yaml": codegen.mentions,
    ".yml": codegen.mentions,
}


def scan(root: str, warnings: list[str]) -> list[Mention]:
    """Adds to `warnings` whatever may hide a registration."""
    if not os.path.exists(root):
        raise BadInput(f"there is no folder {root!r} to scan")
    found: list[Mention] = []
    for path in _files(root, warnings):
        reader = _READERS.get(os.path.splitext(path.removesuffix(".in"))[1].lower())
        if reader and os.path.isfile(path):
            try:
                found += reader(read_text(path), path, warnings)
            except BadInput as error:
                warnings.append(f"Not scanned: {error}")
    if not found:
        problem = (
            f"found no registration of an operator in {root}; if the names are not in the source, "
            "list them in a file for --only"
        )
        raise BadInput("\n".join([problem, *warnings]))
    return found


def _files(root: str, warnings: list[str]) -> Iterator[str]:
    """Leaves out hidden folders and Python environments, which hold torch's own source."""
    if not os.path.isdir(root):
        yield root
        return

    def unreadable(error: OSError) -> None:
        warnings.append(f"Not scanned: cannot read {error.filename}: {error.strerror}")

    for folder, children, files in os.walk(root, onerror=unreadable):
        children[:] = sorted(
            name for name in children if not name.startswith(".") and name != "site-packages"
        )
        yield from (os.path.join(folder, name) for name in sorted(files))
