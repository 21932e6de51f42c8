"""One call of an operator, as a function of its tensors, its carried numbers and its sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule import _compat_backend
from ferrule._device.numbers import Number
from ferrule._trace import find

# They shape the kernel, and seldom change.
_FIXED = {"stride", "padding", "dilation", "output_padding", "groups", "kernel_size"}
_MAY_BE_ON_CPU = {"indices", "lengths", "input_lengths", "target_lengths", "batch_sizes"}
# A schedule suits the sizes of its first call. One for a small sum leaves a GPU idle on a huge one.
_LARGE = 2**20


class _Size:
    """Stands in the arguments for an integer that may vary."""

    def __repr__(self) -> str:
        return "size"


class Call:
    def __init__(
        self, operator: Any, function: Any, values: Sequence[Any], keywords: Sequence[str]
    ) -> None:
        """`values` holds the positional arguments and then those that `keywords` names."""
        self._operator, self._function, self._keywords = operator, function, keywords
        parameters = _compat_backend.parameters(operator)
        self._names = [*list(parameters)[: len(values) - len(keywords)], *keywords]
        self.sizes: list[int] = []

        def mark(value: Any) -> Any:
            if type(value) is int:
                self.sizes.append(value)
            return _Size() if type(value) is int else value

        self._values = [
            _map(mark, value) if "SymInt" in parameters[name] and name not in _FIXED else value
            for name, value in zip(self._names, values, strict=True)
        ]

    def description(self) -> str:
        """Equal for calls that one program could serve, in any process."""

        def kind(value: Any) -> Any:
            return (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else value

        arguments = list(zip(self._names, _map(kind, self._values), strict=True))
        is_large = torch.Tag.pointwise not in self._operator.tags and any(
            tensor.numel() >= _LARGE for tensor in find(torch.Tensor, self._values)
        )
        return f"{self._operator} {torch.get_default_dtype()} {is_large} {arguments!r}"

    def check_devices(self) -> None:
        """As on any GPU, only a tensor of rank 0 or an index may stay on the CPU."""
        for name, value in zip(self._names, self._values, strict=True):
            for tensor in value if isinstance(value, list) else [value]:
                is_foreign = isinstance(tensor, torch.Tensor) and not _compat_backend.is_ours(
                    tensor
                )
                if is_foreign and not (
                    tensor.is_cpu and (not tensor.dim() or name in _MAY_BE_ON_CPU)
                ):
                    raise RuntimeError(
                        f"Expected all tensors to be on the same device, but '{name}' of "
                        f"{self._operator} is on {tensor.device} and others are on ferrule:0"
                    )

    def function(self, leaves: Sequence[Any]) -> Any:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        first_size = len(leaves) - len(self.sizes)
        words, sizes = list(leaves[len(tensors) : first_size]), list(leaves[first_size:])

        def fill(value: Any) -> Any:
            if isinstance(value, Number):
                return value.tensor(words)
            if isinstance(value, torch.Tensor):
                return tensors.pop(0)
            return sizes.pop(0) if isinstance(value, _Size) else value

        values = _map(fill, self._values)
        count = len(values) - len(self._keywords)
        return self._function(
            *values[:count], **dict(zip(self._keywords, values[count:], strict=True))
        )


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    is_list = type(value) in (list, tuple)
    return [_map(function, item) for item in value] if is_list else function(value)
