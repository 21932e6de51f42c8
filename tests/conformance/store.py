"""Keeps results on disk, each marked with the build that gave it, so that a run can resume."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import torch

import ferrule


def build_key():
    """Changes with Ferrule's libraries and sources, the harness, torch and the instruction set."""
    digest = hashlib.sha256(f"{torch.__version__} {os.environ.get('FERRULE_ISA')}".encode())
    for folder in (Path(ferrule.__file__).parent, Path(__file__).parent):
        for path in sorted([*folder.glob("*.py"), *folder.glob("*.so")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Store:
    """A file with a record on each line. Later records replace earlier ones."""

    def __init__(self, path, build):
        self._path, self.build = path, build
        self._records = []
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_text().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):  # a killed run may leave half a line
                self._records.append(json.loads(line))

    def add(self, record):
        record = {**record, "build": self.build}
        self._records.append(record)
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps(record)}")
        return record

    def latest(self, accept=lambda record: True):
        """The last accepted record of each entry and dtype."""
        return {(r["name"], r["dtype"]): r for r in self._records if accept(r)}
