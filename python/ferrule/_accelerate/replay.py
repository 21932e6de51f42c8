"""What a traced call returned and did to its arguments, to be repeated on the real ones."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule import _compat, _tree
from ferrule._accelerate import arguments
from ferrule._errors import Cause, refusal

_Getter = Callable[[Sequence[Any]], Any]
_ABSENT = object()


class Replay:
    def __init__(
        self, given: Sequence[Any], before: Sequence[dict[Any, Any] | None], result: Any
    ) -> None:
        """`given` is all that the caller has at hand. It starts with the containers among the
        arguments, whose contents were `before`."""
        self._places = {id(x): i for i, x in enumerate(given) if not isinstance(x, int | None)}
        self._count = len(given)
        self.outputs: list[Any] = []  # what only the program can supply
        self.counters: set[str] = set()  # the integer attributes that have changed
        self.outline: list[Any] = []  # equal for replays that do the same
        self._assignments: list[tuple[int, Any, _Getter]] = []
        self._refills: list[tuple[int, list[tuple[Any, _Getter]]]] = []
        for place, old in enumerate(before):
            self._compare(place, old or {}, arguments.contents(given[place]) or {})
        self._result = self._getter(result)
        del self._places

    def run(self, values: Sequence[Any]) -> Any:
        """`values` has the real counterparts of `given`, and then of `outputs`."""
        holder = arguments.holder
        for place, key, get in self._assignments:
            holder(values[place])[key] = get(values)
        for place, entries in self._refills:
            target = holder(values[place])
            target.clear()
            if isinstance(target, list):
                target.extend(get(values) for _, get in entries)
            else:
                for key, get in entries:
                    target[key] = get(values)
        return self._result(values)

    def _compare(self, place: int, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        changed = {key: x for key, x in new.items() if old.get(key, _ABSENT) is not x}
        for key, value in changed.items():
            if isinstance(key, str) and type(value) in (int, torch.SymInt) and key in old:
                self.counters.add(key)
        self.outline.append((list(old), list(new), list(changed)))
        if list(old) == list(new):
            self._assignments += [(place, key, self._getter(x)) for key, x in changed.items()]
        else:
            self._refills.append((place, [(key, self._getter(x)) for key, x in new.items()]))

    def _getter(self, value: Any) -> _Getter:
        if id(value) not in self._places and isinstance(value, (torch.Tensor, *_compat.SYMBOLIC)):
            self._places[id(value)] = self._count + len(self.outputs)
            self.outputs.append(value)
        if id(value) in self._places:
            self.outline.append(self._places[id(value)])
            return operator.itemgetter(self._places[id(value)])
        children = arguments.contents(value)
        self.outline.append((type(value), repr(value) if children is None else list(children)))
        if children is None:
            if not _tree.is_simple(value):
                raise refusal([Cause(reason=f"it returns or keeps a {type(value).__name__}")])
            return lambda values: value
        construct = arguments.constructor(type(value), list(children))
        parts = list(map(self._getter, children.values()))
        return lambda values: construct([part(values) for part in parts])
