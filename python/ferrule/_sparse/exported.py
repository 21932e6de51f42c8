"""torch.export traces every sparse tensor as one without entries."""

import torch

from ferrule._errors import Error
from ferrule._sparse.form import LAYOUTS

_SHOW_THE_COUNT = ("_nnz", "values", "_values", "indices", "_indices", "col_indices", "row_indices")


def check_counts_unseen(program: torch.export.ExportedProgram) -> None:
    """A number of entries that the model has read is a constant 0 in the graph."""
    graphs = (x.graph for x in program.graph_module.modules() if hasattr(x, "graph"))
    for node in (node for graph in graphs for node in graph.nodes):
        name = str(getattr(node.target, "overloadpacket", "")).removeprefix("aten.")
        if name in _SHOW_THE_COUNT:
            operand = node.args[0].meta.get("val")
            if getattr(operand, "layout", None) in LAYOUTS:
                raise Error(
                    f"the exported program calls {name}() on a sparse tensor, whose number of "
                    "entries torch.export fixes at 0; pass the model itself"
                )
