"""Prints a functional trace in the format of docs/graph-format.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from ferrule import _compat, _drift, _effects
from ferrule._compat_measured import TYPICAL, symbols_in
from ferrule._errors import refusal
from ferrule._sizes import InexpressibleError, guard_text, size_text
from ferrule._trace import Call, SparseValue, Value

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "c64": torch.complex64,
    "c128": torch.complex128,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass
class Graph:
    inputs: dict[Value, str]  # with their names
    weights: dict[Value, str]
    calls: list[Call]
    updates: dict[Value, Value]
    outputs: list[tuple[Value, list[_compat.Size]]]  # with their strides
    strides: dict[Value, list[_compat.Size]] = field(default_factory=dict)  # unlike an input's own

    def depends_on_data(self) -> bool:
        """Whether it measures sizes or has regions."""
        return any(call.measures or call.operator.namespace == "ferrule" for call in self.calls)

    def used(self) -> set[Value]:
        operands = (value for call in self.calls for value in call.operands())
        return {*operands, *self.updates.values(), *(value for value, _ in self.outputs)}


def quoted(text: str) -> str:
    printable = text.encode(errors="backslashreplace").decode()
    return '"' + printable.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def torch_name(constant: object) -> str:
    return _DTYPE_NAMES.get(constant) or str(constant).removeprefix("torch.")  # type: ignore[call-overload]


class Printer:
    """Collects statements. Raises InexpressibleError for a size that the format cannot state."""

    def __init__(self, symbols: Mapping[sympy.Symbol, str], precision: str | None = None) -> None:
        self._symbols = symbols
        self._names: dict[Value, str] = {}
        self._sizes: dict[Any, str] = {}
        self._lines = ["ferrule-graph 1"]
        if precision is not None:
            self._lines.append(f"precision {precision}")

    def symbol(self, name: str, label: str, low: int, high: int | None, hint: int) -> None:
        self._lines.append(f"symbol {name} {quoted(label)} {low} {high or 'inf'} {hint}")

    def measured(self, name: str, label: str, low: int | None, high: int | None) -> None:
        bounds = f"{'any' if low is None else low} {'inf' if high is None else high}"
        hint = TYPICAL if high is None else max(high // 2, 1)
        self._lines.append(f"measured {name} {quoted(label)} {bounds} {hint}")

    def guard(self, size: str, text: str) -> None:
        self._lines.append(f"guard {size} {quoted(text)}")

    def text(self, graph: Graph) -> str:
        """Prints the graph after the symbols and guards, and returns the whole text."""
        for statement, names in (("input", graph.inputs), ("weight", graph.weights)):
            for value, name in names.items():
                strides = self._list(graph.strides.get(value, value.strides))
                head = f"{statement} {self._define(value)} {quoted(name)}"
                self._lines.append(f"{head} : {self._type(value)} strides {strides}")
        for operator in dict.fromkeys(call.operator for call in graph.calls):
            if drift := _drift.of(operator):
                schemas = f"{quoted(drift.known)} {quoted(drift.installed)}"
                self._lines.append(f"schema {operator} {schemas}")
        used = graph.used()
        for call in graph.calls:
            self._call(call, used)
        for target, contents in graph.updates.items():
            self._lines.append(f"update {self._names[target]} = {self._names[contents]}")
        for value, layout in graph.outputs:
            self._lines.append(f"output {self._names[value]} strides {self._list(layout)}")
        return "\n".join(self._lines) + "\n"

    def _call(self, call: Call, used: set[Value]) -> None:
        arguments = ", ".join(
            f"{parameter.name}{'?' * _is_default(parameter, value)}={self._argument(call, value)}"
            for parameter, value in call.arguments()
        )
        results = ", ".join(self._result(value, used) for value in call.results)
        source = f" @ {quoted(str(call.source))}" if call.source.path else ""
        self._lines.append(f"{results} = {call.operator}({arguments}){source}".lstrip())

    def _define(self, value: Value) -> str:
        self._names[value] = f"%v{len(self._names)}"
        return self._names[value]

    def _result(self, value: Value | None, used: set[Value]) -> str:
        if value is None:
            return "none"
        return f"{self._define(value) if value in used else '_'} : {self._type(value)}"

    def _type(self, value: Value) -> str:
        dense = torch_name(value.dtype) + self._list(value.sizes)
        if isinstance(value, SparseValue):
            return f"{dense} {value.levels} entries {self._size(value.entries)}"
        return dense

    def _list(self, sizes: Sequence[_compat.Size]) -> str:
        return f"[{', '.join(map(self._size, sizes))}]"

    def _size(self, size: _compat.Size) -> str:
        if isinstance(size, int):
            return str(size)
        expr = _compat.expression(size)
        if expr not in self._sizes:
            self._sizes[expr] = size_text(expr, self._symbols)
        return self._sizes[expr]

    def _argument(self, call: Call, value: Any) -> str:
        if isinstance(value, Value):
            return self._names[value]
        if value is None or isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, int | torch.SymInt):
            return self._size(value)
        if isinstance(value, float):
            return repr(float(value))
        if isinstance(value, complex):
            return self._argument(call, [value.real, value.imag])
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._argument(call, part) for part in value)}]"
        if isinstance(value, str):
            return quoted(value)
        if isinstance(value, torch.device):
            return quoted(value.type)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return quoted(torch_name(value))
        if isinstance(value, torch.SymBool):
            condition = _compat.expression(value)
            if call.operator is _effects.ASSUME:
                return guard_text(condition, self._symbols)
            if symbols_in(condition):
                return f"min(max({guard_text(condition, self._symbols)} + 1, 0), 1)"
            if condition.free_symbols:
                raise InexpressibleError(condition)
            return self._argument(call, bool(condition))
        reason = f"an argument of type {type(value).__name__} is not supported"
        raise refusal([call.source.cause(call.operator, reason)])


def _is_default(parameter: _compat.Parameter, value: Any) -> bool:
    if not parameter.has_default:
        return False
    if isinstance(value, list | tuple):
        return bool(list(map(_compat.expression, value)) == parameter.default)
    return bool(_compat.expression(value) == parameter.default)
