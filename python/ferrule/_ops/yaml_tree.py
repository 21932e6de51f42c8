"""YAML as lists, dicts and strings that know their line.

It is built from the parser's events: that takes a fifth of the time of `yaml.load`, and deep
nesting cannot overflow the stack.
"""

from typing import Any

import yaml

from ferrule._ops.files import bad_line

_MAX_DEPTH = 32
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Text(str):
    line: int


def load(text: str, path: str) -> Any:
    """The one document in `text`, or None."""
    try:
        return _build(text, path)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        problem = str(error.problem)
        if error.context and error.context_mark:
            problem += f" {error.context} from line {error.context_mark.line + 1}"
        raise bad_line(path, mark.line + 1 if mark else 1, f"invalid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise bad_line(path, line, f"invalid YAML: {error.reason}") from None


def _build(text: str, path: str) -> Any:
    anchors: dict[str | None, Any] = {}
    # The items so far of each open collection, and the anchor that it will have.
    stack: list[tuple[list[Any], str | None]] = [([], None)]
    value: Any
    for event in yaml.parse(text, _LOADER):
        line = event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            value, anchor = Text(event.value), event.anchor
            value.line = line
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(stack) > _MAX_DEPTH:
                raise bad_line(path, line, f"collections nest more than {_MAX_DEPTH} deep")
            stack.append(([], event.anchor))
            continue
        elif isinstance(event, yaml.CollectionEndEvent):
            value, anchor = stack.pop()
            if isinstance(event, yaml.MappingEndEvent):
                value = _mapping(value, path, line)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise bad_line(path, line, f"there is no anchor named {event.anchor}")
            value, anchor = anchors[event.anchor], None
        elif isinstance(event, yaml.DocumentStartEvent) and stack[0][0]:
            raise bad_line(path, line, "expected one YAML document, but a second starts here")
        else:
            continue
        anchors[anchor] = value
        stack[-1][0].append(value)
    return next(iter(stack[0][0]), None)


def _mapping(items: list[Any], path: str, end: int) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, Text):
            raise bad_line(path, end, "the mapping that ends here has a key that is no string")
        line = key.line
        if key == "func" and key in mapping:
            raise bad_line(path, line, "an entry has two of 'func'; is a '-' missing?")
        mapping[key] = value
    return mapping
