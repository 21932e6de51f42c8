"""Keeps `len(tensor)` symbolic, so that it does not fix a sparse argument's number of entries.

Python makes an int of whatever `__len__` returns. So a module that is seen to call it gets a `len`
of its own for as long as the model is traced again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ferrule import _compat, _source
from ferrule._sparse.traced import Traced


class Lengths:
    def __init__(self) -> None:
        self.fixed_a_size = False  # in the latest trace, where another would not
        self._namespaces: list[dict[str, Any]] = []

    def note_call(self) -> None:
        """The model's running line takes the length of a tensor whose first size is symbolic."""
        namespace = _source.current_globals()
        if namespace is not None and "len" not in namespace:
            self._namespaces.append(namespace)
            self.fixed_a_size = True

    @contextlib.contextmanager
    def kept_symbolic(self) -> Iterator[None]:
        self.fixed_a_size = False
        namespaces = list(self._namespaces)
        for namespace in namespaces:
            namespace["len"] = _length
        try:
            yield
        finally:
            for namespace in namespaces:
                namespace.pop("len", None)


def _length(value: Any, /) -> Any:
    is_traced = isinstance(value, _compat.FakeTensor | Traced)
    return value.shape[0] if is_traced and value.dim() else len(value)
