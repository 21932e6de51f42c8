"""Torch's tensors and streams on GPUs. It imports nothing of tracing, so loaded models use it."""

from collections.abc import Callable

import torch


def export(tensor: torch.Tensor) -> object:
    """`__dlpack__` refuses a tensor that is not on the current GPU, and may wait for its stream."""
    return tensor.__dlpack__() if tensor.is_cpu else torch.utils.dlpack.to_dlpack(tensor)


def stream_of(device: Callable[[], torch.device]) -> Callable[[], int]:
    """Gives the handle of the device's current CUDA stream, or 0 until torch uses CUDA."""
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)

    def current() -> int:
        if not torch.cuda.is_initialized():
            return 0
        index = device().index
        return int(raw(index) if raw is not None else torch.cuda.current_stream(index).cuda_stream)

    return current
