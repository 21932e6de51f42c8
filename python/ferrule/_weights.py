"""The tensors that a model holds, as opposed to those that it is called with."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ferrule import _compat, _placeholders
from ferrule._errors import Cause, refusal
from ferrule._sparse.form import Form, array_names, arrays_of, build, is_sparse, malformed
from ferrule._target import API_OF


@dataclass(eq=False)
class Weight:
    name: str
    tensor: torch.Tensor  # a placeholder while the weight is absent or dropped
    storage: Hashable  # of the original
    same_layout: bool  # as the original, so that `as_strided` means the same on both
    live: bool  # passed at each call, rather than bound once and packed
    written: bool = False
    extent: tuple[int, int] = (0, 0)  # the bytes of that storage
    absent: torch.Tensor | None = None  # the meta or fake tensor, until there is a value
    in_sparse: bool = False  # a sparse tensor holds its memory
    recover: Callable[[torch.Tensor], None] | None = None  # fills a tensor from the packings

    @property
    def is_literal(self) -> bool:
        return self.storage == self.name

    def value(self) -> torch.Tensor:
        """The contents, which the caller must not change."""
        tensor, recover = self.tensor.detach(), self.recover
        if recover is not None:
            tensor = self.empty()
            recover(tensor)
        return tensor

    def copy(self) -> torch.Tensor:
        return self.value() if self.recover else self.empty().copy_(self.tensor)

    def empty(self) -> torch.Tensor:
        own = self.tensor
        with torch.inference_mode(False):
            return torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device="cpu")

    def become(self, tensor: torch.Tensor) -> None:
        """The model's copy sees the change. Programs that bound the old memory keep it."""
        with torch.inference_mode(False):
            if self.in_sparse:
                self.tensor.copy_(tensor)
            else:
                self.tensor.data = tensor
        self.recover = self.absent = None

    def move(self, device: torch.device) -> None:
        """A snapshot is taken to main memory. What PyTorch or a call writes belongs on the GPU."""
        if self.tensor.device != device and not (self.in_sparse or self.absent is not None):
            with _compat.without_modes(), torch.inference_mode(False):
                self.become(self.value().to(device))

    def can_be_dropped(self) -> bool:
        return not (self.live or self.in_sparse or self.recover)

    def drop(self, recover: Callable[[torch.Tensor], None]) -> None:
        self.become(_placeholders.like(self.tensor))
        self.recover = recover

    def restore(self) -> None:
        if self.recover is not None:
            self.become(self.value())

    def overlaps(self, other: "Weight") -> bool:
        (start, end), (other_start, other_end) = self.extent, other.extent
        return self.storage == other.storage and start < other_end and other_start < end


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
    if not tensor.is_cpu and tensor.device.type not in API_OF:
        return f"is on device {tensor.device}, and only {', '.join(API_OF)} are supported"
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
        self.from_meta = False  # whether the model was on the meta device
        self.keys: dict[str, Weight | SparseWeight] = {}  # of the model's state dict

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._by_name.values())

    def __getitem__(self, name: str) -> Weight:
        return self._by_name[name]

    def find(self, tensor: torch.Tensor) -> Weight | SparseWeight | None:
        found = self._by_tensor.get(tensor) or self._sparse_by_tensor.get(tensor)
        if found is None and tensor.layout is torch.strided and not flaw(tensor):
            found = self._by_view.get(_view(tensor))
        return found  # type: ignore[no-any-return]

    def supplied(self) -> set[Weight]:
        """Those that the model's state dict has values for."""
        found = self.keys.values()
        return {x for w in found for x in (w.arrays if isinstance(w, SparseWeight) else [w])}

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
            view = _view(tensor)
            if view not in self._by_view:
                self._by_view[view] = self.add(self._new(tensor, self._unused(name)))
            weight = self._by_tensor[tensor] = self._by_view[view]
        return weight

    def meet(self, tensor: torch.Tensor) -> Weight:
        """For a tensor that a capture meets. `as_subclass` makes such aliases of weights."""
        if self._live or tensor in self._by_tensor:
            return self.hold(tensor)
        storage = _compat.storage_identity(tensor)
        owner = next((w for w in self if _compat.storage_identity(w.tensor) == storage), None)
        if owner is None:
            return self.hold(tensor)
        if _view(tensor) == _view(owner.tensor):
            return owner
        if owner.recover or owner.absent is not None:
            raise refusal([Cause(reason=f"it views '{owner.name}' where tracing cannot see it")])
        weight = self.hold(tensor)
        weight.storage, weight.extent = owner.storage, owner.extent
        return weight

    def hold_sparse(self, tensor: torch.Tensor, name: str = "tensor") -> SparseWeight:
        """Each array is a weight, so tensors with one pattern share its index arrays."""
        weight: SparseWeight | None = self._sparse_by_tensor.get(tensor)
        if weight is None:
            with torch.inference_mode(False), torch.no_grad():
                named = zip(arrays_of(tensor), array_names(name, tensor.layout), strict=True)
                arrays = [self.hold(array, label) for array, label in named]
                for array in arrays:
                    array.restore()
                    array.in_sparse = True
                kept = tensor
                if not self._live:
                    copy = build(Form.of(tensor), tensor.shape, [array.tensor for array in arrays])
                    kept = _of_same_kind(copy, tensor)
            weight = SparseWeight(name, kept, arrays)
            self._sparse_by_tensor[tensor] = self.add_sparse(weight)
        return weight

    def snapshot(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """What stands for the tensor from now on. A faulty one is reported if it is used."""
        if _placeholders.has_no_data(tensor):
            self.from_meta |= tensor.is_meta
            return self.hold(tensor, name).tensor
        if flaw(tensor) or (is_sparse(tensor) and malformed(tensor)):
            return tensor
        return (self.hold_sparse if is_sparse(tensor) else self.hold)(tensor, name).tensor

    def literal(self, tensor: torch.Tensor) -> Weight:
        """A constant of the model's code. It is named by content, so captures share it."""
        kept = _copy(tensor.contiguous())
        digest = hashlib.sha256(f"{kept.dtype}{kept.shape}".encode())
        digest.update(_compat.tensor_bytes(kept))
        name = f"constant {digest.hexdigest()[:32]}"
        return self._by_name.get(name) or self.add(Weight(name, kept, name, True, live=False))

    def add(self, weight: Weight) -> Weight:
        self._by_name[weight.name] = self._by_tensor[weight.tensor] = weight
        return weight

    def replace(self, weight: Weight, tensor: torch.Tensor) -> None:
        """Gives it a copy of a tensor of any shape. No program may be using the weight."""
        del self._by_tensor[weight.tensor]
        weight.tensor = _copy(tensor)
        self.add(weight)

    def add_sparse(self, weight: SparseWeight) -> SparseWeight:
        self._sparse_by_tensor[weight.tensor] = weight
        self.sparse.append(weight)
        return weight

    def duplicate(self) -> "Weights":
        """Copies, for which this one's tensors are originals."""
        other = Weights(self._live)
        other.from_meta = self.from_meta
        twins: dict[Any, Any] = {}
        for weight in self:
            values = (
                _placeholders.like(weight.tensor) if weight.absent is not None else weight.copy()
            )
            kept = _of_same_kind(values, weight.tensor)
            twins[weight] = other.add(dataclasses.replace(weight, tensor=kept, recover=None))
        for sparse in self.sparse:
            arrays = [twins[array] for array in sparse.arrays]
            copy = build(Form.of(sparse.tensor), sparse.tensor.shape, [x.tensor for x in arrays])
            twin = SparseWeight(sparse.name, _of_same_kind(copy, sparse.tensor), arrays)
            twins[sparse] = other.add_sparse(twin)
        tables: Sequence[tuple[Any, Any]] = (
            (self._by_tensor, other._by_tensor),
            (self._by_view, other._by_view),
            (self._sparse_by_tensor, other._sparse_by_tensor),
            (self.keys, other.keys),
        )
        for own, theirs in tables:
            for key, weight in list(own.items()):
                theirs[key] = twins[weight]
        return other

    def _new(self, tensor: torch.Tensor, name: str) -> Weight:
        absent = tensor if _placeholders.has_no_data(tensor) else None
        if absent is not None:
            dense = torch.empty_like(_on_meta(tensor))
            kept = _of_same_kind(_placeholders.like(dense), tensor)
        else:
            kept = tensor if self._live else _copy(tensor)
        offset, strides = int(tensor.storage_offset()), tensor.stride()
        same_layout = (offset, strides) == (kept.storage_offset(), kept.stride())
        end = offset + _placeholders.span(tensor.shape, strides)
        extent = offset * tensor.itemsize, end * tensor.itemsize
        storage = _compat.storage_identity(tensor)
        return Weight(name, kept, storage, same_layout, self._live, extent=extent, absent=absent)

    def _unused(self, name: str) -> str:
        return f"{name} {len(self._by_name)}" if name in self._by_name else name


def _view(tensor: torch.Tensor) -> Hashable:
    layout = (tensor.storage_offset(), tensor.stride(), tensor.shape, tensor.dtype)
    return _compat.storage_identity(tensor), layout, tensor.is_neg(), tensor.is_conj()


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        return _of_same_kind(tensor.detach().clone().cpu(), tensor)


def _of_same_kind(copy: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(original, torch.nn.Parameter)
    return torch.nn.Parameter(copy, requires_grad=False) if is_parameter else copy
