"""Which operators a report is about."""

import difflib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ferrule._ops import catalog

_MAX_HINTS = 5  # each takes a search


class Mention(NamedTuple):
    """An operator as a list or a source file names it."""

    # "add", "aten::add.Tensor" or "torch.ops.aten.add.default"
    text: str
    # "ops.txt, line 3"
    place: str
    # Whether a name without an overload means the default one alone.
    exact: bool = False
    # Whether it may well be something else, so that it matters only if such an operator exists.
    guess: bool = False


class Selection(NamedTuple):
    names: set[str]
    warnings: list[str]


def resolve(mentions: Iterable[Mention], known: Collection[str]) -> Selection:
    namespaces = {"aten", *map(catalog.namespace_of, known)}
    overloads: dict[str, list[str]] = {}
    for name in known:
        overloads.setdefault(name.partition(".")[0], []).append(name)
    selection = Selection(set(), [])
    foreign: dict[str, list[str]] = {}  # the places that name each unknown namespace
    for mention in mentions:
        name = _canonical(mention.text, namespaces)
        base, _, overload = name.partition(".")
        matches = overloads.get(base, [])
        if overload or mention.exact:
            matches = [match for match in matches if match == name.removesuffix(".default")]
        selection.names.update(matches)
        if matches or mention.guess:
            continue
        if (namespace := catalog.namespace_of(name)) in namespaces:
            hint = _hint(name, overloads) if len(selection.warnings) < _MAX_HINTS else ""
            selection.warnings.append(f"{mention.place}: neither side has {name}{hint}")
        else:
            foreign.setdefault(namespace, []).append(mention.place)
    for namespace, places in foreign.items():
        times = f", which is named {len(places)} times" * (len(places) > 1)
        selection.warnings.append(f"{places[0]}: neither side has the namespace {namespace}{times}")
    return selection


def _canonical(text: str, namespaces: Collection[str]) -> str:
    path = text.removeprefix("torch.ops.").removeprefix("ops.")
    first, dot, rest = path.partition(".")
    if dot and "::" not in path and (path != text or "." in rest or first in namespaces):
        return f"{first}::{rest}"
    return catalog.qualified(path)


def _hint(name: str, overloads: dict[str, list[str]]) -> str:
    base, _, overload = name.partition(".")
    if base in ("aten::torch", "aten::Tensor", "aten::F"):  # as Python spells the function
        close = [each for each in overloads if each == f"aten::{overload}"]
    elif base in overloads:
        close = difflib.get_close_matches(name, overloads[base], n=1, cutoff=0)
    else:
        close = difflib.get_close_matches(base, overloads, n=1, cutoff=0.9)
    return f"; did you mean {close[0]}?" if close else ""
