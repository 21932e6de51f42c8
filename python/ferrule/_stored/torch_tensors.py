"""What a loaded model needs of torch. It is imported only once a torch tensor has been seen."""

import functools
import os
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from ferrule import _compat_devices, _compat_observers, _native
from ferrule._errors import Error
from ferrule._sparse.form import LAYOUTS, arrays_of, malformed
from ferrule._stored.arrays import SparseArrays, seen_as

_LAYOUTS = {str(layout).removeprefix("torch.sparse_"): layout for layout in LAYOUTS}
_LAYOUT_NAMES = {layout: name for name, layout in _LAYOUTS.items()}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().resolve_neg()


def _no_allocator(dtype: str) -> NoReturn:
    raise AssertionError("a runner allocates its own results")


@functools.cache
def _default_gpu() -> torch.device:
    return torch.device(_native.device("cuda", -1)[0].partition(" ")[0])


# Not the hosts of compiled modules, whose import brings in all of torch's tracing.
_new_host = functools.partial(
    _native.Host,
    allocator=_no_allocator,
    export=lambda tensor: _compat_devices.export(_resolved(tensor)),
    is_lazy=torch.Tensor.is_neg,
    is_conjugate=torch.Tensor.is_conj,
    thread_library=os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.so"),
    offset=torch.Tensor.storage_offset,
)
HOST, CUDA_HOST = _new_host(), _new_host(stream=_compat_devices.stream_of(_default_gpu))
threads = torch.get_num_threads


def check_argument(subject: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in _PLAIN:
        _check_subclass(subject, tensor)
    _compat_observers.refuse("a loaded model", (tensor,))
    if tensor.requires_grad and torch.is_grad_enabled():
        raise Error(
            f"{subject} requires grad, but a loaded model computes no gradients; "
            "detach it, or call the model under torch.no_grad()"
        )


def exportable(subject: str, tensor: torch.Tensor) -> torch.Tensor:
    """A weight's values, for reading."""
    _check_subclass(subject, tensor)
    if not tensor.is_cpu:
        raise Error(f"{subject} is on device {tensor.device}, and only cpu is supported")
    if tensor.layout is torch.strided and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise Error(f"{subject} has no data, since its storage was freed")
    return _resolved(tensor)


def _check_subclass(subject: str, tensor: torch.Tensor) -> None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Error(f"{subject} is a {type(tensor).__name__}, whose memory may not hold its values")


def sparse_arrays(subject: str, tensor: torch.Tensor) -> SparseArrays:
    check_argument(subject, tensor)
    if tensor.layout not in _LAYOUT_NAMES:
        return SparseArrays(str(tensor.layout).removeprefix("torch."), tensor.shape, ())
    if problem := malformed(tensor):
        raise Error(f"{subject} {problem}")
    coalesced = tensor.layout is not torch.sparse_coo or tensor.is_coalesced()
    return SparseArrays(_LAYOUT_NAMES[tensor.layout], tensor.shape, arrays_of(tensor), coalesced)


def dense(tensor: _native.Tensor) -> torch.Tensor:
    if not tensor.dtype.startswith("float8"):
        return torch.from_dlpack(tensor.__dlpack__())
    # Not every torch takes these through DLPack.
    if (dtype := getattr(torch, tensor.dtype, None)) is None:
        raise Error(f"torch {torch.__version__} has no {tensor.dtype}, which needs torch 2.7")
    return dense(seen_as(tensor, "uint8", tensor.readonly)).view(dtype)


def sparse(parts: SparseArrays) -> torch.Tensor:
    options: dict[str, Any] = {"size": parts.shape, "check_invariants": False}
    options["device"] = parts.arrays[-1].device
    if parts.layout == "coo":
        return torch.sparse_coo_tensor(*parts.arrays, is_coalesced=parts.coalesced, **options)
    return torch.sparse_compressed_tensor(*parts.arrays, layout=_LAYOUTS[parts.layout], **options)


def mark_written(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor):
            torch.autograd.graph.increment_version(tensor)
