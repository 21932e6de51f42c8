"""Runs a function of CPU tensors in eager on the torch device, and brings back all that it did."""

import warnings

import torch
from torch.utils._pytree import tree_map_only

import ferrule
from ferrule._errors import Cause, refusal

# The device's own, and one that torch sets for every GPU.
_LIMITS = ("which the device lacks", "tensor_indices_or_sections to be on cpu")


class OnDevice:
    def __init__(self, function):
        ferrule.enable_device()
        self._function = function

    def __call__(self, *tensors):
        if any(x.layout != torch.strided for x in tensors):
            raise refusal([Cause(reason="the device has no sparse tensors")])
        homes = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}
        copies = {key: _bytes(home).to("ferrule").untyped_storage() for key, home in homes.items()}
        moved = [_like(x, copies[x.untyped_storage().data_ptr()]) for x in tensors]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "ferrule: .* runs on the CPU")
            try:
                result = self._function(*moved)
            except UserWarning as warning:
                raise refusal([Cause(reason=str(warning))]) from None
            except RuntimeError as error:
                if not any(limit in str(error) for limit in _LIMITS):
                    raise
                raise refusal([Cause(reason=str(error))]) from None
        if isinstance(result, torch.Size):
            return result
        origins = {copies[key].data_ptr(): home for key, home in homes.items() if home.nbytes()}
        for key, home in homes.items():
            _bytes(home.resize_(copies[key].nbytes())).copy_(_bytes(copies[key]))
        for tensor, copy in zip(tensors, moved, strict=True):
            if copy._version > 1:
                home = origins.get(copy.untyped_storage().data_ptr(), tensor.untyped_storage())
                tensor.set_(home, copy.storage_offset(), copy.shape, copy.stride())

        def back(x):
            for tensor, copy in zip(tensors, moved, strict=True):
                if x is copy:
                    return tensor
            home = origins.get(x.untyped_storage().data_ptr()) if x.numel() else None
            return _like(x, x.untyped_storage().cpu() if home is None else home)

        return tree_map_only(torch.Tensor, back, result)


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _like(tensor, storage):
    other = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    other.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(other, tensor.is_conj())
    torch._C._set_neg(other, tensor.is_neg())
    return other
