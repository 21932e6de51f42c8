"""Between a Python call and the flat lists of tensors that a saved model takes and gives."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ferrule._errors import Error
from ferrule._native import Tensor
from ferrule._stored import arrays, constants, nesting
from ferrule._stored.arrays import SparseArrays
from ferrule._stored.calls import StoredSignature

_NUMBERS: dict[str, Callable[[Any], Any]] = {"int": int, "bool": bool, "float": float}


class Ports:
    def __init__(self, description: Mapping[str, Any]) -> None:
        data = json.loads(description["python"])
        self.flatten = StoredSignature(data["signature"]).flatten
        self.written = [i for i, port in enumerate(description["inputs"]) if port["written"]]
        self._count = len(description["inputs"])
        self._arguments = [(f"argument '{x['name']}'", x) for x in data["arguments"]]
        self._results = data["results"]
        self._build = nesting.builder(data["tree"])

    def library(self, leaves: Sequence[Any]) -> str:
        """Whose tensors the results will be: "torch", "numpy" or "dlpack"."""
        library = "dlpack"
        for leaf in leaves:
            for value in leaf.arrays if type(leaf) is SparseArrays else (leaf,):
                if arrays.is_torch(value):
                    return "torch"
                if arrays.is_numpy(value):
                    library = "numpy"
        return library

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        """Native tensors, and torch's as they are."""
        inputs: list[Any] = [None] * self._count
        for (subject, argument), leaf in zip(self._arguments, leaves, strict=True):
            kind = argument["kind"]
            if kind == "tensor":
                inputs[argument["input"]] = _dense(subject, leaf)
            elif kind == "int":
                inputs[argument["input"]] = _integer(subject, leaf)
            elif kind == "sparse":
                parts = _sparse(subject, argument, leaf)
                inputs[argument["input"] : argument["input"] + len(parts)] = parts
            else:
                constants.check(argument["name"], argument["value"], leaf)
        return inputs

    def results(self, outputs: Sequence[Tensor], leaves: Sequence[Any], library: str) -> Any:
        return self._build([_result(result, outputs, leaves, library) for result in self._results])


def _dense(subject: str, value: Any) -> Any:
    if not arrays.is_torch(value):
        return arrays.native(subject, value)
    arrays.torch_tensors().check_argument(subject, value)
    return value


def _integer(subject: str, value: Any) -> Tensor:
    if type(value) is not int or not -(2**63) <= value < 2**63:
        found = "a larger one" if type(value) is int else f"a {type(value).__name__}"
        raise Error(f"{subject} must be an int of at most 64 bits, but got {found}")
    return arrays.integers([value], ())


def _array_count(layout: str) -> int:
    return 2 if layout == "coo" else 3


def _sparse(subject: str, argument: Mapping[str, Any], value: Any) -> list[Any]:
    if arrays.is_torch(value):
        value = arrays.torch_tensors().sparse_arrays(subject, value)
    layout, shape = argument["layout"], argument["shape"]
    if type(value) is not SparseArrays:
        raise Error(
            f"{subject} must be a sparse torch tensor or a ferrule.SparseArrays, "
            f"but got a {type(value).__name__}"
        )
    if value.layout != layout:
        raise Error(f"{subject} must have layout {layout}, as in the example, not {value.layout}")
    if len(value.arrays) != (count := _array_count(layout)):
        raise Error(f"{subject} must have {count} arrays, but has {len(value.arrays)}")
    if shape is not None and [*value.shape] != shape:
        raise Error(f"{subject} must have shape {shape}, but got {[*value.shape]}")
    if layout == "coo" and argument["coalesced"] and not value.coalesced:
        raise Error(f"{subject} must be coalesced, as in the example; call coalesce() first")
    if value.coalesced and not argument["takes_coalesced"]:
        raise Error(f"{subject} must not be coalesced: the example was not, and the model can tell")
    parts = [_dense(subject, array) for array in value.arrays]
    return (
        parts if shape is not None else [*parts, arrays.integers(value.shape, [len(value.shape)])]
    )


def _result(
    result: Mapping[str, Any], outputs: Sequence[Tensor], leaves: Sequence[Any], library: str
) -> Any:
    kind = result["kind"]
    if kind == "tensor":
        return _converted(outputs[result["output"]], library)
    if kind == "sparse":
        return _sparse_result(result, outputs[result["output"] :], library)
    if kind == "argument":
        return leaves[result["leaf"]]
    if kind == "constant":
        return constants.decode(result["value"])
    return _NUMBERS[kind](*arrays.numbers(outputs[result["output"]]))


def _converted(tensor: Tensor, library: str) -> Any:
    if library == "torch":
        return arrays.torch_tensors().dense(tensor)
    return arrays.to_numpy(tensor) if library == "numpy" else tensor


def _sparse_result(result: Mapping[str, Any], outputs: Sequence[Tensor], library: str) -> Any:
    layout = result["layout"]
    *parts, shape = outputs[: _array_count(layout) + 1]
    # Torch calls a new tensor coalesced if it has fewer than two entries.
    coalesced = layout != "coo" or bool(result["coalesced"]) or parts[0].shape[1] < 2
    converted = tuple(_converted(part, library) for part in parts)
    value = SparseArrays(layout, tuple(arrays.numbers(shape)), converted, coalesced)
    return arrays.torch_tensors().sparse(value) if library == "torch" else value
