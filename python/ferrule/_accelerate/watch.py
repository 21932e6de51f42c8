"""Notices, in microseconds, that a model is no longer the one that was copied."""

import ctypes
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ferrule import _compat, _compat_transformers, _placeholders
from ferrule._contract import same_value
from ferrule._snapshot import is_record
from ferrule._weights import flaw

_SAMPLES = 3
_SAMPLE_BYTES = 64


class Watch:
    def __init__(self, model: torch.nn.Module) -> None:
        self._views: list[Iterable[Any]] = [x.values() for x in _compat_transformers.global_hooks()]
        self._tensors: list[torch.Tensor] = []
        self._visit(model, set())
        self._entries = list(itertools.chain.from_iterable(self._views))
        self._storages = [x.untyped_storage() for x in self._tensors]  # so no address is reused
        self._states = self._tensor_states()
        # A write through `.data` moves no version counter, but most change the whole tensor.
        self._windows = [window for tensor in self._tensors for window in _windows(tensor)]
        self._sample = b"".join(self._windows)

    def has_changed(self) -> bool:
        entries = list(itertools.chain.from_iterable(self._views))
        if len(entries) != len(self._entries):
            return True
        if not all(map(operator.is_, entries, self._entries)):
            if not all(map(_is_same, entries, self._entries)):
                return True
            self._entries = entries
        # The addresses come first, since the windows lie at the old ones.
        return self._tensor_states() != self._states or b"".join(self._windows) != self._sample

    def _tensor_states(self) -> list[Any]:
        readers = (torch.Tensor.data_ptr, torch.Tensor.stride, torch.Tensor.size, _compat.version)
        return [list(map(read, self._tensors)) for read in readers]

    def _visit(self, value: Any, seen: set[int]) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        children: Iterable[Any] = ()
        if isinstance(value, torch.Tensor):
            self._tensors += [value] * (flaw(value) is None and value.layout is torch.strided)
        elif isinstance(value, torch.nn.Module):
            self._views.append(vars(value).values() if len(seen) > 1 else _Attributes(value))
            children = (x for k, x in vars(value).items() if k not in _compat_transformers.UNREAD)
        elif isinstance(value, dict | list | set) or is_record(value):
            entries = value if isinstance(value, dict | list | set) else vars(value)
            children = entries.values() if isinstance(entries, dict) else entries
            self._views.append(children)
        elif isinstance(value, tuple):
            children = value
        for child in children:
            self._visit(child, seen)


class _Attributes:
    """Those of the model itself, on which `generate` keeps things of its own."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._entries = vars(model)

    def __iter__(self) -> Iterator[Any]:
        unread = _compat_transformers.UNREAD
        return (value for key, value in list(self._entries.items()) if key not in unread)


def _is_same(new: object, old: object) -> bool:
    return new is old or (isinstance(new, int | float | str) and same_value(new, old))


def _windows(tensor: torch.Tensor) -> list[Any]:
    size = _placeholders.span(tensor.shape, tensor.stride()) * tensor.itemsize
    length = min(size, _SAMPLE_BYTES)
    starts = {(size - length) * i // (_SAMPLES - 1) for i in range(_SAMPLES)} if size else ()
    return [(ctypes.c_char * length).from_address(tensor.data_ptr() + start) for start in starts]
