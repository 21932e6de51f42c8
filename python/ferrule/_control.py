"""`torch.cond` and `while_loop`, as regions of the one flat trace.

A region's values end with it. What it gives to later code is assigned to numbered cells.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from ferrule import _compat, _effects, _source, _tree
from ferrule._compat import Size
from ferrule._compat_measured import assume, symbols_in
from ferrule._record import Recorder
from ferrule._sparse.form import is_sparse
from ferrule._trace import Call, Value, dense_strides, find


@dataclass
class _Branch:
    calls: list[Call] = field(default_factory=list)
    tree: _tree.Tree | None = None
    leaves: list[Any] = field(default_factory=list)


class Control:
    """Its methods run where the model's own code does, with the recorder listening."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self._recorder = recorder
        self._name = name
        self._source = _source.current()

    def cond(
        self, pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any], **_: Any
    ) -> Any:
        if not isinstance(pred, torch.Tensor) and not symbols_in(pred):
            return (true_fn if pred else false_fn)(*operands)
        chosen = self._truth(pred)
        conditions = chosen, ~chosen
        branches = self._trace(true_fn, operands), self._trace(false_fn, operands)
        first, second = branches
        if first.tree != second.tree:
            self._refuse("its branches return different structures")
        pairs = zip(first.leaves, second.leaves, strict=True)
        readers = [self._merge(branches, pair) for pair in pairs]
        never = self._truth(False)
        for condition, branch in zip(conditions, branches, strict=True):
            self._emit(_effects.BEGIN, condition)
            self._recorder.calls += branch.calls
            self._emit(_effects.END, never)
        return _tree.builder(first.tree)(read() for read in readers)

    def while_loop(
        self, cond_fn: Any, body_fn: Any, carried: Sequence[Any], others: Sequence[Any], **_: Any
    ) -> Any:
        cells = [self._recorder.new_cell() for _ in carried]

        def assign(values: Sequence[Any]) -> torch.Tensor:
            for cell, value in zip(cells, values, strict=True):
                self._emit(_effects.ASSIGN, cell, _as_tensor(value))
            return self._truth(cond_fn(*values, *others))

        def read() -> list[Any]:
            return [self._read(cell, like) for cell, like in zip(cells, carried, strict=True)]

        self._emit(_effects.BEGIN, assign(carried))
        with self._region():
            leaves: list[Any] = []
            given = read()
            with self._without_writes():
                tree = _tree.flatten(body_fn(*given, *others), leaves)
                if len(leaves) != len(carried) or not all(map(_same_type, leaves, carried)):
                    self._refuse("its body changes the number, dtypes or shapes of what it carries")
                repeat = assign(leaves)
            self._emit(_effects.END, repeat)
        return _tree.builder(tree)(iter(read()))

    def _trace(self, function: Callable[..., Any], operands: Sequence[Any]) -> _Branch:
        branch = _Branch()
        with self._inside(branch), self._region(), self._without_writes():
            branch.tree = _tree.flatten(function(*operands), branch.leaves)
        return branch

    def _merge(self, branches: Sequence[_Branch], pair: Sequence[Any]) -> Callable[[], Any]:
        """Has each branch assign its own result. Returns what reads the one that was chosen."""
        a, b = pair
        tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
        integers = all(isinstance(x, int | torch.SymInt) and not isinstance(x, bool) for x in pair)
        alike = type(a) is type(b) and not isinstance(a, torch.Tensor)
        if alike and _compat.expression(a) == _compat.expression(b):
            return lambda: a
        if not integers and not (tensors and a.dtype == b.dtype and a.dim() == b.dim()):
            self._refuse("its branches return different types, dtypes or ranks")
        cell = self._recorder.new_cell()
        for branch, result in zip(branches, pair, strict=True):
            with self._inside(branch):
                self._emit(_effects.ASSIGN, cell, _as_tensor(result))
        if integers:
            return lambda: self._read(cell, a)
        sizes = [self._merge(branches, both) for both in zip(a.shape, b.shape, strict=True)]
        return lambda: self._read(cell, a, [_as_size(read()) for read in sizes])

    def _read(self, cell: int, like: Any, sizes: Sequence[Size] | None = None) -> Any:
        value = Value(torch.int64, [], [])
        with _compat.without_modes():
            if isinstance(like, torch.Tensor):
                sizes = like.shape if sizes is None else sizes
                order = self._recorder.value(like).memory_order()
                value = Value(like.dtype, sizes, dense_strides(sizes, order))
            tensor = self._recorder.stand_in(value)
        self._emit(_effects.READ, cell, results=[value])
        return tensor if isinstance(like, torch.Tensor) else tensor.item()

    def _truth(self, condition: Any) -> torch.Tensor:
        if not isinstance(condition, torch.Tensor):
            known = condition if symbols_in(condition) else bool(condition)
            return torch.scalar_tensor(known, dtype=torch.bool)
        if condition.numel() != 1:
            self._refuse("its condition must have one element")
        return condition.reshape(()).to(torch.bool, copy=True)

    def _emit(self, operator: Any, *args: Any, results: Sequence[Value] = ()) -> None:
        recorder = self._recorder
        if any(map(is_sparse, find(torch.Tensor, args))):
            self._refuse("it cannot carry or return a sparse tensor; use that tensor's values")
        recorder.state_assumptions(len(recorder.calls))
        with _compat.replaced(recorder, "source", self._source), _compat.without_modes():
            recorder.append(operator, args, {}, results)

    @contextlib.contextmanager
    def _inside(self, branch: _Branch) -> Iterator[None]:
        recorder = self._recorder
        recorder.state_assumptions(len(recorder.calls))
        with _compat.replaced(recorder, "calls", branch.calls):
            yield
            recorder.state_assumptions(len(recorder.calls))

    @contextlib.contextmanager
    def _region(self) -> Iterator[None]:
        recorder = self._recorder
        with (
            recorder.fakes.measured.scope(),
            _compat.replaced(recorder, "masks", {}),
            _compat.replaced(recorder, "region", object()),
        ):
            yield

    @contextlib.contextmanager
    def _without_writes(self) -> Iterator[None]:
        """Code in a region may write only to the tensors that it makes."""
        start = len(self._recorder.calls)
        yield
        calls = self._recorder.calls[start:]
        made = {value for call in calls for value in call.results}
        if any(value.root not in made for call in calls for value in call.written()):
            self._refuse("its function writes to a tensor from outside; write to a clone")

    def _refuse(self, reason: str) -> NoReturn:
        self._recorder.refuse(self._name, reason)


def _as_tensor(value: Any) -> torch.Tensor:
    is_tensor = isinstance(value, torch.Tensor)
    return value if is_tensor else torch.scalar_tensor(value, dtype=torch.int64)


def _as_size(size: Size) -> Size:
    assume(size >= 0, "a size is negative")
    return size


def _same_type(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return isinstance(a, int | torch.SymInt) and isinstance(b, int | torch.SymInt)
    return a.dtype == b.dtype and a.shape == b.shape
