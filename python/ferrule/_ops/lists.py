"""Reads a list of operators as people type or paste it."""

import re

from ferrule._ops import schemas
from ferrule._ops.files import bad_line, excerpt, read_text
from ferrule._ops.schemas import BadInput
from ferrule._ops.selection import Mention

_WORD = r"[A-Za-z_]\w{0,200}"
NAME = re.compile(rf"(?:{_WORD}::|(?:(?:torch\.)?ops\.)?{_WORD}\.)?{_WORD}(?:\.{_WORD})?", re.ASCII)
_BULLET = re.compile(r"(?:[-*+\u2022]|\d+[.)])\s+(?:\[[ xX]\]\s+|func:\s*)?")
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_MAX_ERRORS = 20


def read(path: str) -> list[Mention]:
    mentions = []
    errors = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            mentions += _mentions(line, f"{path}, line {number}")
        except BadInput as error:
            errors.append(str(bad_line(path, number, error)))
            if len(errors) == _MAX_ERRORS:
                break
    if errors:
        raise BadInput("\n".join(errors))
    if not mentions:
        raise BadInput(f"{path} names no operators")
    return mentions


def _mentions(line: str, place: str) -> list[Mention]:
    # Joined files have a BOM in the middle.
    content = re.split("#|//", line.replace("\ufeff", ""), maxsplit=1)[0].strip()
    if bullet := _BULLET.match(content):
        content = content[bullet.end() :]
    if "(" in content:
        schema = schemas.read(content.strip(_QUOTES + ","))[0]
        return [Mention(schemas.name_of(schema), place, exact=True)]
    items = re.split("[,;\t]", content.removeprefix("[").removesuffix("]"))
    names = [name for item in items if (name := item.strip().strip(_QUOTES))]
    for name in names:
        if not NAME.fullmatch(name):
            raise BadInput(f"expected an operator such as aten::add.Tensor, not {excerpt(name)}")
    return [Mention(name, place) for name in names]
