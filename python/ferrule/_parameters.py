"""Names a call's arguments, however they were passed, and fills in the defaults."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ferrule._errors import Error


class Parameters(NamedTuple):
    positional: Sequence[str]
    rest: str  # the name of `*args`
    defaults: Mapping[str, Any]
    is_default: Callable[[str, Any], bool]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(self.positional, args, strict=False))
        for position, value in enumerate(args[len(given) :]):
            given[f"{self.rest}[{position}]"] = value
        if kwargs:
            if not given.keys().isdisjoint(kwargs):
                name = min(given.keys() & kwargs.keys())
                raise Error(f"argument '{name}' was passed both by position and by name")
            given.update(kwargs)
        return given

    def complete(self, given: dict[str, Any], example: Mapping[str, Any]) -> None:
        """Adds the defaults of the example's other arguments."""
        for name, value in given.items():
            if name not in example and not (name in self.defaults and self.is_default(name, value)):
                raise Error(f"argument '{name}' was not in the example, which had {[*example]}")
        for name in example:
            if name not in given:
                if name not in self.defaults:
                    raise Error(f"argument '{name}' is missing; the example had {[*example]}")
                given[name] = self.defaults[name]
