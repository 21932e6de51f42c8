"""The results of operators that old versions can infer only at fixed sizes, or only with data.

torch gives the dtypes and layouts, and makes its checks, at the example's sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule import _compat
from ferrule._compat import Operator, Size
from ferrule._layouts import Layout
from ferrule._trace import arguments_by_name, find, substitute

Sizes = Callable[[dict[str, Any]], list[Size] | None]  # None if they are the example's


def _transform(given: dict[str, Any]) -> list[Size]:
    sizes, last = list(given["self"].shape), given["dim"][-1]
    if "last_dim_size" in given:
        sizes[last] = given["last_dim_size"]
    elif given.get("onesided"):
        sizes[last] = sizes[last] // 2 + 1
    return sizes


def _quantiles(given: dict[str, Any]) -> list[Size]:
    tensor, dim, kept = given["self"], given["dim"], [1] * given["keepdim"]
    sizes = kept * tensor.dim()
    if dim is not None and tensor.dim():
        axis = dim % tensor.dim()
        sizes = [*tensor.shape[:axis], *kept, *tensor.shape[axis + 1 :]]
    return [*getattr(given["q"], "shape", ()), *sizes]


def _histogram(given: dict[str, Any]) -> None:
    """Converting a size adds the guard."""
    for edges in find(torch.Tensor, [given["bins"]]):
        int(edges.numel())


def _histogram_of_points(given: dict[str, Any]) -> None:
    int(given["self"].size(-1))
    _histogram(given)


_SIZES: dict[str, Sizes] = {
    **dict.fromkeys(("_fft_r2c", "_fft_c2r", "_fft_c2c"), _transform),
    **dict.fromkeys(("quantile", "nanquantile"), _quantiles),
    "histogram": _histogram,
    **dict.fromkeys(
        ("_histogramdd_bin_edges", "_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors"),
        _histogram_of_points,
    ),
}


def infer(
    fakes: _compat.Fakes, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """What torch's shape function gives, or would give in a later version."""
    sizes_of = _SIZES.get(_compat.aten_name(operator))
    try:
        return fakes.run(operator, args, kwargs)
    except RuntimeError:
        if sizes_of is None or _compat.is_mutating(operator):
            raise

    def at_hints(tensor: torch.Tensor) -> torch.Tensor:
        if sizes_of is _quantiles:  # only on this device does it leave `q` unread
            return torch.empty_strided(*Layout.of(tensor), dtype=tensor.dtype, device="meta")
        return fakes.tensor(tensor.dtype, *Layout.of(tensor))

    with _compat.without_modes():
        tensors = substitute(torch.Tensor, at_hints, args, kwargs)
        args_now, kwargs_now = substitute(torch.SymInt, _compat.hint, *tensors)
        example = operator(*args_now, **kwargs_now)
    sizes = sizes_of(arguments_by_name(operator, args, kwargs))
    if sizes is None:
        return example
    return fakes.tensor(example.dtype, sizes, Layout.of(example).strides_at(sizes))
