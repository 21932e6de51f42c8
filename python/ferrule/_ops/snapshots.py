"""The snapshots that ship with Ferrule, one for each minor release of torch.

The oldest is whole, and compressed. Each later one holds its differences from the one before.
"""

import gzip
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ferrule._ops import snapshot_file
from ferrule._ops.catalog import Operator
from ferrule._ops.schemas import BadInput

FOLDER = Path(__file__).parent / "releases"
# Not a pre-release such as 2.9.0a0, whose operators are those of some day before the release.
VERSION = re.compile(r"v?(\d{1,4})\.(\d{1,4})(?:\.\d{1,4})?(?:\.post\d+)?(?:\+[\w.]+)?", re.ASCII)

Operators = dict[str, Operator]


def releases() -> list[str]:
    """Oldest first."""
    return list(_files(FOLDER))


def release_for(version: str) -> str | None:
    """The shipped release of the same minor version as "2.9", "v2.9.0" or "2.9.1+cpu"."""
    if match := VERSION.fullmatch(version):
        minor = f"{int(match[1])}.{int(match[2])}."
        return next((release for release in releases() if release.startswith(minor)), None)
    return None


def operators(release: str) -> Operators:
    wanted = release_for(release)
    for name, found in each_release(FOLDER):
        if name == wanted:
            return found
    shipped = releases()
    raise BadInput(f"Ferrule has snapshots of torch {shipped[0]} to {shipped[-1]}, not {release}")


def schemas(release: str) -> dict[str, str]:
    """Each schema as torch prints it, by a name such as "aten::add.Tensor"."""
    return {name: operator.schema for name, operator in operators(release).items()}


def each_release(folder: Path = FOLDER) -> Iterator[tuple[str, Operators]]:
    current: Operators = {}
    for release, path in _files(folder).items():
        data = path.read_bytes()
        document = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)
        current = current | snapshot_file.operators_of(document)
        for name in document.get("removed", ()):
            del current[name]
        yield release, current


def store(by_release: Mapping[str, Operators], folder: Path = FOLDER) -> None:
    """Makes these the releases in `folder`."""
    files = {}
    previous = None
    for release in sorted(by_release, key=_numbers):
        current = by_release[release]
        if previous is None:
            text = snapshot_file.dump(release, current)
            files[f"{release}.json.gz"] = gzip.compress(text.encode(), mtime=0)
        else:
            changed = {name: new for name, new in current.items() if previous.get(name) != new}
            text = snapshot_file.dump(release, changed, removed=sorted(previous.keys() - current))
            files[f"{release}.json"] = text.encode()
        previous = current
    for name, data in files.items():
        (folder / name).write_bytes(data)
    for path in folder.glob("*.json*"):
        if path.name not in files:
            path.unlink()


def _files(folder: Path) -> dict[str, Path]:
    paths = {path.name.partition(".json")[0]: path for path in folder.glob("*.json*")}
    return {release: paths[release] for release in sorted(paths, key=_numbers)}


def _numbers(release: str) -> list[int]:
    return [int(number) for number in release.split(".")]
