"""Lets `torch.load(weights_only=True)` open a Module, whether torch is imported first or last."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_SERIALIZATION = "torch.serialization"


def restore(description: str, tensors: list[Any], additions: dict[str, Any]) -> Any:
    """Checkpoints name this function, so its name and parameters are part of their format."""
    from ferrule import _checkpoint, _module

    module = _module.Module(*_checkpoint.restore(description, tensors), origin=None)
    module._add(additions)
    return module


def register() -> None:
    loaded = sys.modules.get(_SERIALIZATION)
    if loaded is None:
        sys.meta_path.insert(0, _Finder())
    else:
        _allow(loaded)


def _allow(serialization: ModuleType) -> None:
    serialization.add_safe_globals([restore])


class _Finder:
    """Waits for the module, and then steps aside."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _SERIALIZATION:
            return None
        # A new list, since another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_allow(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _SERIALIZATION:
                    _allow(module)

            loader.exec_module = execute_and_allow
        return spec
