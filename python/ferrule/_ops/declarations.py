"""Reads RegistrationDeclarations.h, which has a kernel's signature and a schema on each line."""

import json
import re

from ferrule._ops import catalog, schemas
from ferrule._ops.catalog import NATIVE, Catalog, Operator
from ferrule._ops.files import bad_line, excerpt
from ferrule._ops.schemas import BadInput


def parse(text: str, path: str) -> Catalog:
    operators: dict[str, Operator] = {}
    in_comment = False
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if in_comment or line.startswith("/*"):
            in_comment = "*/" not in line
        elif line and not line.startswith(("//", "#")):
            try:
                catalog.add(operators, _operator(line))
            except BadInput as error:
                raise bad_line(path, number, error) from None
    return Catalog(path, operators, native_only=True)


def _operator(line: str) -> Operator:
    declaration, _, comment = line.partition("//")
    signature = " ".join(declaration.split()).removesuffix(";")
    try:
        schema = json.loads(comment)["schema"]
    except (ValueError, KeyError, TypeError, RecursionError):
        schema = None
    if not isinstance(schema, str) or not re.fullmatch(r"[\w:<>,&* ]+\([\w:<>,&* ]*\)", signature):
        raise BadInput(
            f'expected a declaration and then // {{"schema": "..."}}, but found {excerpt(line)}'
        )
    return Operator(
        catalog.qualified(schemas.read(schema)[0]), NATIVE, schemas.respelled(signature)
    )
