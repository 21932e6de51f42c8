"""What `accelerate` knows about transformers, in all of its versions. It imports none of it.

The guesses about caches choose only how fast a call runs: capture sees what the model really does.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

# The arguments whose second axis counts the new tokens. The first that a call has is the one.
TOKEN_ARGUMENTS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
CACHE_ARGUMENTS = ("cache", "past_key_values")
_ROWS = ("keys", "values", "key_cache", "value_cache")
_CROSS = "cross_attention_cache"
_BEAM_HOOKS = ("_temporary_reorder_cache", "_reorder_cache")
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_TABLES = frozenset(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules"}
# What a module holds and its `forward` does not read.
UNREAD = (_TABLES - {"training", *FORWARD_HOOKS}) | {"generation_config", "_cache", *_BEAM_HOOKS}


def models_in(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The outermost models of transformers."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if isinstance(module, base):
        yield module
    else:
        for child in module.children():
            yield from models_in(child)


def encoder_of(model: Any) -> torch.nn.Module | None:
    """The part that `generate` calls by itself."""
    has_one = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    encoder = model.get_encoder() if has_one and hasattr(model, "get_encoder") else None
    return None if encoder is model else encoder


def is_appended_to(path: Sequence[tuple[type, Any]]) -> bool:
    """Whether a cache's tensor grows by a row for each token. Each step is a type and a key."""
    if all(kind in (tuple, list) for kind, _ in path):  # before there were cache classes
        return len(path) == 2 and path[-1][1] < 2
    crosses = any(key == _CROSS for _, key in path)
    return not crosses and any("Dynamic" in kind.__name__ and key in _ROWS for kind, key in path)


def encoder_part(cache: object) -> object:
    """The part of a cache that the first step fills, and that later ones only read."""
    return getattr(cache, _CROSS, None)


def beam_hook(model: Any) -> tuple[str, Callable[[Any, torch.Tensor], Any]]:
    """The method by which beam search reorders a cache, and what happens without Ferrule."""
    for name in _BEAM_HOOKS:
        if hasattr(model, name):
            return name, getattr(model, name)

    def reorder(cache: Any, order: torch.Tensor) -> Any:
        cache.reorder_cache(order)
        return cache

    return "_reorder_cache", reorder


def has_foreign_hooks(module: torch.nn.Module) -> bool:
    """Transformers' own hooks collect hidden states and attentions for the result."""
    hooks = (hook for table in FORWARD_HOOKS for hook in getattr(module, table).values())
    return any(not str(getattr(x, "__module__", "")).startswith("transformers.") for x in hooks)


def collects_outputs(attribute: str) -> bool:
    """Whether transformers sets this, during a call, to collect hidden states or attentions."""
    return any(part in attribute for part in (*FORWARD_HOOKS, "_output_capturing_hooks"))


def global_hooks() -> list[dict[Any, Any]]:
    return [getattr(torch.nn.modules.module, f"_global{table}") for table in FORWARD_HOOKS]
