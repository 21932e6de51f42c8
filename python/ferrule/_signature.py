"""Turns a call's arguments into a flat list, in one order however they were passed."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ferrule import _tree
from ferrule._contract import same_value
from ferrule._errors import Cause, Error, refusal
from ferrule._parameters import Parameters

_Parameter = inspect.Parameter


class Signature:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        positional = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.parameters = Parameters(
            [item.name for item in parameters if item.kind in positional],
            self._rest,
            defaults,
            functools.partial(_is_default, defaults),
        )
        self._count, self._keywords = len(args), tuple(kwargs)

        given = self.parameters.bind(args, kwargs)
        rank = {item.name: position for position, item in enumerate(parameters)}
        names = list(given)
        names[len(args) :] = sorted(kwargs, key=lambda name: rank.get(name, len(rank)))
        self.trees = {name: _flatten(name, given[name], []) for name in names}
        self.paths = [path for name, tree in self.trees.items() for path in _tree.paths(tree, name)]
        # A call with so many arguments, all by position, is its own list of leaves.
        is_flat = not kwargs and all(tree is None for tree in self.trees.values())
        self.flat_count = len(args) if is_flat else -1

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Raises Error if the arguments are not nested like the example's."""
        given = self.parameters.bind(args, kwargs)
        if given.keys() != self.trees.keys():
            self.parameters.complete(given, self.trees)
        leaves: list[Any] = []
        for name, tree in self.trees.items():
            if tree is None:
                leaves.append(given[name])
            else:
                _flatten_like(name, given[name], tree, leaves)
        return leaves

    def flat(self, model: Callable[..., Any]) -> Callable[[Sequence[Any]], Any]:
        """The model as a function of leaves, for tracing. It is called as in the example."""
        builders = {name: _tree.builder(tree) for name, tree in self.trees.items()}

        def function(leaves: Sequence[Any]) -> Any:
            remaining = iter(leaves)
            values = {name: build(remaining) for name, build in builders.items()}
            args = list(values.values())[: self._count]
            before = {name: _identities(name, value) for name, value in values.items()}
            result = model(*args, **{name: values[name] for name in self._keywords})
            for name, value in values.items():
                if _identities(name, value) != before[name]:
                    reason = f"it changes its argument '{name}', a {type(value).__name__}"
                    raise refusal([Cause(reason=reason + _tree.cache_advice(value))])
            return result

        return function

    def by_name(self, spec: Any, what: str) -> dict[str, Any]:
        """Names the entries of a dict or tuple that has one for each argument."""
        names = list(self.trees)
        rest = [name for name in names if name.startswith(f"{self._rest}[")]
        if isinstance(spec, tuple | list):
            grouped = list(dict.fromkeys(self._rest if name in rest else name for name in names))
            if len(spec) not in (len(names), len(grouped)):
                raise Error(f"{what} has {len(spec)} entries for the arguments {names}")
            spec = dict(zip(names if len(spec) == len(names) else grouped, spec, strict=True))
        if not isinstance(spec, Mapping):
            raise Error(f"{what} must be a dict, a tuple or True, but is {spec!r}")
        entries = dict(spec)
        if rest and isinstance(entries.get(self._rest), tuple | list):
            entries.update(zip(rest, entries.pop(self._rest), strict=False))
        if unknown := [name for name in entries if name not in self.trees]:
            raise Error(f"{what} names {unknown[0]!r}, but the arguments are {names}")
        return entries


def _is_default(defaults: Mapping[str, Any], name: str, value: Any) -> bool:
    return same_value(value, defaults[name])


def _flatten(name: str, value: Any, leaves: list[Any]) -> _tree.Tree | None:
    try:
        return _tree.flatten(value, leaves)
    except _tree.TooDeepError:
        raise Error(f"argument '{name}' contains itself or is nested too deeply") from None


def _identities(name: str, value: Any) -> tuple[_tree.Tree | None, list[int]]:
    leaves: list[Any] = []
    return _flatten(name, value, leaves), list(map(id, leaves))


def _flatten_like(name: str, value: Any, tree: _tree.Tree | None, leaves: list[Any]) -> None:
    if tree is None:
        leaves.append(value)
        return
    # The order of a dict's keys counts, because a model can iterate over them.
    opened = _tree.open_container(value)
    if (
        opened is None
        or type(value) is not tree.kind
        or opened[0] != tree.keys
        or len(opened[1]) != len(tree.children)
    ):
        found = _tree.describe(_flatten(name, value, []))
        raise Error(f"argument '{name}' must be {_tree.describe(tree)}, but got {found}")
    for key, part, child in zip(_tree.child_keys(tree), opened[1], tree.children, strict=True):
        _flatten_like(name if child is None else f"{name}[{key!r}]", part, child, leaves)
