"""Runs a Module's own model in PyTorch, and keeps the weights and programs in step with that."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ferrule import _compat
from ferrule._errors import Cause, refusal
from ferrule._placeholders import MetaAsCpu
from ferrule._side_effects import Watcher
from ferrule._sparse.form import is_sparse
from ferrule._specializer import Specializer
from ferrule._weights import Weight, flaw


def run(model: Callable[..., Any], specializer: Specializer, args: Any, kwargs: Any) -> Any:
    specializer.prepare_for_eager()
    with contextlib.ExitStack() as stack:
        if not specializer.refused_whole:
            stack.enter_context(_noticing_changes(specializer))
        if specializer.model.weights.from_meta:
            stack.enter_context(MetaAsCpu())
        with torch.no_grad():
            return model(*args, **kwargs)


@contextlib.contextmanager
def _noticing_changes(specializer: Specializer) -> Iterator[None]:
    """Other calls run compiled, and no capture has seen what this one does to the weights."""
    weights = specializer.model.weights
    with specializer.lock:
        watcher = Watcher(specializer.model.state)
        versions = {w: _compat.version(w.tensor) for w in weights if not w.live}
    try:
        yield
    finally:
        with specializer.lock:
            used = {id(w.tensor) for w in specializer.used_weights()}
            used.update(id(w.tensor) for w in weights.sparse)
            replaced = [change.name for change in watcher.changes() if id(change.before) in used]
            for weight, version in versions.items():
                if _compat.version(weight.tensor) != version:
                    weight.live = weight.written = True
            specializer.review()
            if replaced:
                specializer.variants = ()
                reason = f"a call that ran in PyTorch assigned to '{replaced[0]}'"
                specializer.give_up(refusal([Cause(reason=reason)]))


def follow(model: Any, specializer: Specializer) -> None:
    """A model that PyTorch runs whole may have assigned other tensors to its buffers."""
    if not isinstance(model, torch.nn.Module):
        return
    weights = specializer.model.weights
    with specializer.lock:
        for key, tensor in model.named_buffers(remove_duplicate=False):
            weight = weights.keys.get(key)
            if not isinstance(weight, Weight) or weight.tensor is tensor:
                continue
            if not (flaw(tensor) or is_sparse(tensor)):
                # A copy, since the caller or another buffer may hold the same tensor.
                weights.replace(weight, tensor)
                owner, _, name = key.rpartition(".")
                setattr(model.get_submodule(owner), name, weight.tensor)
