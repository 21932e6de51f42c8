"""CLBlast's SGEMM, on operands that stay on an OpenCL device."""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

import torch

ALL_DEVICES, DEVICE_NAME = 0xFFFFFFFF, 0x102B
COPY_HOST_MEMORY = 1 << 5
ROW_MAJOR, AS_IT_IS = 101, 111


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"OpenCL status {status}")


class Blas:
    def __init__(self, device_name: str) -> None:
        self._cl, self._blas = ctypes.CDLL("libOpenCL.so.1"), ctypes.CDLL("libclblast.so.1")
        device = next(device for device, name in self._devices() if name == device_name)
        self._context = self._create("Context", None, 1, byref(device), None, None)
        self._queue = self._create("CommandQueue", self._context, device, c_uint64(0))

    def product(
        self, a: torch.Tensor, b: torch.Tensor
    ) -> tuple[Callable[[], None], Callable[[], torch.Tensor]]:
        """A function that multiplies and waits, and one that fetches the result."""
        (m, k), n = map(c_size_t, a.shape), c_size_t(b.shape[1])
        result = torch.zeros(m.value, n.value)
        left, right, out = map(self._buffer, (a, b, result))
        zero = c_size_t(0)
        operands = (c_float(1), left, zero, k, right, zero, n, c_float(0), out, zero, n)
        arguments = (ROW_MAJOR, AS_IT_IS, AS_IT_IS, m, n, k, *operands, byref(self._queue), None)

        def multiply() -> None:
            _check(self._blas.CLBlastSgemm(*arguments))
            _check(self._cl.clFinish(self._queue))

        def fetch() -> torch.Tensor:
            place = c_size_t(result.nbytes), c_void_p(result.data_ptr())
            _check(self._cl.clEnqueueReadBuffer(self._queue, out, 1, zero, *place, 0, None, None))
            return result

        return multiply, fetch

    def _devices(self) -> Iterator[tuple[c_void_p, str]]:
        platforms, devices, count = (c_void_p * 16)(), (c_void_p * 16)(), c_uint()
        _check(self._cl.clGetPlatformIDs(16, platforms, byref(count)))
        for platform in map(c_void_p, platforms[: count.value]):
            if self._cl.clGetDeviceIDs(platform, c_uint64(ALL_DEVICES), 16, devices, byref(count)):
                continue
            for device in map(c_void_p, devices[: count.value]):
                name = ctypes.create_string_buffer(1024)
                _check(self._cl.clGetDeviceInfo(device, DEVICE_NAME, c_size_t(1024), name, None))
                yield device, name.value.decode()

    def _create(self, kind: str, *arguments: object) -> c_void_p:
        function, status = getattr(self._cl, f"clCreate{kind}"), c_int()
        function.restype = c_void_p
        handle = c_void_p(function(*arguments, byref(status)))
        _check(status.value)
        return handle

    def _buffer(self, tensor: torch.Tensor) -> c_void_p:
        contents = c_size_t(tensor.nbytes), c_void_p(tensor.data_ptr())
        return self._create("Buffer", self._context, c_uint64(COPY_HOST_MEMORY), *contents)
