"""The backward of a graph whose results the loss does not all use.

Eager never visits what leads only to an unused result. Zeros in place of its gradient would differ:
they turn an infinite slope into NaN, and give an optimizer a gradient where it should find None.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ferrule import _compat, _compat_autograd
from ferrule._compat_operators import aten

# How autograd puts together the gradients of a tensor's several uses or parts.
_JOINS = {"add", "cat", "stack", "slice_scatter", "select_scatter", "index_put"}


def prune(module: torch.fx.GraphModule, missing: Collection[int]) -> torch.fx.GraphModule:
    """Drops the terms and the gradients that come only from the placeholders at these positions."""
    graph = copy.deepcopy(module.graph)
    absent: set[torch.fx.Node] = set()
    present: set[torch.fx.Node] = set()
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    for position, node in enumerate(placeholders):
        if _compat_autograd.is_gradient_of_result(node):
            (absent if position in missing else present).add(node)
    *calls, output = [node for node in graph.nodes if node.op != "placeholder"]
    for node in calls:
        operands = node.all_input_nodes
        if isinstance(_compat.example_value(node), _compat.SYMBOLIC):
            continue  # a size, which says nothing about the gradient's values
        if present.isdisjoint(operands):
            if not absent.isdisjoint(operands):
                absent.add(node)
        elif (term := _only_term(node, absent)) is not None:
            node.replace_all_uses_with(term)
        else:
            present.add(node)
            if _compat.aten_name(node.target) in _JOINS:
                _clear(node, [operand for operand in operands if operand in absent])
    output.args = ([None if node in absent else node for node in output.args[0]],)
    pruned = torch.fx.GraphModule(module, graph)
    graph.eliminate_dead_code()
    pruned.recompile()
    return pruned


def _clear(join: torch.fx.Node, operands: Sequence[torch.fx.Node]) -> None:
    for operand in operands:
        if _compat.example_value(operand).is_floating_point():
            with join.graph.inserting_before(join):
                cleared = join.graph.call_function(aten.zeros_like.default, (operand,))
            cleared.meta = dict(operand.meta)
            join.replace_input_with(operand, cleared)


def _only_term(node: torch.fx.Node, absent: set[torch.fx.Node]) -> torch.fx.Node | None:
    """If the node adds up two gradients and one is absent, the other."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return None
    terms = [term for term in node.all_input_nodes if term not in absent]
    alone = len(terms) == 1 and len(node.all_input_nodes) == 2
    return terms[0] if alone and _type(terms[0]) == _type(node) else None


def _type(node: torch.fx.Node) -> object:
    example = _compat.example_value(node)
    return example.dtype, list(map(_compat.expression, (*example.shape, *example.stride())))


def zeros(nodes: Sequence[torch.fx.Node], args: Sequence[Any], position: int) -> torch.Tensor:
    """Stands in where an operator joins a missing gradient with others, as that of `split` does."""
    example = _compat.example_value(nodes[position])
    sizes = list(map(_compat.expression, example.shape))
    if not all(isinstance(size, int) for size in sizes):
        examples = map(_compat.example_value, nodes)
        pairs = zip(examples, args, strict=True)
        values = {_compat.expression(x): arg for x, arg in pairs if isinstance(x, torch.SymInt)}
        sizes = [size if isinstance(size, int) else int(size.xreplace(values)) for size in sizes]
    return torch.zeros((), dtype=example.dtype, device=example.device).expand(sizes)
