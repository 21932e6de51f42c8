"""A model's arguments and results as the flat lists of tensors that a C host sees."""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _assembly
from ferrule._assembly import Argument, Constant, Dense, Number, Part, Sparse
from ferrule._contract import Contract
from ferrule._manifest import ElementType, Port
from ferrule._recipe import Recipe
from ferrule._sparse.boundary import Format
from ferrule._sparse.form import Form, array_names
from ferrule._stored import constants, nesting
from ferrule._stored.constants import UnstorableError

_VARIES = -1
_NUMBER_TYPES = {"int": torch.int64, "bool": torch.bool}


def element_type(dtype: torch.dtype) -> ElementType:
    """DLPack's code and width."""
    special = {torch.bool: 6, torch.bfloat16: 4}.get(dtype)
    plain = 5 if dtype.is_complex else 2 if dtype.is_floating_point else int(not dtype.is_signed)
    return ElementType(special or plain, dtype.itemsize * 8)


def _port(name: str, dtype: torch.dtype, sizes: Sequence[int | None]) -> Port:
    return Port(name, element_type(dtype), [_VARIES if size is None else size for size in sizes])


def _sparse_entry(form: Form) -> dict[str, Any]:
    layout = str(form.layout).removeprefix("torch.sparse_")
    return {"kind": "sparse", "layout": layout, "coalesced": form.coalesced}


class Arguments:
    def __init__(self, contract: Contract, recipe: Recipe) -> None:
        """Sparse arguments have the formats of this recipe."""
        self.formats = {feed.leaf: feed.sparse for feed in recipe.feeds if feed.sparse}
        self._ignores_order = recipe.ignores_order
        self.ports: list[Port] = []
        self.first: dict[int, int] = {}  # the port of each leaf that has any
        self.shapes: dict[int, int] = {}  # that of a sparse leaf's sizes, if they vary
        self.entries = [self._add(contract, leaf) for leaf in range(len(contract.names))]

    def takes(self, recipe: Recipe) -> bool:
        def kind(expected: Format) -> Any:
            return expected.form, expected.index_dtype

        in_order = all(expected.form.coalesced for expected in self.formats.values())
        if self._ignores_order and not (recipe.ignores_order or in_order):
            return False
        return all(kind(x.sparse) == kind(self.formats[x.leaf]) for x in recipe.feeds if x.sparse)

    def narrow(self, recipes: Sequence[Recipe]) -> None:
        """A size that may vary, but that every recipe fixes alike, is shown as fixed."""
        for leaf, place in self.first.items():
            if self.entries[leaf]["kind"] == "tensor":
                sizes = _common([recipe.sizes[leaf] for recipe in recipes])
                known = [_VARIES if size is None else size for size in sizes]
                self.ports[place] = self.ports[place]._replace(sizes=known)

    def _add(self, contract: Contract, leaf: int) -> dict[str, Any]:
        name, expected, varies = (
            contract.names[leaf],
            contract.expected(leaf),
            any(contract.dims[leaf]),
        )
        if not (varies or contract.is_tensor(leaf)):
            return {"name": name, "kind": "constant", "value": constants.encode(expected)}
        self.first[leaf] = len(self.ports)
        entry: dict[str, Any] = {"name": name, "input": len(self.ports)}
        sizes = [
            None if dim else n
            for dim, n in zip(contract.dims[leaf], contract.sizes[leaf], strict=True)
        ]
        if not contract.is_tensor(leaf):
            self.ports.append(_port(name, torch.int64, []))
            return {**entry, "kind": "int"}
        if leaf not in self.formats:
            self.ports.append(_port(name, expected.dtype, sizes))
            return {**entry, "kind": "tensor"}
        form, index_dtype = self.formats[leaf][:2]
        names = array_names(name, form.layout)
        dtypes = [index_dtype] * (len(names) - 1) + [expected.dtype]
        self.ports += map(_port, names, dtypes, _array_sizes(form, sizes))
        if varies:
            self.shapes[leaf] = len(self.ports)
            self.ports.append(_port(f"{name}.shape", torch.int64, [len(sizes)]))
        entry["takes_coalesced"] = form.coalesced or self._ignores_order
        return {**entry, **_sparse_entry(form), "shape": None if varies else sizes}


def _array_sizes(form: Form, sizes: Sequence[int | None]) -> list[list[int | None]]:
    """A size varies if it differs between two guesses at what varies."""
    step = max(form.block, default=1) * min(form.block, default=1)
    first, second = (
        form.array_sizes([guess * step if n is None else n for n in sizes], guess)
        for guess in (1, 2)
    )
    return [
        [a if a == b else None for a, b in zip(*pair, strict=True)]
        for pair in zip(first, second, strict=True)
    ]


def stored_tree(results: _assembly.Assembly) -> Any:
    return results.tree if isinstance(results.tree, dict) else nesting.encode(results.tree)


def leaves_of(recipe: Recipe) -> list[Part]:
    return [recipe.results.parts[place] for place in recipe.results.places]


def structure(recipe: Recipe) -> str:
    """Equal for recipes whose results can share one list of ports."""

    def kind(part: Part) -> Any:
        if isinstance(part, Dense):
            return part.dtype
        if isinstance(part, Sparse):
            return part.form, [array.dtype for array in part.arrays]
        if isinstance(part, Number):
            return part.kind
        if isinstance(part, Constant) and type(part.value) in (int, bool):
            return type(part.value).__name__
        return part if isinstance(part, Argument) else constants.encode(part.value)

    return repr((stored_tree(recipe.results), list(map(kind, leaves_of(recipe)))))


class Results:
    def __init__(self, recipes: Sequence[Recipe]) -> None:
        """The recipes have one `structure`."""
        self.ports: list[Port] = []
        self.entries: list[dict[str, Any]] = []
        columns = zip(*map(leaves_of, recipes), strict=True)
        for name, parts in zip(
            _paths(stored_tree(recipes[0].results), "output"), columns, strict=True
        ):
            leaves = {_argument(*pair) for pair in zip(parts, recipes, strict=True)}
            if len(leaves) == 1 and None not in leaves:
                self.entries.append({"kind": "argument", "leaf": leaves.pop()})
            else:
                self.entries.append(self._add(name, parts, recipes[0]))

    def _add(self, name: str, parts: Sequence[Any], recipe: Recipe) -> dict[str, Any]:
        part, entry = parts[0], {"output": len(self.ports)}
        if isinstance(part, Dense):
            self.ports.append(_merged(name, parts))
            return {"kind": "tensor", **entry}
        if isinstance(part, Sparse):
            arrays = zip(*(other.arrays for other in parts), strict=True)
            self.ports += map(_merged, array_names(name, part.form.layout), arrays)
            self.ports.append(_port(f"{name}.shape", torch.int64, [len(part.sizes.terms)]))
            return {**_sparse_entry(part.form), **entry}
        if all(
            isinstance(x, Constant) and constants.matches(constants.encode(part.value), x.value)
            for x in parts
        ):
            return {"kind": "constant", "value": constants.encode(part.value)}
        kind = part.kind if isinstance(part, Number) else type(part.value).__name__
        if kind == "float":
            self.ports.append(_port(name, float_dtype(part, recipe), []))
        else:
            self.ports.append(_port(name, _NUMBER_TYPES[kind], []))
        return {"kind": kind, **entry}


def float_dtype(part: Number, recipe: Recipe) -> torch.dtype:
    """That of the output which holds the number."""
    floats, facts = dict(recipe.results.floats), part.value.facts
    if part.value.terms != ("f0",) or facts[0].kind != "output" or facts[0].place[0] not in floats:
        raise UnstorableError("it returns a float that is computed in Python; return a tensor")
    return floats[facts[0].place[0]]


def _common(shapes: Sequence[Sequence[int | None]]) -> list[int | None]:
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]


def _merged(name: str, parts: Sequence[Dense]) -> Port:
    alike = [part.sizes for part in parts if len(part.sizes) == len(parts[0].sizes)]
    return _port(name, parts[0].dtype, _common(alike))


def _argument(part: Part, recipe: Recipe) -> int | None:
    """The leaf that this result is, if it is one."""
    if isinstance(part, Argument):
        return part.leaf
    if not isinstance(part, Dense) or part.is_output or part.view is not None:
        return None
    return next((x.leaf for x, at in recipe.positions() if at == part.place and not x.sparse), None)


def _paths(node: Any, name: str) -> list[str]:
    """A field or key of the outermost container names its result alone."""
    if node is None:
        return [name]
    keys = node["keys"] if node["form"] != "node" else []
    found = []
    for position, child in enumerate(node["children"]):
        key = keys[position] if keys and isinstance(keys[position], str) else position
        found += _paths(
            child, key if name == "output" and isinstance(key, str) else f"{name}.{key}"
        )
    return found
