"""Reads `dynamic_shapes`, and plans which sizes to compile before the first call."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ferrule import _compat, _tree
from ferrule._contract import Contract, Dim, Dims, sizes_of
from ferrule._errors import Cause, Error, refusal
from ferrule._signature import Signature
from ferrule._sparse.form import Form, arrays_of, build, is_sparse
from ferrule._trace import dense_strides


def parse(spec: Any, signature: Signature, leaves: Sequence[Any]) -> list[Dims]:
    """The dims of each leaf of the example, from any of the forms that torch.export takes."""
    if spec is None or isinstance(spec, bool):
        every = [_every_axis(*pair) for pair in zip(signature.paths, leaves, strict=True)]
        return [dims if spec else (None,) * len(dims) for dims in every]
    if type(spec).__name__ == "ShapesCollection":
        specs = [spec[leaf] if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
    else:
        by_name = signature.by_name(spec, "dynamic_shapes")
        specs = [
            part
            for name, tree in signature.trees.items()
            for part in _distribute(by_name.get(name), tree, name)
        ]
    return [_leaf_dims(*triple) for triple in zip(specs, leaves, signature.paths, strict=True)]


def of_graph(nodes: Sequence[torch.fx.Node], leaves: Sequence[Any]) -> list[Dims]:
    """The sizes that Dynamo or torch.export left symbolic in these placeholders."""

    def dim(size: Any) -> Dim | None:
        expr = _compat.expression(size)
        return Dim(str(expr), low=-sys.maxsize) if getattr(expr, "free_symbols", None) else None

    examples = [_compat.example_value(node) for node in nodes]
    return [
        (None,) * len(sizes_of(leaf))
        if example is None or leaf is None
        else tuple(map(dim, sizes_of(example)))
        for example, leaf in zip(examples, leaves, strict=True)
    ]


def of_exported(program: torch.export.ExportedProgram, leaves: Sequence[Any]) -> list[Dims]:
    """The program's own assertions keep these sizes in their ranges."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    pairs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    nodes = [node for node, spec in pairs if spec.kind.name == "USER_INPUT"]
    if len(nodes) != len(leaves):
        raise Error(f"the program takes {len(nodes)} values, but the example has {len(leaves)}")
    return of_graph(nodes, leaves)


def _every_axis(name: str, leaf: Any) -> Dims:
    if not isinstance(leaf, torch.Tensor):
        return (None,) * len(sizes_of(leaf))
    return tuple(Dim(f"{name}.shape[{axis}]") for axis in range(leaf.dim()))


def _distribute(spec: Any, tree: _tree.Tree | None, name: str) -> Iterator[Any]:
    """The part of `spec` that belongs to each leaf of the tree."""
    if tree is None:
        yield spec
        return
    keys = list(_tree.child_keys(tree))
    if spec is None:
        parts = [None] * len(keys)
    elif isinstance(spec, Mapping) and all(key in keys for key in spec):
        parts = [spec.get(key) for key in keys]
    elif isinstance(spec, tuple | list) and len(spec) == len(keys):
        parts = list(spec)
    else:
        raise Error(f"dynamic_shapes for '{name}' must mirror {_tree.describe(tree)}, not {spec!r}")
    for key, part, child in zip(keys, parts, tree.children, strict=True):
        yield from _distribute(part, child, f"{name}[{key!r}]")


def _leaf_dims(spec: Any, leaf: Any, name: str) -> Dims:
    sizes = sizes_of(leaf)
    if spec is None:
        return (None,) * len(sizes)
    if not isinstance(leaf, torch.Tensor):
        if not sizes:
            raise Error(f"dynamic_shapes names '{name}', which is neither a tensor nor an int")
        return (_dim(spec, leaf, name),)
    rank = len(sizes)
    if isinstance(spec, Mapping) and all(axis in range(-rank, rank) for axis in spec):
        spec = [spec.get(axis, spec.get(axis - rank)) for axis in range(rank)]
    if not isinstance(spec, tuple | list) or len(spec) != rank:
        raise Error(
            f"dynamic_shapes for '{name}' must be a dict from axis to Dim, or have one entry for "
            f"each of its {rank} axes, but is {spec!r}"
        )
    return tuple(_dim(spec[axis], sizes[axis], f"{name}.shape[{axis}]") for axis in range(rank))


def _dim(spec: Any, size: int, label: str) -> Dim | None:
    hint = _compat.dim_hint(spec)
    if spec is None or hint == "STATIC" or (type(spec) is int and spec == size):
        return None
    if hint is not None:
        low, high = getattr(spec, "min", None), getattr(spec, "max", None)
        return Dim(label, low or 0, high, required=hint == "DYNAMIC")
    if not _compat.is_named_dim(spec):
        raise Error(f"dynamic_shapes gives {spec!r} for {label}; use a torch.export.Dim or {size}")
    root = getattr(spec, "root", spec)
    formula = getattr(spec, "fn", lambda value: value)
    shift = int(formula(0))
    high = int(root.max) if root.max < sys.maxsize - 1 else None
    varies = high != root.min
    return Dim(root.__name__, int(root.min), high, int(formula(1)) - shift, shift, True, varies)


def general_sizes(contract: Contract) -> list[list[tuple[int, ...]]]:
    """Sizes with no 0 or 1 where one may vary, most general first.

    An axis of size 1 that is only allowed to vary may be one that the model needs to be 1, such as
    a grey image's channel. So there are less ambitious candidates too.
    """
    leading = {dims[0].root for dims in contract.dims if dims and dims[0]}
    candidates = [
        _widened(contract, lambda dim: True),
        _widened(contract, lambda dim: dim.required or dim.root in leading),
        required_sizes(contract),
    ]
    return [sizes for i, sizes in enumerate(candidates) if sizes not in candidates[:i]]


def required_sizes(contract: Contract) -> list[tuple[int, ...]]:
    """The example's sizes, widened only where the user insists that they vary."""
    return _widened(contract, lambda dim: dim.required)


def _widened(contract: Contract, chosen: Callable[[Dim], bool]) -> list[tuple[int, ...]]:
    least: dict[str, int] = {}  # the smallest root that makes all of its sizes at least 2
    for dim in (dim for dims in contract.dims for dim in dims if dim and chosen(dim)):
        least[dim.root] = max(least.get(dim.root, 2), -((dim.shift - 2) // dim.scale))

    def choose(dim: Dim, root: int) -> int:
        wider = max(root, least.get(dim.root, root))
        return wider if dim.allows(wider) else root

    return contract.resized(choose)


def single_batch_sizes(
    contract: Contract, general: Sequence[tuple[int, ...]]
) -> list[tuple[int, ...]] | None:
    """The general sizes with a batch of 1. The batch is the first leading axis that may vary."""
    leading = [
        (dims[0], sizes[0])
        for index, (dims, sizes) in enumerate(zip(contract.dims, general, strict=True))
        if dims and dims[0] and contract.is_tensor(index)
    ]
    if not leading:
        return None
    first, batch = leading[0]
    roots = {dim.root for dim, size in leading if size == batch and not dim.named} | {first.root}
    if any(dim and dim.root in roots for dim in _sparse_dims(contract)):
        return None  # a graph with one node is not a likely call
    return [
        tuple(
            dim.scale + dim.shift if dim and dim.root in roots else size
            for dim, size in zip(dims, sizes, strict=True)
        )
        for dims, sizes in zip(contract.dims, general, strict=True)
    ]


def _sparse_dims(contract: Contract) -> list[Dim | None]:
    return [dim for i, dims in enumerate(contract.dims) if contract.is_sparse(i) for dim in dims]


def with_sizes(examples: Sequence[Any], sizes: Sequence[tuple[int, ...]]) -> list[Any]:
    """Stand-ins for the examples, with these sizes and the same order of axes in memory."""

    def resize(leaf: Any, wanted: tuple[int, ...]) -> Any:
        if tuple(sizes_of(leaf)) == wanted:
            return leaf
        if not isinstance(leaf, torch.Tensor):
            return wanted[0]
        if is_sparse(leaf):
            form, arrays = Form.of(leaf), arrays_of(leaf)
            if any(size % n for size, n in zip(wanted[form.batch :], form.block, strict=False)):
                raise refusal([Cause(reason="an example with blocks must have at least one")])
            shapes = map(tuple, form.array_sizes(wanted, arrays[-2].shape[-1]))
            return build(form, wanted, with_sizes(arrays, list(shapes)))
        order = list(range(leaf.dim()))
        if not leaf.is_contiguous():
            order.sort(key=leaf.stride().__getitem__, reverse=True)
        strides = dense_strides(wanted, order)
        return torch.empty_strided(wanted, strides, dtype=leaf.dtype, device="cpu")

    return [resize(*pair) for pair in zip(examples, sizes, strict=True)]
