"""The JSON of a snapshot. docs/operator-changes.md describes it."""

import json
from collections.abc import Mapping
from typing import Any

from ferrule._ops import catalog, schemas
from ferrule._ops.catalog import ORIGINS, Catalog, Operator
from ferrule._ops.files import bad_line, excerpt
from ferrule._ops.schemas import BadInput

FORMAT = "ferrule-ops"
VERSION = 1


def dump(torch_version: str, operators: Mapping[str, Operator], **more: object) -> str:
    """Sorted, with one operator on each line, so that two snapshots compare well as text."""
    ordered = sorted(operators.items())
    document = {"format": FORMAT, "version": VERSION, "torch": torch_version, **more}
    for origin in ORIGINS:
        document[origin] = [operator.schema for _, operator in ordered if operator.origin == origin]
    document["cpp"] = {name: operator.declared for name, operator in ordered if operator.declared}
    return json.dumps(document, indent=0) + "\n"


def operators_of(document: Any) -> dict[str, Operator]:
    """Of a document that is known to be sound."""
    declared = document["cpp"]
    return {
        (name := schemas.name_of(schema)): Operator(schema, origin, declared.get(name))
        for origin in ORIGINS
        for schema in document[origin]
    }


def parse(text: str, path: str) -> Catalog:
    document = checked_document(text, path)
    operators: dict[str, Operator] = {}
    for origin in ORIGINS:
        for schema in document[origin]:
            try:
                printed = catalog.qualified(schemas.read(schema)[0])
                declared = document["cpp"].get(schemas.name_of(printed))
                catalog.add(
                    operators, Operator(printed, origin, declared and schemas.respelled(declared))
                )
            except BadInput as error:
                if (offset := text.rfind(json.dumps(schema))) < 0:
                    raise BadInput(f"{path}: {excerpt(schema)}: {error}") from None
                raise bad_line(path, text.count("\n", 0, offset) + 1, error) from None
    return Catalog(f"{path} (torch {document['torch']})", operators)


def checked_document(text: str, path: str) -> Any:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise bad_line(path, error.lineno, f"the snapshot is damaged: {error.msg}") from None
    except (RecursionError, ValueError):
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT or "removed" in document:
        raise BadInput(f"{path} is no snapshot; `ferrule ops snapshot -o FILE` makes one")
    if document.get("version") != VERSION:
        raise BadInput(
            f"{path} is a snapshot of version {excerpt(str(document.get('version')))}, but this "
            f"Ferrule reads version {VERSION}; upgrade Ferrule"
        )
    for key, kind in {"torch": str, **dict.fromkeys(ORIGINS, list), "cpp": dict}.items():
        value: Any = document.get(key)
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, kind) or not all(isinstance(item, str) for item in items):
            raise BadInput(f"{path}: the snapshot's '{key}' is missing or damaged; take it again")
    return document
