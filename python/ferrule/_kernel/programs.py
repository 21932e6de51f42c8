"""The programs of one kernel, for each combination of dtypes, ranks and Python values."""

import dataclasses
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ferrule import _tree
from ferrule._capture import Model
from ferrule._contract import Contract, Dim, Dims
from ferrule._errors import Cause, Error, UnsupportedError, refusal
from ferrule._kernel.effects import HIDDEN_WRITE
from ferrule._sparse.form import is_sparse
from ferrule._specializer import VARIANT_LIMIT, Specializer
from ferrule._weights import flaw

_Tensor = torch.Tensor


class Programs:
    def __init__(self, model: Model, names: Sequence[str], examples: Sequence[Any]) -> None:
        self._model = model
        self._names = names
        self._specializers: dict[Hashable, Specializer] = {}
        # A float is passed in a tensor, unless the function turns out to need its value.
        self._floats_vary = True
        self.is_random = bool(self._add(examples).variants[0].streams)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        try:
            specializer = self._specializers.get(self._key(leaves))
            if specializer is not None:
                return specializer(self._carried(leaves, specializer.contract))
        except UnsupportedError as error:
            if not self._varying_floats(leaves):  # else these sizes may only need their values
                raise self._reworded(error, leaves) from None
        specializer = self._add(leaves)
        try:
            return specializer(self._carried(leaves, specializer.contract))
        except UnsupportedError as error:
            raise self._reworded(error, leaves) from None

    def _varying_floats(self, leaves: Sequence[Any]) -> list[int]:
        return [i for i, leaf in enumerate(leaves) if type(leaf) is float and self._floats_vary]

    def _key(self, leaves: Sequence[Any]) -> Hashable:
        key: list[object] = []
        for name, leaf in zip(self._names, leaves, strict=True):
            kind = type(leaf)
            if isinstance(leaf, _Tensor):
                if kind is not _Tensor or leaf.layout != torch.strided:
                    _check_tensor(name, leaf)
                key.append((leaf.dtype, leaf.dim()))
            elif kind is int or (kind is float and self._floats_vary):
                key.append(kind)
            elif _tree.is_simple(leaf):
                key.append(repr(leaf))
            else:
                raise Error(f"argument '{name}' is a {kind.__name__}, not a tensor or plain value")
        return tuple(key)

    def _add(self, leaves: Sequence[Any]) -> Specializer:
        key = self._key(leaves)
        floats = self._varying_floats(leaves)
        try:
            specializer = self._compile(leaves, floats)
        except UnsupportedError as error:
            if not floats:
                raise self._reworded(error, leaves) from None
            try:
                specializer = self._compile(leaves, [])
            except UnsupportedError as error:
                raise self._reworded(error, leaves) from None
            self._floats_vary = False
            key = self._key(leaves)
        # Replaced whole, since other threads may be reading it.
        kept = list(self._specializers.items())[1 - VARIANT_LIMIT :]
        self._specializers = dict([*kept, (key, specializer)])
        return specializer

    def _compile(self, leaves: Sequence[Any], floats: Sequence[int]) -> Specializer:
        model = self._model

        def function(given: Sequence[Any]) -> Any:
            return model.function([x.item() if i in floats else x for i, x in enumerate(given)])

        examples = [_carry(leaf) if i in floats else leaf for i, leaf in enumerate(leaves)]
        for name, leaf in zip(self._names, examples, strict=True):
            if isinstance(leaf, _Tensor):
                _check_tensor(name, leaf)
        contract = Contract(self._names, examples, list(map(_dims, self._names, examples)))
        # Whether a call compiles or finds its program must not decide its precision.
        with torch.autocast("cpu", enabled=False):
            specializer = Specializer(
                dataclasses.replace(model, function=function), contract, False
            )
        specializer.compile(examples)
        if model.weights.written():
            raise refusal([Cause(reason=HIDDEN_WRITE)])
        return specializer

    def _reworded(self, error: UnsupportedError, leaves: Sequence[Any]) -> UnsupportedError:
        """Gives the sizes, which capture knows as symbols, and no advice to pass `fallback`."""
        pairs = zip(self._names, leaves, strict=True)
        shapes = [f"{name} {[*leaf.shape]}" for name, leaf in pairs if isinstance(leaf, _Tensor)]
        lines = [f"The call's shapes are {', '.join(shapes)}."] if shapes else []
        if all(cause.reason == "no lowering" for cause in error._causes):
            lines.append("Define such operators with ferrule.register_lowering.")
        return refusal(error._causes, "\n".join(lines))

    @staticmethod
    def _carried(leaves: Sequence[Any], contract: Contract) -> Sequence[Any]:
        return [
            _carry(leaf) if type(leaf) is float and contract.is_tensor(index) else leaf
            for index, leaf in enumerate(leaves)
        ]


def _carry(number: float) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def _dims(name: str, leaf: Any) -> Dims:
    if isinstance(leaf, _Tensor):
        return tuple(Dim(f"{name}.shape[{axis}]") for axis in range(leaf.dim()))
    return (Dim(name, low=-sys.maxsize - 1),) if type(leaf) is int else ()


def _check_tensor(name: str, tensor: torch.Tensor) -> None:
    if (problem := flaw(tensor)) is not None:
        raise Error(f"argument '{name}' {problem}")
    if is_sparse(tensor):
        raise Error(f"argument '{name}' is sparse; compile the function with ferrule.optimize")
