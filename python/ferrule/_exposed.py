"""Shows the tensors that calls write to as buffers, under the model's own names."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ferrule import _compat
from ferrule._errors import Error
from ferrule._sparse.form import is_sparse


class Exposing(torch.nn.Module):
    """The programs keep the tensors that they were given, so assigning to one fills it."""

    def __init__(self) -> None:
        super().__init__()
        self.training = False
        self._exposed: set[str] = set()  # buffers, and the modules that lead to them

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_exposed", ()):
            return super().__setattr__(name, value)
        state = getattr(self, name)
        if value is state:
            return None
        tensors = all(isinstance(x, torch.Tensor) and not is_sparse(x) for x in (state, value))
        if not tensors or (state.shape, state.dtype) != (value.shape, value.dtype):
            raise Error(f"'{name}' is the model's state, and takes only a dense tensor like it")
        with torch.no_grad():
            state.copy_(value)
        return None

    def _expose(self, name: str, state: torch.Tensor) -> None:
        first, _, rest = name.partition(".")
        with contextlib.suppress(KeyError):  # the name is one of Module's own
            if not rest:
                self.register_buffer(first, state, persistent=False)
            elif first not in self._exposed:
                self.add_module(first, _Holder())
            self._exposed.add(first)
            if rest:
                getattr(self, first)._expose(rest, state)

    def _additions(self, own: Collection[str]) -> dict[str, Any]:
        """What the user has added, such as hooks and attributes."""
        fresh = vars(Exposing())
        found = {}
        for name, value in self._without_exposed(own):
            if name not in fresh or (value != fresh[name] and (value or fresh[name])):
                found[name] = value
        return found

    def _add(self, additions: dict[str, Any]) -> None:
        for name, value in additions.items():
            if name in _compat.MODULE_TABLES or name == _compat.NON_PERSISTENT:
                vars(self)[name].update(value)
            else:
                vars(self)[name] = value

    def _without_exposed(self, own: Collection[str]) -> Iterator[tuple[str, Any]]:
        for name, value in vars(self).items():
            if name in _compat.MODULE_TABLES:
                yield name, {key: x for key, x in value.items() if key not in self._exposed}
            elif name == _compat.NON_PERSISTENT:
                yield name, value - self._exposed
            elif name not in (*own, "_exposed", _compat.COMPILED_CALL):
                yield name, value


class _Holder(Exposing):
    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """The Module above it has taken its keys."""
