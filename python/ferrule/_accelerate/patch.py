"""`accelerate` and `decelerate`, which put methods on a model and take them off again.

They are bound methods that look for the accelerator in their own module. Copying or pickling the
module rebinds them and loses the accelerator, and so gives a plain model.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ferrule import _compat, _compat_observers, _compat_transformers, _options
from ferrule._accelerate.accelerator import Accelerator
from ferrule._accelerate.frozen import Options
from ferrule._errors import Error
from ferrule._exposed import Exposing
from ferrule._target import Target
from ferrule._tuning.tuner import Tuner
from ferrule._variant import MISS

_Model = TypeVar("_Model", bound=torch.nn.Module)
_ACCELERATOR = "_ferrule_accelerator"
_METHODS = ("forward", "generate")


def accelerate(
    model: _Model,
    *,
    fallback: bool = False,
    target: str = "cpu",
    precision: str | None = None,
    tune: bool | float = False,
) -> _Model:
    """Makes the model's own `forward` and `generate` run compiled, and returns the same object.

    Of a module that holds models of transformers, as a SentenceTransformer does, those are
    accelerated. Each kind of call is compiled when it is first made, and raises UnsupportedError
    if it cannot be compiled exactly, unless `fallback` is true. `decelerate` undoes it.
    """
    _options.check(fallback=fallback, target=target, precision=precision, tune=tune)
    _check_type(model)
    parts = dict.fromkeys(_compat_transformers.models_in(model)) or [model]
    chosen = Target.of(target, model.parameters(), precision)
    options = Options(fallback, precision, Tuner.of(tune, expects_more=True), chosen)
    accelerators = [Accelerator(part, options) for part in parts]
    for module in (entry for accelerator in accelerators for entry in accelerator.entries):
        if isinstance(module, Exposing | torch.jit.ScriptModule):
            raise Error(f"a {type(module).__name__} is compiled already; accelerate its model")
        if not _is_ours(module, "forward"):
            raise Error(
                f"the forward of this {type(module).__name__} has been replaced, as device_map "
                "and torch.compile do; accelerate the plain model"
            )
    decelerate(model)
    for accelerator in accelerators:
        for module in accelerator.entries:
            vars(module)[_ACCELERATOR] = accelerator
            _bind(module, "forward", _forward)
        if hasattr(type(accelerator.model), "generate") and _is_ours(accelerator.model, "generate"):
            _bind(accelerator.model, "generate", _generate)
    return model


def decelerate(model: _Model) -> _Model:
    """Undoes `accelerate`, frees the packed weights, and returns the same object."""
    _check_type(model)
    for module in model.modules():
        if _ACCELERATOR in vars(module):
            accelerator = vars(module).pop(_ACCELERATOR)
            if accelerator is not None and accelerator.model is module:
                accelerator.release()
            for name in _METHODS:
                if _is_ours(module, name):
                    vars(module).pop(name, None)
    return model


def _check_type(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        advice = "; pass its model" * isinstance(getattr(model, "model", None), torch.nn.Module)
        raise Error(f"the model must be a torch.nn.Module, but is a {type(model).__name__}{advice}")


def _is_ours(module: torch.nn.Module, name: str) -> bool:
    """Whether the method is the class's own or Ferrule's."""
    if name not in vars(module):
        return True
    function = getattr(vars(module)[name], "__func__", None)
    return function is getattr(type(module), name, False) or hasattr(function, "_ferrule_method")


def _bind(module: torch.nn.Module, name: str, run: Callable[..., Any]) -> None:
    @functools.wraps(getattr(type(module), name))  # transformers reads the signature
    def method(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        accelerator = vars(self).get(_ACCELERATOR)
        if accelerator is None or not any(self is entry for entry in accelerator.entries):
            return getattr(type(self), name)(self, *args, **kwargs)
        return run(accelerator, self, args, kwargs)

    method.__name__ = name  # by which it is pickled
    method._ferrule_method = True  # type: ignore[attr-defined]
    vars(module)[name] = types.MethodType(method, module)


@_compat.outside_dynamo
def _forward(accelerator: Accelerator, module: Any, args: Any, kwargs: Any) -> Any:
    # A tracer must see the model's own operators.
    is_traced = _compat.current_dispatch_mode() is not None or _compat_observers.is_traced()
    result = MISS if is_traced else accelerator.call(module, args, kwargs)
    return type(module).forward(module, *args, **kwargs) if result is MISS else result


def _generate(accelerator: Accelerator, module: Any, args: Any, kwargs: Any) -> Any:
    with accelerator.generating():
        return type(module).generate(module, *args, **kwargs)
