"""Registrations in Python: `library.impl("add.Tensor", ...)`, `@register_x(aten.add.Tensor)`."""

import ast
import re
import warnings as python_warnings
from collections.abc import Iterator

from ferrule._ops import catalog, lists
from ferrule._ops.files import bad_line
from ferrule._ops.selection import Mention

_WORTH_PARSING = re.compile(r"impl\s*\(|\b(?:aten|prims|ops)\.|\w::\w")
_REGISTERS = re.compile(r"_?(?:register\w*|impl|implements|impl_abstract)")
_OPERATOR = re.compile(r"(?:(?:torch\.)?ops\.(?=\w+\.)|(?=aten\.|prims\.))(\w+)\.(\w+(?:\.\w+)?)")


def mentions(text: str, path: str, warnings: list[str]) -> Iterator[Mention]:
    if not _WORTH_PARSING.search(text):
        return
    nodes = list(ast.walk(_parse(text, path)))
    libraries = dict(_libraries(nodes))
    variables = _variables(nodes)
    decorators = {each for node in nodes for each in getattr(node, "decorator_list", ())}
    computed: dict[str, int] = {}  # the first such line, by namespace
    for call in nodes:
        if not isinstance(call, ast.Call):
            continue
        owner, _, function = _dotted(call.func).rpartition(".")
        place = f"{path}, line {call.lineno}"
        if function == "py_impl" and (name := _operator(owner)):
            yield Mention(name, place)
        if call in decorators:  # a backend may call its own anything
            yield from _guesses(call.args, variables, place)
        if not _REGISTERS.fullmatch(function):
            continue
        operands = _operands(call)
        if call.args[1:] and _dotted(call.args[0]) in libraries:  # impl(library, "add.Tensor")
            owner, operands = _dotted(call.args[0]), call.args[1:2]
        # Only a library gives a bare string its namespace: register_buffer("mean") is no operator.
        namespace = libraries.get(owner, "aten") if function == "impl" else None
        for operand in operands:
            if mention := _mention(operand, namespace, place):
                yield mention
            elif namespace:
                computed.setdefault(namespace, call.lineno)
            else:
                yield from _guesses([operand], variables, place)
    for namespace, line in computed.items():
        warnings.append(
            f"{path}, line {line}: an operator's name is computed, so the scan may miss it"
        )
        inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if node not in inner and (mention := _mention(node, namespace, path)):
                yield mention._replace(guess=True)


def _parse(text: str, path: str) -> ast.Module:
    try:
        with python_warnings.catch_warnings():
            python_warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or 1
        raise bad_line(path, line, "this Python cannot parse it") from None


def _libraries(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    """The variable and the namespace of each `x = Library("aten", ...)`."""
    for node in nodes:
        if isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
        elif isinstance(node, ast.AnnAssign) and node.value:
            target, value = node.target, node.value
        elif isinstance(node, ast.withitem) and node.optional_vars:
            target, value = node.optional_vars, node.context_expr
        else:
            continue
        if isinstance(value, ast.Call) and _dotted(value.func).lower().endswith("library"):
            for first in _operands(value):
                if isinstance(first, ast.Constant) and isinstance(first.value, str):
                    yield _dotted(target), first.value


def _variables(nodes: list[ast.AST]) -> dict[str, list[ast.expr]]:
    """What each name is given, or loops over, in any scope."""
    variables: dict[str, list[ast.expr]] = {}
    for node in nodes:
        if isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
        elif isinstance(node, ast.AnnAssign | ast.AugAssign) and node.value:
            target, value = node.target, node.value
        elif isinstance(node, ast.For | ast.comprehension):
            target, value = node.target, node.iter
        else:
            continue
        for name in target.elts if isinstance(target, ast.Tuple) else [target]:
            if isinstance(name, ast.Name):
                variables.setdefault(name.id, []).append(value)
    return variables


def _guesses(
    operands: list[ast.expr], variables: dict[str, list[ast.expr]], place: str
) -> Iterator[Mention]:
    """The operators in these, through tables and variables. Each variable is followed only once."""
    pending = list(operands)
    while pending:
        match node := pending.pop():
            case ast.Name(name):
                pending += variables.pop(name, [])
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                pending += items
            case ast.Dict(keys, values):
                pending += [*filter(None, keys), *values]
            case ast.BinOp(left, _, right):
                pending += [left, right]
            case ast.Starred(table) | ast.Call(ast.Attribute(table, "items" | "keys" | "values")):
                pending.append(table)
            case _:
                if mention := _mention(node, None, place):
                    yield mention._replace(guess=True)


def _operands(call: ast.Call) -> list[ast.expr]:
    """The first argument, or its items."""
    names = ("op", "op_name", "qualname", "ns")
    given = call.args or [keyword.value for keyword in call.keywords if keyword.arg in names]
    if given and isinstance(given[0], ast.List | ast.Tuple | ast.Set):
        return given[0].elts
    return given[:1]


def _mention(node: ast.AST, namespace: str | None, place: str) -> Mention | None:
    if isinstance(node, ast.Constant) and isinstance(text := node.value, str):
        if lists.NAME.fullmatch(text) and (namespace or "::" in text):
            return Mention(catalog.qualified(text, namespace or ""), place, exact=True)
    elif name := _operator(_dotted(node)):
        return Mention(name, place)
    return None


def _operator(dotted: str) -> str | None:
    match = _OPERATOR.fullmatch(dotted)
    return f"{match[1]}::{match[2]}" if match else None


def _dotted(node: ast.AST) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    parts.append(node.id if isinstance(node, ast.Name) else "?")
    return ".".join(reversed(parts))
