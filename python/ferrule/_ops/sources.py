"""Finds the operators that a word on the command line stands for."""

import os
import re

from ferrule._ops import forms, installed, snapshots
from ferrule._ops.catalog import Catalog
from ferrule._ops.schemas import BadInput

INSTALLED = "installed"
_IN_A_CHECKOUT = "aten/src/ATen/native/native_functions.yaml"


def load(source: str) -> Catalog:
    if source == INSTALLED:
        version, operators = installed.record()
        return Catalog(f"the installed torch {version}", operators)
    if os.path.isfile(inside := os.path.join(source, _IN_A_CHECKOUT)) and source:
        return forms.read_file(inside)
    is_file = os.path.exists(source) and not os.path.isdir(source)
    if not is_file and re.fullmatch(r"v?\d+\.\d[\w.+]*", source):
        return _release(source)
    if os.path.isdir(source):
        raise BadInput(f"{source} is a folder without {_IN_A_CHECKOUT}; name the file itself")
    if not is_file:
        raise BadInput(
            f"there is no file {source!r}; expected a version such as {snapshots.releases()[-1]}, "
            f"'{INSTALLED}', a snapshot, a native_functions.yaml or a RegistrationDeclarations.h"
        )
    return forms.read_file(source)


def _release(version: str) -> Catalog:
    release = snapshots.release_for(version)
    if release is None:
        raise BadInput(
            f"there is no file or snapshot for torch {version}; Ferrule ships "
            f"{', '.join(snapshots.releases())}. For any other, pass its native_functions.yaml, "
            "or run `ferrule ops snapshot -o FILE` where it is installed"
        )
    patch = re.match(r"v?(\d+\.\d+\.\d+)", version)
    other_patch = patch is not None and patch[1] != release
    notes = (f"The snapshot of torch {release} stands in for {version}.",) * other_patch
    return Catalog(f"torch {release}", snapshots.operators(release), notes=notes)
