"""What every call must look like: the example's dtypes and values, and which sizes may vary."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ferrule._errors import Error
from ferrule._sparse.form import is_sparse, malformed
from ferrule._weights import flaw


@dataclass(frozen=True)
class Dim:
    """A size that may vary. It is `scale * root + shift`; dims with the same root are tied."""

    root: str
    low: int = 0
    high: int | None = None
    scale: int = 1
    shift: int = 0
    named: bool = False  # the user chose the root's name
    required: bool = False  # it is an error if the model fixes this size

    def __str__(self) -> str:
        if not self.named:
            return "*"
        scaled = self.root if self.scale == 1 else f"{self.scale}*{self.root}"
        return f"{scaled}{self.shift:+}" if self.shift else scaled

    def allows(self, root: Any) -> bool:
        return bool(root >= self.low and (self.high is None or root <= self.high))


# For each axis of a tensor, or for the one value of an integer: a Dim, or None if it is fixed.
Dims = tuple[Dim | None, ...]


def sizes_of(leaf: Any) -> Sequence[Any]:
    if isinstance(leaf, torch.Tensor):
        return () if leaf.is_nested else leaf.shape
    return (leaf,) if type(leaf) in (int, torch.SymInt) else ()


def same_value(a: Any, b: Any) -> bool:
    """Unlike `==`, tells 1 from True and 0.0 from -0.0, and finds NaN equal to NaN."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, float):
        return math.isnan(b) if math.isnan(a) else a.hex() == b.hex()
    return (a == b) is True


class Kind(NamedTuple):
    """What a tensor has in common with the example. A sparse one may have another layout."""

    dtype: torch.dtype
    dense_axes: int | None  # of a sparse tensor

    @staticmethod
    def of(tensor: torch.Tensor) -> "Kind":
        return Kind(tensor.dtype, tensor.dense_dim() if is_sparse(tensor) else None)


class Contract:
    def __init__(self, names: Sequence[str], examples: Sequence[Any], dims: Sequence[Dims]) -> None:
        self.names = names
        self.dims = dims
        self.sizes = [tuple(sizes_of(example)) for example in examples]
        # A tensor's kind, or a value that may not change.
        self._expected = [
            (True, Kind.of(leaf)) if isinstance(leaf, torch.Tensor) else (False, leaf)
            for leaf in examples
        ]

    def parts(self) -> tuple[Any, ...]:
        """Plain data, from which `of_parts` makes the contract again."""
        return tuple(map(tuple, (self.names, self.dims, self.sizes, self._expected)))

    @staticmethod
    def of_parts(parts: Sequence[Any]) -> "Contract":
        contract = Contract((), (), ())
        contract.names, contract.dims, contract.sizes, contract._expected = parts
        return contract

    def expected(self, index: int) -> Any:
        """A tensor's Kind, or the example's value."""
        return self._expected[index][1]

    def is_tensor(self, index: int) -> bool:
        return self._expected[index][0]

    def is_sparse(self, index: int) -> bool:
        return self.is_tensor(index) and self._expected[index][1].dense_axes is not None

    def check(self, leaves: Sequence[Any]) -> None:
        """Raises Error unless the call is one that the user declared."""
        for name, leaf, dims, expected in zip(
            self.names, leaves, self.dims, self._expected, strict=True
        ):
            is_tensor, wanted = expected
            problem = _tensor_problem(leaf, wanted) if is_tensor else _problem(leaf, wanted, dims)
            if problem is not None:
                raise Error(f"argument '{name}' {problem}")
        self.check_sizes([sizes_of(leaf) for leaf in leaves])

    def check_sizes(self, sizes: Sequence[Sequence[Any]]) -> None:
        """Given symbolic sizes, this turns the declared ranges and ties into guards."""
        roots: dict[str, tuple[Any, str]] = {}
        for index, actual in enumerate(sizes):
            if not self.dims[index] and not actual:
                continue
            problem = self._size_problem(index, actual, roots)
            if problem is not None:
                raise Error(
                    f"argument '{self.names[index]}' must have {self.describe(index)}, "
                    f"but got {self._format(index, actual)}{problem}"
                )

    def describe(self, index: int) -> str:
        pairs = zip(self.dims[index], self.sizes[index], strict=True)
        kind = "shape" if self.is_tensor(index) else "value"
        return f"{kind} {self._format(index, [dim or size for dim, size in pairs])}"

    def label(self, index: int, axis: int) -> str:
        name = self.names[index]
        return f"{name}.shape[{axis}]" if self.is_tensor(index) else name

    def resized(self, choose: Callable[[Dim, int], int]) -> list[tuple[int, ...]]:
        """The example's sizes, with each root replaced by `choose(dim, its value)`."""

        def resize(dim: Dim | None, size: int) -> int:
            if dim is None:
                return size
            return dim.scale * choose(dim, (size - dim.shift) // dim.scale) + dim.shift

        return [tuple(map(resize, *pair)) for pair in zip(self.dims, self.sizes, strict=True)]

    def _format(self, index: int, sizes: Sequence[Any]) -> str:
        text = ", ".join(map(str, sizes))
        return f"[{text}]" if self.is_tensor(index) else text

    def _size_problem(
        self, index: int, actual: Sequence[Any], roots: dict[str, tuple[Any, str]]
    ) -> str | None:
        if len(actual) != len(self.dims[index]):
            return ""
        for axis, (dim, size) in enumerate(zip(self.dims[index], actual, strict=True)):
            if dim is None:
                if size != self.sizes[index][axis]:
                    return f"; to let {self.label(index, axis)} vary, pass dynamic_shapes"
                continue
            first = (size - dim.shift) // dim.scale if dim.scale != 1 else size - dim.shift
            root, origin = roots.setdefault(dim.root, (first, self.label(index, axis)))
            if size != dim.scale * root + dim.shift:
                return f", where {origin} makes {dim.root} {root}"
            if not dim.allows(root):
                high = "" if dim.high is None else f" and at most {dim.high}"
                return f"; {dim.root} must be at least {dim.low}{high}"
        return None


def _tensor_problem(leaf: Any, kind: Kind) -> str | None:
    if not isinstance(leaf, torch.Tensor):
        return f"must be a tensor, but got {_brief(leaf)}"
    if (problem := flaw(leaf)) is not None:
        return problem
    dtype, dense_axes = kind
    if is_sparse(leaf) != (dense_axes is not None):
        wanted = "dense" if dense_axes is None else "sparse"
        return (
            f"has layout {leaf.layout}, but must be {wanted}, as in the example; "
            "convert it or optimize again"
        )
    if dense_axes is not None:
        if (problem := malformed(leaf)) is not None:
            return problem
        if leaf.dense_dim() != dense_axes:
            return f"must have dense_dim() {dense_axes}, but got {leaf.dense_dim()}"
    return None if leaf.dtype == dtype else f"must have dtype {dtype}, but got {leaf.dtype}"


def _problem(leaf: Any, value: Any, dims: Dims) -> str | None:
    if any(dims):
        return None if type(leaf) is int else f"must be an int, but got {_brief(leaf)}"
    if same_value(leaf, value):
        return None
    return (
        f"must be {_brief(value)}, as in the example, but got {_brief(leaf)}; "
        "Python values are compiled in, so pass a tensor or optimize again"
    )


def _brief(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor"
    simple = value is None or isinstance(value, int | float | str | torch.dtype | torch.device)
    return repr(value) if simple else f"a {type(value).__name__}"
