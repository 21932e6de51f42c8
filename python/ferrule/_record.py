"""Runs a model on tensors without data and records the operators that reach the dispatcher.

The recorder sees composite operators whole, so it keeps those that the compiler knows and
decomposes the others on the spot. It builds no FX graph, which is most of the cost of export.
Writes are recorded as they are; `_functionalize` removes them afterwards.
"""

import contextlib
import itertools
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NoReturn, Protocol, cast

import torch

from ferrule import (
    _compat,
    _compat_library,
    _compat_results,
    _drift,
    _effects,
    _layouts,
    _lowering,
    _rewrites,
    _source,
)
from ferrule._compat import Operator
from ferrule._compat_measured import may_match, symbols_in
from ferrule._compat_operators import aten, named
from ferrule._errors import Cause, Error, UnsupportedError, refusal, summary
from ferrule._sparse import dispatch as sparse_dispatch
from ferrule._sparse.form import is_sparse
from ferrule._sparse.traced import Sighting, Traced
from ferrule._trace import Call, Value, find, objection, substitute, written_arguments

_CPU = torch.device("cpu")
_DEVICE_QUERY = named("prim.device.default")


class Origins(Protocol):
    """Where tensors that no operator made come from."""

    def lift(self, tensor: torch.Tensor, literal: bool) -> Value:
        """The value of a real tensor. A literal is one that the model has just made from data."""

    def lift_sparse(self, tensor: torch.Tensor) -> Traced:
        """What stands for a real sparse tensor. It is asked once for each."""

    def address(self, root: Value, absolute: bool) -> bool:
        """Whether the model may address this memory directly; notes what that assumes."""

    def scalar(self, value: Value) -> torch.SymFloat | float | None:
        """The number in an argument that only carries a Python float."""


class Recorder(_compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        fakes: _compat.Fakes,
        origins: Origins,
        native: Container[str],
        lowerings: _lowering.Lowerings,
        tick: Callable[[], object],
    ) -> None:
        super().__init__()
        self.fakes = fakes
        self.origins = origins
        self.calls: list[Call] = []
        self.written: set[Value] = set()
        self.scalars: dict[Any, torch.Tensor] = {}  # the tensor that each float symbol came from
        self.refusals: list[Cause] = []  # kept as well as raised, since a model may catch errors
        self.mistake: Error | None = None  # in a user's lowering; fallback must not hide it
        self.source: _source.Source | None = None  # if None, the line that is running
        self.decompositions_may_write = True
        self.masks: dict[Hashable, tuple[Call, Sequence[torch.Tensor]]] = {}  # their true positions
        self.new_cell = itertools.count().__next__
        self.region = object()  # stands for the branch or loop body that is being traced
        self.sparse_operator: Operator | None = None  # the model's call whose rule is running
        self.sparse_tensors: list[Sighting] = []  # those that the model's own code has held
        self.exposes_counts = False  # the model has seen a sparse tensor's number of entries
        self.exposes_order = False  # it has asked whether one is coalesced
        self._native = native
        self._lowerings = lowerings
        self._tick = tick
        self._unwritable: dict[Value, str] = {}  # roots, with the reason
        self._active: list[Any] = []
        # By id, each with its tensor so that the id stays taken.
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        self._lifted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def nested(self) -> bool:
        """Whether the current operator comes from a decomposition rather than from the model."""
        return bool(self._active)

    def is_native(self, operator: Operator) -> bool:
        return str(operator) in self._native

    def is_temporary(self, fake: torch.Tensor) -> bool:
        """Whether an operator made this tensor object, so that the caller never sees it change."""
        value = self.value(fake)
        return any(value in call.results for call in reversed(self.calls))

    def value(self, tensor: torch.Tensor) -> Value:
        fake = self._fake(tensor)
        if isinstance(fake, Traced):
            self.refuse("", "a sparse tensor is used where only a dense one is supported")
        return self._values[id(fake)][1]

    def sparse(self, tensor: torch.Tensor) -> Traced:
        """What stands for a sparse tensor, which may be a real one."""
        return cast(Traced, self._fake(tensor))

    def bind(self, fake: torch.Tensor, value: Value) -> torch.Tensor:
        self._values[id(fake)] = (fake, value)
        return fake

    def stand_in(self, value: Value) -> torch.Tensor:
        """A new tensor for a value that owns its memory."""
        fake = self.fakes.tensor(value.dtype, value.sizes, value.strides, int(value.offset))
        return self.bind(fake, value)

    def refuse(self, operator: object, reason: str) -> NoReturn:
        cause = (self.source or _source.current()).cause(operator, reason)
        self.refusals.append(cause)
        raise refusal([cause])

    def append(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: Sequence[Value | None],
    ) -> None:
        if reason := objection(operator, args, kwargs):
            self.refuse(operator, reason)
        self._append(operator, args, kwargs, results)

    def _append(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: Sequence[Value | None],
    ) -> None:
        args, kwargs = substitute(torch.Tensor, self.value, args, kwargs)
        self.calls.append(Call(operator, args, kwargs, results, self.source or _source.Source()))

    def state_assumptions(self, position: int) -> None:
        """Puts a check in the trace for each thing newly assumed about measured symbols."""
        if not self.fakes.measured:
            return
        for condition, lines in reversed(self.fakes.measured.new_assumptions()):
            source = self.source or _source.of_lines(lines)
            problem = f"{self.fakes.measured.wording(condition)}, as {source or 'the model'} needs"
            self.calls.insert(position, Call(_effects.ASSUME, [condition, problem], {}, [], source))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if operator is _DEVICE_QUERY:
            return _CPU
        if self.source is not None:
            return self._dispatch(operator, args, kwargs or {})
        self._tick()
        self.state_assumptions(len(self.calls))
        self.source, start = _source.current(), len(self.calls)
        try:
            with _compat.without_torch_function():
                return self._dispatch(operator, args, kwargs or {})
        finally:
            self.state_assumptions(start)
            self.source = None

    def _dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(operator, Operator):
            if (plain := _compat_library.write_to_copies(operator)) is not None:
                return self.expand(None, plain, args, kwargs)
            self.refuse(operator.name(), "this higher-order operator is not supported")
        if operator in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return self._literal(args[0])
        device = kwargs.get("device")
        if device is not None and torch.device(device).type != "cpu":
            self.refuse(operator, f"it makes a tensor on {device}, and only the CPU is supported")
        args, kwargs = _drift.with_required_arguments(operator, args, kwargs)
        fake_args, fake_kwargs = substitute(torch.Tensor, self._fake, args, kwargs)
        with _compat.autocast_within(operator):
            result = self._translate(operator, fake_args, fake_kwargs)
        if _compat.is_mutating(operator):
            # A write returns the very tensor that it was given, which may be a real one.
            given = find(torch.Tensor, [*args, *kwargs.values()])
            return next((tensor for tensor in given if self._fake(tensor) is result), result)
        return result

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._values or isinstance(tensor, Traced):
            return tensor
        if id(tensor) not in self._lifted:
            if isinstance(tensor, _compat.FakeTensor):
                return self._adopt_alias(tensor)
            try:
                self._lifted[id(tensor)] = (tensor, self._lift(tensor))
            except UnsupportedError as error:
                self.refuse("", error._causes[0].reason)
        return self._lifted[id(tensor)][1]

    def _lift(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_sparse(tensor):
            return self.origins.lift_sparse(tensor)
        return self.stand_in(self.origins.lift(tensor, literal=False))

    def _adopt_alias(self, fake: torch.Tensor) -> torch.Tensor:
        """`as_subclass` makes an alias while dispatch modes are off."""

        def identity(tensor: torch.Tensor) -> object:
            numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
            layout = list(map(_compat.expression, numbers))
            return _compat.storage_identity(tensor), tensor.dtype, layout

        wanted = identity(fake)
        for known, value in reversed(self._values.values()):
            if identity(known) == wanted:
                return self.bind(fake, value)
        self.refuse("", "the model uses a tensor that is left over from another trace")

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """`torch.tensor(...)` inside the model. Each call makes it anew, so it may be written."""
        if isinstance(tensor, _compat.FakeTensor):
            return tensor
        fake = self.fakes.run(aten.lift_fresh.default, [tensor], {})
        value = Value.like(fake)
        if tensor.numel() <= 1 and not tensor.is_complex():
            fill = tensor.item() if tensor.numel() else 0
            self.append(aten.full.default, [tensor.shape, fill], {"dtype": tensor.dtype}, [value])
        else:
            self.append(aten.clone.default, [self.origins.lift(tensor, literal=True)], {}, [value])
        return self.bind(fake, value)

    def _translate(self, operator: Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
        reason = objection(operator, args, kwargs)
        if sparse_dispatch.applies(operator, args, kwargs):
            if reason:
                self.refuse(operator, reason)
            return sparse_dispatch.translate(self, operator, args, kwargs)
        result = self._lower(operator, args, kwargs)
        if result is NotImplemented and reason:
            return self._record_changed(operator, args, kwargs, reason)
        if result is NotImplemented:
            result = _rewrites.rewrite(self, operator, args, kwargs)
        if result is not NotImplemented:
            return result
        mutating = _compat.is_mutating(operator)
        if operator in self._active:
            return self.record(operator, args, kwargs)
        if _compat.is_composite(operator):
            if mutating or _compat.may_alias(operator) or not self.is_native(operator):
                composite = [operator, self.fakes.symbolic, *args]
                result = self.expand(operator, _compat.run_composite, composite, kwargs)
                if self.fakes.measured and operator.is_view:
                    self._note_copy(args[0], result)
                return result
        elif not mutating and not self.is_native(operator):
            decomposition = _compat.decomposition(operator)
            if decomposition is not None:
                return self._decompose(operator, decomposition, args, kwargs)
        return self.record(operator, args, kwargs)

    def _record_changed(
        self, operator: Operator, args: list[Any], kwargs: dict[str, Any], reason: str
    ) -> Any:
        """Leaves the refusal to the compiler, where the call alone can then run in PyTorch."""
        from_rule = None in self._active  # so its arguments follow the old schema
        if not (from_rule or _compat.is_mutating(operator) or _compat.may_alias(operator)):
            with contextlib.suppress(_compat.DATA_DEPENDENT_SIZE, *_compat.DATA_DEPENDENT_VALUE):
                if find(torch.Tensor, [self.fakes.run(operator, args, kwargs)]):
                    return self.record(operator, args, kwargs)
        self.refuse(operator, reason)

    def _note_copy(self, source: torch.Tensor, result: Any) -> None:
        """`reshape` and its kin copy unless a view is proved, and at a size of 1 eager views."""
        if not isinstance(result, torch.Tensor) or result.dtype != source.dtype:
            return
        roots = {self.value(source).root, self.value(result).root}
        if len(roots) == 2 and any(map(symbols_in, source.shape)):
            reason = "whether its target shares memory with a reshaped tensor depends on data"
            self.forbid_writes([source, result], reason)

    def forbid_writes(self, tensors: Sequence[torch.Tensor], reason: str) -> None:
        """For copies that stand where eager may have a view."""
        self._unwritable.update((self.value(tensor).root, reason) for tensor in tensors)

    def _lower(self, operator: Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Records the user's lowering, if there is one. Inside it, the operator is Ferrule's."""
        function = self._lowerings.get(operator)
        if function is None or function in self._active:
            return NotImplemented

        def fail(problem: str, cause: Exception | None = None) -> NoReturn:
            mistake = _lowering.mistake(
                function, operator, self.source or _source.Source(), problem
            )
            self.mistake = self.mistake or mistake
            raise mistake from cause

        def attempt(failure: str, step: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return step(*arguments)
            except (UnsupportedError, *_compat.DATA_DEPENDENT_VALUE):
                raise
            except Exception as error:
                fail(f"{failure} {summary(error)}", error)

        unchecked = "cannot be checked, because the operator's shape function raised"
        expected = attempt(unchecked, self.infer, operator, args, kwargs)
        operands = find(torch.Tensor, [*args, *kwargs.values()])
        before, start = list(map(self.value, operands)), len(self.calls)
        arguments = _lowering.with_defaults(function, operator, args, kwargs)
        with torch.autocast("cpu", enabled=False):
            result = attempt("raised", self.expand, function, function, *arguments)

        writable = find(torch.Tensor, written_arguments(operator, args, kwargs))
        read_only = {value.root for value in before} - {self.value(x).root for x in writable}
        written = {value.root for call in self.calls[start:] for value in call.written()}
        if written & read_only or before != list(map(self.value, operands)):
            fail("changes an argument that the operator only reads")
        if result is NotImplemented:
            return result
        if (problem := _lowering.mismatch(_parts(expected), _parts(result))) is not None:
            fail(problem)
        adopted = self._adopt(operator, args, _parts(expected), _parts(result))
        assert adopted is not None
        return _rebuild(expected, adopted)

    def expand(
        self, key: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Records what `function` calls."""
        self._active.append(key)
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._active.pop()

    def infer(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The operator's results with eager's sizes and strides. Nothing is recorded."""
        try:
            result = _compat_results.infer(self.fakes, operator, args, kwargs)
            return _layouts.corrected(self.fakes, operator, args, kwargs, result)
        except _compat.DATA_DEPENDENT_SIZE:
            self.refuse(operator, "the size of its result depends on a tensor's values")
        except _compat.DATA_DEPENDENT_VALUE:
            self.refuse(operator, "Python code or a size depends on a tensor's values")

    def record(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records the operator whole."""
        result = self.infer(operator, args, kwargs)
        parts = _parts(result)
        if find(torch.Tensor, parts) or _compat.returns_nothing(operator):
            root = self.value(args[0]).root if operator.is_view else None
            mutating = _compat.is_mutating(operator)
            self._append(operator, args, kwargs, ())
            call = self.calls[-1]
            if not mutating:
                parts = [self._distinct(part) for part in parts]
                result = _rebuild(result, parts)
            call.results = [self._result(operator, part, root) for part in parts]
            roots = {value.root for value in call.written()}
            for target in roots & self._unwritable.keys():
                self.refuse(operator, f"{self._unwritable[target]}; write to a clone")
            self.written.update(roots)
        return result

    def _distinct(self, part: Any) -> Any:
        """Some shape functions return their operand, where the operator gives a new tensor."""
        known = isinstance(part, torch.Tensor) and id(part) in self._values
        return self.fakes.run(aten.alias.default, [part], {}) if known else part

    def _result(self, operator: Operator, part: Any, root: Value | None) -> Value | None:
        if not isinstance(part, torch.Tensor) or id(part) in self._values:
            return None
        if part.layout != torch.strided:
            self.refuse(operator, f"its result has layout {part.layout}, which is not supported")
        return self.value(self.bind(part, Value.like(part, root)))

    def _decompose(
        self,
        operator: Operator,
        decomposition: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Uses the decomposition if it is all native, so that a refusal names the user's call."""
        expected = self.infer(operator, args, kwargs)
        start, refusals = len(self.calls), len(self.refusals)
        with contextlib.suppress(Exception):
            result = self.expand(operator, decomposition, args, kwargs)
            if result is not NotImplemented and all(map(self._compiles, self.calls[start:])):
                adopted = self._adopt(operator, args, _parts(expected), _parts(result))
                if adopted is not None:
                    return _rebuild(expected, adopted)
        del self.calls[start:], self.refusals[refusals:]
        return self.record(operator, args, kwargs)

    def _compiles(self, call: Call) -> bool:
        if _compat.is_mutating(call.operator):
            return self.decompositions_may_write and not _is_random(call.operator)
        # The refusal of a changed operator says more than that of the one that is made of it.
        changed = objection(call.operator, call.args, call.kwargs)
        return self.is_native(call.operator) or bool(changed)

    def _adopt(
        self, operator: Operator, args: list[Any], expected: list[Any], results: list[Any]
    ) -> list[Any] | None:
        """Gives a decomposition's results the operator's own strides and aliasing."""
        adopted = []
        for want, got in zip(expected, results, strict=True):
            if not isinstance(want, torch.Tensor):
                adopted.append(want)
                continue
            if want.dtype != got.dtype or not may_match(want.shape, got.shape):
                return None
            root = self.value(args[0]).root if operator.is_view else None
            if root is not None and self.value(got).root is not root:
                return None
            want = self._distinct(want)
            value = Value.like(want, root)
            self.append(
                aten.clone.default if root is None else aten.alias.default, [got], {}, [value]
            )
            adopted.append(self.bind(want, value))
        return adopted


def _is_random(operator: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def _parts(result: Any) -> list[Any]:
    if not isinstance(result, list | tuple):
        return [] if result is None else [result]
    return [leaf for part in result for leaf in ([None] if part is None else _parts(part))]


def _rebuild(like: Any, parts: list[Any]) -> Any:
    """The inverse of `_parts`."""
    remaining = iter(parts)

    def visit(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(visit, item))
        return next(remaining)

    return None if like is None else visit(like)
