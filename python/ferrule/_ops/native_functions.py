"""Reads native_functions.yaml, from which PyTorch generates its operators."""

import re
from collections.abc import Iterator
from typing import Any

from ferrule._ops import catalog, schemas, yaml_tree
from ferrule._ops.catalog import NATIVE, Catalog, Operator
from ferrule._ops.files import bad_line
from ferrule._ops.schemas import BadInput
from ferrule._ops.yaml_tree import Text

Entry = dict[str, Any]


def parse(text: str, path: str) -> Catalog:
    entries = yaml_tree.load(text, path)
    if not isinstance(entries, list):
        raise BadInput(f"{path}: expected a list of entries that start with '- func:'")
    line = 1
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(entry.get("func"), Text):
            first = next(iter(entry), None) if isinstance(entry, dict | list) else entry
            line = first.line if isinstance(first, Text) else line
            raise bad_line(path, line, "expected an entry with 'func:' and a schema")
        line = entry["func"].line
        groups.setdefault(_group_of(entry), []).append(entry)

    operators: dict[str, Operator] = {}
    generated: dict[str, Operator] = {}  # several entries may name the same one
    for entry in entries:
        line = entry["func"].line
        try:
            catalog.add(operators, _operator(entry, ""))
            for variant, place in generated_names(entry):
                line = place
                operator = _operator(entry, variant)
                if not all(map(_only_decomposes, groups[_group_of(entry)])):
                    generated[schemas.name_of(operator.schema)] = operator
        except BadInput as error:
            raise bad_line(path, line, error) from None
    return Catalog(path, generated | operators, native_only=True)


def generated_names(entry: Entry) -> Iterator[tuple[str, int]]:
    """Each name under `autogen`, with its line."""
    listed = entry.get("autogen", [])
    for names in listed if isinstance(listed, list) else [listed]:
        if not isinstance(names, Text):
            raise BadInput("expected the names of operators after autogen")
        yield from ((name, names.line) for name in re.findall(r"[^,\s]+", names))


def _group_of(entry: Entry) -> str:
    """The same for an operator and its in-place variant."""
    name, _, overload = schemas.name_of(entry["func"]).strip().partition(".")
    return f"{name.removesuffix('_')}.{overload}"


def _only_decomposes(entry: Entry) -> bool:
    """Torch ignores `autogen` in a group of such operators: implicit composites outside core."""
    tags = entry.get("tags", [])
    if "core" in (tags if isinstance(tags, list) else [tags]):
        return False
    if isinstance(kernels := entry.get("dispatch"), dict):
        return any("CompositeImplicitAutograd" in map(str.strip, key.split(",")) for key in kernels)
    return not _is_structured(entry)


def _is_structured(entry: Entry) -> bool:
    return _is_true(entry.get("structured")) or "structured_delegate" in entry


def _operator(entry: Entry, variant: str) -> Operator:
    schema, signature = schemas.read(
        entry["func"],
        variant=variant,
        const_mutable_tensors=_is_true(entry.get("use_const_ref_for_mutable_tensors")),
        structured=_is_structured(entry) and not variant,
    )
    return Operator(catalog.qualified(schema), NATIVE, signature)


def _is_true(value: object) -> bool:
    return isinstance(value, str) and value.lower() in ("true", "yes", "on")
