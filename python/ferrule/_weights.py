"""The tensors that a model holds, as opposed to those that it is called with."""

import hashlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ferrule import _compat
from ferrule._sparse.form import Form, array_names, arrays_of, build, is_sparse, malformed


@dataclass(eq=False)
class Weight:
    name: str
    tensor: torch.Tensor
    storage: Hashable  # of the original
    same_layout: bool  # as the original, so that `as_strided` means the same on both
    live: bool  # passed at each call, rather than bound once and packed
    written: bool = False


@dataclass(eq=False)
class SparseWeight:
    name: str
    tensor: torch.Tensor  # in the memory of its arrays
    arrays: list[Weight]


def flaw(tensor: torch.Tensor) -> str | None:
    """Why a program cannot read this tensor, if it cannot."""
    if tensor.is_nested:
        return "is a nested tensor, which is not supported"
    if is_sparse(tensor):
        if tensor.is_complex():
            return "is a complex sparse tensor, which is not supported"
    elif tensor.layout != torch.strided:
        return f"has layout {tensor.layout}, which is not supported"
    if not tensor.is_cpu:
        return f"is on device {tensor.device}, and only cpu is supported"
    if tensor.is_quantized:
        return "is quantized, which is not supported"
    if _compat.has_own_semantics(tensor):
        return f"is a {type(tensor).__name__}, and subclasses of Tensor are not supported"
    return None


class Weights:
    """Names each held tensor and, unless `live`, copies it when it is first seen."""

    def __init__(self, live: bool) -> None:
        self._live = live
        self._by_name: dict[str, Weight] = {}
        self._by_tensor = WeakIdKeyDictionary()
        self._by_view: dict[Hashable, Weight] = {}
        self._sparse_by_tensor = WeakIdKeyDictionary()
        self.sparse: list[SparseWeight] = []

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._by_name.values())

    def written(self) -> list[Weight]:
        return [weight for weight in self._by_name.values() if weight.written]

    def state(self) -> dict[str, torch.Tensor]:
        """The model's tensors that calls write to, by name."""
        arrays = {array for weight in self.sparse for array in weight.arrays}
        dense = {w.name: w.tensor for w in self.written() if w not in arrays}
        return dense | {w.name: w.tensor for w in self.sparse if any(a.written for a in w.arrays)}

    def dtypes(self) -> set[torch.dtype]:
        return {weight.tensor.dtype for weight in self._by_name.values()}

    def shares_memory(self, weight: Weight) -> bool:
        others = (other for other in self._by_name.values() if other is not weight)
        return any(other.storage == weight.storage for other in others)

    def hold(self, tensor: torch.Tensor, name: str = "tensor") -> Weight:
        """Tied tensors, which are the same view of the same memory, give the same weight."""
        weight: Weight | None = self._by_tensor.get(tensor)
        if weight is None:
            storage = _compat.storage_identity(tensor)
            layout = (tensor.storage_offset(), tensor.stride())
            view = (storage, layout, tensor.shape, tensor.dtype, tensor.is_neg(), tensor.is_conj())
            if view not in self._by_view:
                kept = tensor if self._live else _copy(tensor)
                same_layout = layout == (kept.storage_offset(), kept.stride())
                self._by_view[view] = self._add(
                    Weight(self._unused(name), kept, storage, same_layout, self._live)
                )
            weight = self._by_tensor[tensor] = self._by_view[view]
        return weight

    def hold_sparse(self, tensor: torch.Tensor, name: str = "tensor") -> SparseWeight:
        """Each array is a weight, so tensors with one pattern share its index arrays."""
        weight: SparseWeight | None = self._sparse_by_tensor.get(tensor)
        if weight is None:
            with torch.inference_mode(False), torch.no_grad():
                named = zip(arrays_of(tensor), array_names(name, tensor.layout), strict=True)
                arrays = [self.hold(array, label) for array, label in named]
                kept = tensor
                if not self._live:
                    copy = build(Form.of(tensor), tensor.shape, [array.tensor for array in arrays])
                    kept = _of_same_kind(copy, tensor)
            weight = SparseWeight(name, kept, arrays)
            self._sparse_by_tensor[tensor] = self._sparse_by_tensor[kept] = weight
            self.sparse.append(weight)
        return weight

    def snapshot(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """What stands for the tensor from now on. A faulty one is reported if it is used."""
        if flaw(tensor) or (is_sparse(tensor) and malformed(tensor)):
            return tensor
        return (self.hold_sparse if is_sparse(tensor) else self.hold)(tensor, name).tensor

    def literal(self, tensor: torch.Tensor) -> Weight:
        """A constant of the model's code. It is named by content, so captures share it."""
        kept = _copy(tensor.contiguous())
        digest = hashlib.sha256(f"{kept.dtype}{kept.shape}".encode())
        digest.update(_compat.tensor_bytes(kept))
        name = f"constant {digest.hexdigest()[:32]}"
        return self._by_name.get(name) or self._add(Weight(name, kept, name, True, live=False))

    def _add(self, weight: Weight) -> Weight:
        self._by_name[weight.name] = self._by_tensor[weight.tensor] = weight
        return weight

    def _unused(self, name: str) -> str:
        return f"{name} {len(self._by_name)}" if name in self._by_name else name


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        return _of_same_kind(tensor.detach().clone(), tensor)


def _of_same_kind(copy: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(original, torch.nn.Parameter)
    return torch.nn.Parameter(copy, requires_grad=False) if is_parameter else copy
