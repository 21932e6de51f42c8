"""Adds releases of torch to the snapshots that ship with Ferrule.

    .venv/bin/python scripts/add_torch_release.py 2.17.0

A version is installed from PyPI into a temporary environment, which takes some 6 GB, and recorded
with this checkout's `ferrule ops snapshot`. A file that this command wrote may be given instead.
A release replaces any other of its minor version. Needs `make build`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from ferrule._ops import snapshot_file, snapshots
from ferrule._ops.files import read_text
from ferrule._ops.schemas import BadInput

SOURCE = Path(__file__).resolve().parent.parent / "python"


def record(version: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = [f"{folder}/bin/python", "-m"]
        subprocess.run([*python, "pip", "install", "--no-compile", f"torch=={version}"], check=True)
        command = [*python, "ferrule", "ops", "snapshot", "-o", f"{folder}/snapshot.json"]
        subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": str(SOURCE)})
        return read_text(f"{folder}/snapshot.json")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sources", nargs="+", metavar="VERSION_OR_SNAPSHOT")
    shipped = dict(snapshots.each_release())
    for source in parser.parse_args().sources:
        text = record(source) if snapshots.VERSION.fullmatch(source) else read_text(source)
        release = snapshot_file.checked_document(text, source)["torch"].partition("+")[0]
        if not all(number.isdigit() for number in release.split(".")):
            raise BadInput(f"{source} records torch {release}, which is no release")
        minor = release.split(".")[:2]
        shipped = {name: each for name, each in shipped.items() if name.split(".")[:2] != minor}
        shipped[release] = snapshot_file.parse(text, source).operators
    snapshots.store(shipped)
    print("Put the output of `ferrule ops history --format markdown` in docs/operator-changes.md.")


if __name__ == "__main__":
    try:
        main()
    except (BadInput, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
