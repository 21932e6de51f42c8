"""The compiler's parser and comparison of schemas."""

import re
from typing import NamedTuple

from ferrule import _native
from ferrule._errors import Error


class BadInput(Error):
    """A schema, a file or a version cannot be used."""


class Breaks(NamedTuple):
    """Whom a change affects. src/schema/changes.h defines the three."""

    python: bool = False
    saved_graphs: bool = False
    cpp_kernels: bool = False


class Change(NamedTuple):
    kind: str
    argument: str
    description: str
    breaks: Breaks


def name_of(schema: str) -> str:
    """Such as "aten::add.Tensor", from a schema as torch prints it."""
    return schema.partition("(")[0]


def read(
    schema: str, *, variant: str = "", const_mutable_tensors: bool = False, structured: bool = False
) -> tuple[str, str]:
    """The schema as torch prints it, and the C++ signature of its kernels.

    The options are what native_functions.yaml says beside a schema. With `variant`, a name from
    `autogen`, the results are that operator's.
    """
    flags = "1" * const_mutable_tensors, "1" * structured
    [[printed, signature]] = query("read", schema, variant, *flags)
    return printed, signature


def compare(before: str, after: str) -> list[Change]:
    """Empty if the two schemas mean the same."""
    return [
        Change(kind, argument, description, Breaks(*map(bool, flags)))
        for kind, argument, description, *flags in query("compare", before, after)
    ]


def respelled(signature: str) -> str:
    """With the namespaces that today's RegistrationDeclarations.h has, and older ones lack."""
    if "at::" not in signature:
        signature = re.sub(r"(?<![\w:])(?=[A-Z]\w*(?:[ <>]|,(?! )))", "at::", signature)
    for name in ("optional", "string_view"):
        signature = signature.replace(f"c10::{name}", f"::std::{name}")
    return signature


def same_cpp_types(first: str, second: str) -> bool:
    """Ignores names, and namespaces, which torch's headers have spelled in several ways."""
    return first == second or _cpp_types(first) == _cpp_types(second)


def _cpp_types(signature: str) -> str:
    return re.sub(r"(?:\b\w+)?::| \w+(?=, |[()])|\s", "", signature)


def query(question: str, *operands: str) -> list[list[str]]:
    try:
        answer = _native.query_schemas(question, operands)
    except (_native.InvalidInput, UnicodeEncodeError) as error:
        raise BadInput(str(error)) from None
    return [row.split("\t") for row in answer.splitlines()]
