"""Ferrule's own operators, in which a trace states measurements, branches and loops.

They exist only in traces and in graph text; docs/graph-format.md gives their meaning.
"""

import torch

_LIBRARY = torch.library.Library("ferrule", "FRAGMENT")
for _schema in (
    "measure(Tensor value, SymInt size) -> ()",
    "assume(Scalar margin, str problem) -> ()",
    "begin(Tensor condition) -> ()",
    "end(Tensor repeat) -> ()",
    "assign(int cell, Tensor value) -> ()",
    "read(int cell) -> Tensor",
):
    _LIBRARY.define(_schema)

MEASURE = torch.ops.ferrule.measure.default
ASSUME = torch.ops.ferrule.assume.default
BEGIN = torch.ops.ferrule.begin.default
END = torch.ops.ferrule.end.default
ASSIGN = torch.ops.ferrule.assign.default
READ = torch.ops.ferrule.read.default
