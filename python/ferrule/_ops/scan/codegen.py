"""Registrations in the YAML from which torchgen writes a backend's stubs."""

import re
from collections.abc import Iterator

from ferrule._ops import lists, native_functions, schemas, yaml_tree
from ferrule._ops.selection import Mention
from ferrule._ops.yaml_tree import Text

_SECTIONS = ("supported", "autograd", "full_codegen", "official")
_WORTH_PARSING = re.compile(r"^(?:backend|cpp_namespace|official) *:|^ *- +(?:func|op) *:", re.M)


def mentions(text: str, path: str, warnings: list[str]) -> Iterator[Mention]:
    if not _WORTH_PARSING.search(text):
        return
    document = yaml_tree.load(text, path)
    sections = map(document.get, _SECTIONS) if isinstance(document, dict) else [document]
    for section in sections:
        for entry in section if isinstance(section, list) else []:
            for name, line, generated in _names(entry):
                if lists.NAME.fullmatch(name):
                    yield Mention(name, f"{path}, line {line}", exact=True, guess=generated)
                else:
                    warnings.append(f"{path}, line {line}: this is no operator's name")


def _names(entry: object) -> Iterator[tuple[str, int, bool]]:
    """With their lines, and whether they are under `autogen`, which torch may ignore."""
    if isinstance(entry, dict):
        yield from ((*each, True) for each in native_functions.generated_names(entry))
        entry = entry.get("func", entry.get("op"))
    if isinstance(entry, Text):
        yield schemas.name_of(entry).strip(), entry.line, False
