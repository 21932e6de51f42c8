"""Runs the calls of one accelerated model: compiled, refused, or handed back to PyTorch."""

import contextlib
import gc
import itertools
import threading
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ferrule import _compat, _compat_observers, _compat_transformers, _locks
from ferrule._accelerate import gradients
from ferrule._accelerate.arguments import Call
from ferrule._accelerate.beams import Beams
from ferrule._accelerate.form import Form
from ferrule._accelerate.frozen import Frozen, Options
from ferrule._accelerate.watch import Watch
from ferrule._errors import Cause, describe, refusal
from ferrule._specializer import VARIANT_LIMIT
from ferrule._variant import MISS
from ferrule._weights import flaw

_Tensor = torch.Tensor
_VALUES_COMPILED_IN = 2


class _Version:
    """The model between two changes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.watch = Watch(model)
        self.obstacle = _obstacle(model)
        self.frozen: Frozen | None = None  # until a call is to be compiled
        self.counters: set[str] = set()  # the integer attributes of arguments that calls change
        self.parameters = list(model.parameters())
        self.forms: dict[Hashable, Form] = {}
        self._integers: dict[str, set[tuple[int, ...]]] = {}  # the values that each name has had

    def finds_counters(self, call: Call) -> bool:
        """An attribute that the caller keeps changing becomes a counter too."""
        found, integers = False, call.integers()
        for name in {name for name, _ in integers}:
            seen = self._integers.setdefault(name, set())
            seen.add(tuple(value for key, value in integers if key == name))
            if len(seen) > _VALUES_COMPILED_IN:
                self.counters.add(name)
                found = True
        return found


class _Generation(threading.local):
    beams: Beams | None = None  # while this thread is inside `generate`
    version: _Version | None = None  # as of its first step


class Accelerator:
    # Without a `__dict__`, a Snapshot of the model does not look inside.
    __slots__ = (
        "_generating",
        "_generation",
        "_lock",
        "_options",
        "_version",
        "_warned",
        "entries",
        "model",
    )

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self.model = model
        self.entries = [x for x in (model, _compat_transformers.encoder_of(model)) if x is not None]
        self._options = options
        self._version: _Version | None = None
        self._generation = _Generation()
        self._generating = 0
        self._lock = _locks.RLock()
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not accelerated, and a pickle does not need Ferrule."""
        return type(None), ()

    def call(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns MISS where PyTorch must run the call."""
        result = self._run(self._generation.version or self._current(), module, args, kwargs)
        if result is MISS:
            self._generation.version = None  # PyTorch may change the model
        return result

    def _run(self, version: _Version, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if version.obstacle is not None:
            return self._refuse(version.obstacle)
        try:
            call = Call((args, kwargs), version.counters)
        except RecursionError:
            return self._refuse("an argument contains itself or is nested too deeply")
        if (problem := _problem(call)) is not None:
            return self._refuse(problem)
        if _compat_observers.have_tangents(call.leaves):
            return self._refuse("an argument is a dual tensor of forward-mode AD")
        mark = None
        if torch.is_grad_enabled():
            mark = gradients.marker(itertools.chain(version.parameters, call.leaves))
            if mark is not None and self._options.fallback:
                return self._refuse("gradients are enabled; use torch.no_grad()")
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = (id(module), autocast, torch.get_default_dtype(), *call.form)
        form = version.forms.get(key)
        if form is None and version.finds_counters(call):
            return self._run(version, module, args, kwargs)
        form = form or self._add(version, key, module, call)
        if form is None:
            return self._refuse("it is no longer part of the accelerated model")
        return form.run(call, mark)

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Looks for changes to the model only once, and takes over the reordering of beams."""
        state = self._generation
        outer = state.beams, state.version
        with self._lock:
            state.version, state.beams = self._current(), Beams()
            self._generating += 1
            if self._generating == 1:
                self._hook_beams()
        try:
            yield
        finally:
            state.beams, state.version = outer
            with self._lock:
                self._generating -= 1
                if not self._generating:
                    vars(self.model).pop(_compat_transformers.beam_hook(self.model)[0], None)

    def release(self) -> None:
        """Frees the programs and the packed weights, which refer to each other."""
        was_copied = self._version is not None and self._version.frozen is not None
        self._version = None
        if was_copied:
            gc.collect()

    def _hook_beams(self) -> None:
        name, plain = _compat_transformers.beam_hook(self.model)

        def reorder(past_key_values: Any, beam_idx: torch.Tensor) -> Any:  # passed by name
            beams, given = self._generation.beams, (past_key_values, beam_idx)
            return plain(*given) if beams is None else beams.reorder(plain, *given)

        vars(self.model)[name] = reorder

    def _current(self) -> _Version:
        with self._lock:
            if self._version is None or self._version.watch.has_changed():
                self.release()  # first, so that there are never two sets of packed weights
                self._version = _Version(self.model)
            return self._version

    def _add(
        self, version: _Version, key: Hashable, module: torch.nn.Module, call: Call
    ) -> Form | None:
        with self._lock, _compat.real_tensors():
            if version.frozen is None:
                version.frozen = Frozen(self.model, self._options, self._warned)
            if (twin := version.frozen.twins.get(id(module))) is None:
                return None
            form = Form(version.frozen, twin.forward, call, version.counters)
            if len(version.forms) >= VARIANT_LIMIT:
                del version.forms[next(iter(version.forms))]
                self._warn(
                    f"this model has been called with more than {VARIANT_LIMIT} different sets of "
                    "arguments or Python values, so calls will keep recompiling"
                )
            return version.forms.setdefault(key, form)

    def _refuse(self, reason: str) -> Any:
        causes = (Cause(reason=reason),)
        if not self._options.fallback:
            raise refusal(causes)
        self._warn(f"running the call in PyTorch, because {describe(causes)}")
        return MISS

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"ferrule: {message}", stacklevel=2)


def _obstacle(model: torch.nn.Module) -> str | None:
    """Why no call of the model can be compiled as it is now."""
    if any(_compat_transformers.global_hooks()):
        return "there are global forward hooks, which compiled code would not call"
    for name, module in model.named_modules():
        if module.training:
            return f"{type(module).__name__} is in training mode; call model.eval() first"
        if module is not model and _compat_transformers.has_foreign_hooks(module):
            return f"'{name}' has a forward hook, which compiled code would not call"
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if (problem := flaw(tensor)) is not None:
            return f"'{name}' {problem}"
    return None


def _problem(call: Call) -> str | None:
    if call.opaque:
        return f"an argument holds a {call.opaque[0].__name__}, not a tensor or a plain value"
    if len(set(map(id, call.objects))) < len(call.objects):
        return "the arguments hold the same list, dict or object twice"
    for leaf in call.leaves:
        is_plain = type(leaf) is int or (
            type(leaf) is _Tensor and leaf.is_cpu and leaf.layout is torch.strided
        )
        if not is_plain and (flaw(leaf) or leaf.layout is not torch.strided):
            return f"an argument {flaw(leaf) or 'is sparse; use ferrule.optimize'}"
    return None
