"""A model's parameters as JSON, and the leaves of a call according to that."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ferrule._parameters import Parameters
from ferrule._stored import constants, nesting

if TYPE_CHECKING:
    from ferrule._signature import Signature


def encode(signature: "Signature | StoredSignature") -> Any:
    if isinstance(signature, StoredSignature):
        return signature.data
    parameters, defaults = signature.parameters, {}
    for name, value in parameters.defaults.items():
        with contextlib.suppress(constants.UnstorableError):  # such an argument must be passed
            defaults[name] = constants.encode(value)
    return {
        "positional": list(parameters.positional),
        "rest": parameters.rest,
        "defaults": defaults,
        "arguments": [[name, nesting.encode(tree)] for name, tree in signature.trees.items()],
    }


class StoredSignature:
    def __init__(self, data: Any) -> None:
        self.data = data
        self._trees = dict(data["arguments"])
        defaults = data["defaults"]
        self._parameters = Parameters(
            data["positional"],
            data["rest"],
            {name: constants.decode(value) for name, value in defaults.items()},
            lambda name, value: constants.matches(defaults[name], value),
        )
        # A call with so many arguments, all by position, is its own list of leaves.
        by_position = self._parameters.bind([None] * len(self._trees), {})
        is_flat = list(by_position.items()) == list(self._trees.items())
        self.flat_count = len(self._trees) if is_flat else -1

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Raises Error if the arguments are not nested like the example's."""
        if len(args) == self.flat_count and not kwargs:
            return list(args)
        given = self._parameters.bind(args, kwargs)
        if given.keys() != self._trees.keys():
            self._parameters.complete(given, self._trees)
        leaves: list[Any] = []
        for name, tree in self._trees.items():
            nesting.flatten_like(name, given[name], tree, leaves)
        return leaves
