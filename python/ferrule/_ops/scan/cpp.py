"""Registrations in C++: `m.impl("add.Tensor", ...)` and macros around it."""

import bisect
import re
from collections.abc import Iterator
from typing import NamedTuple

from ferrule._ops import catalog, lists, schemas
from ferrule._ops.selection import Mention

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_RAW_STRING = r'\b(?:u8|[uUL])?R"([^\s()\\"]{0,16})\(.*?(?:\)\1"|\Z)'
_COMMENT_OR_LITERAL = re.compile(
    rf"//[^\n]*|/\*.*?(?:\*/|\Z)|{_RAW_STRING}|{_STRING}|'(?:[^'\\\n]|\\.)'", re.DOTALL
)
_BLOCK = re.compile(r"TORCH_LIBRARY\w{0,20}\s*\(\s*(\w+)\s*,[^(){};]{0,200}\)\s*\{")
_BRACE = re.compile(rf"[{{}}]|{_STRING}|'.'")
# The name may be inside a macro such as TORCH_SELECTIVE_NAME, and in several literals.
_NAME = rf"\(\s*(?:[\w:]+\s*\(\s*)?((?:{_STRING}\s*)+)[,)]"
_IMPL = re.compile(rf"(?:\.|->)\s*impl(?:_UNBOXED)?\s*(?:{_NAME}|\((?!\s*\)))")
_CALL = re.compile(rf"\b(\w+)\s*(?:{_NAME}|\(\s*(\w+(?:\.\w+)?)\s*(?:,\s*(\w+))?)")


class _Block(NamedTuple):
    namespace: str
    start: int
    end: int


def mentions(text: str, path: str, warnings: list[str]) -> Iterator[Mention]:
    if "impl" not in text and "TORCH_LIBRARY" not in text:
        return
    code = _COMMENT_OR_LITERAL.sub(_blank_comment, text).replace("\\\n", " \n")
    blocks = list(_blocks(code))
    newlines = [match.start() for match in re.finditer("\n", code)]

    def place(offset: int) -> str:
        return f"{path}, line {bisect.bisect(newlines, offset) + 1}"

    def mention(name: str, offset: int, guess: bool) -> Mention:
        inside = [block.namespace for block in blocks if block.start <= offset < block.end]
        # A helper function serves whichever block calls it.
        around = inside or [block.namespace for block in blocks]
        namespace = around[0] if len(set(around)) == 1 and around[0] != "_" else "aten"
        return Mention(catalog.qualified(name, namespace), place(offset), exact=True, guess=guess)

    computed = []
    for call in _IMPL.finditer(code):
        if call[1] and (name := _operator(call[1])):
            yield mention(name, call.start(), guess=False)
        elif blocks or "Library" in code or code[call.start() - 1] == "m":
            computed.append(call.start())
    for block in blocks:
        for call in _CALL.finditer(code, block.start, block.end):
            for name in _names_in_wrapper(call):
                yield mention(name, call.start(), guess=True)
    if computed:
        warnings.append(
            f"{place(computed[0])}: an operator's name is computed, so the scan may miss it"
        )
        for literal in re.finditer(_STRING, code):
            if name := _operator(literal[0]):
                yield mention(name, literal.start(), guess=True)


def _blank_comment(match: re.Match[str]) -> str:
    """Raw strings go too: they hold the source of kernels, not names."""
    return match[0] if match[0][0] in "\"'" else " " + "\n" * match[0].count("\n")


def _blocks(code: str) -> Iterator[_Block]:
    end = 0
    while header := _BLOCK.search(code, end):
        depth, end = 1, len(code)
        for token in _BRACE.finditer(code, header.end()):
            depth += (token[0] == "{") - (token[0] == "}")
            if depth == 0:
                end = token.end()
                break
        yield _Block(header[1], header.end(), end)


def _operator(literals: str) -> str | None:
    text = "".join(literal[1:-1] for literal in re.findall(_STRING, literals))
    name = schemas.name_of(text).strip()
    return name if lists.NAME.fullmatch(name) else None


def _names_in_wrapper(call: re.Match[str]) -> list[str]:
    """What `REGISTER("add.Tensor", f)`, `OP(add.Tensor)` or `KERNEL(add, Tensor)` may stand for."""
    callee, literals, first, second = call.groups()
    if literals:
        return [name] if (name := _operator(literals)) else []
    if not callee.isupper():
        return []
    return [first, f"{first}.{second}"] if second else [first]
