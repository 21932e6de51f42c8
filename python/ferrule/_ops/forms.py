"""Tells the forms of a file of operators apart, by what it holds."""

import re

from ferrule._ops import declarations, snapshot_file
from ferrule._ops.catalog import Catalog
from ferrule._ops.files import read_text
from ferrule._ops.schemas import BadInput


def read_file(path: str) -> Catalog:
    text = read_text(path)
    if text.lstrip().startswith("{"):
        found = snapshot_file.parse(text, path)
    elif re.search(r"^[ \t-]*func *:", text, re.MULTILINE):
        from ferrule._ops import native_functions  # importing yaml takes a while

        found = native_functions.parse(text, path)
    elif re.search(r'// *\{ *"schema"', text):
        found = declarations.parse(text, path)
    else:
        raise BadInput(
            f"{path} is not a snapshot, a native_functions.yaml or a RegistrationDeclarations.h"
        )
    if not found.operators:
        raise BadInput(f"{path} declares no operators")
    return found
