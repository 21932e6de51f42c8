"""The programs that `optimize` compiles before the first call."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ferrule import _dynamic_shapes
from ferrule._contract import Contract
from ferrule._errors import Error, UnsupportedError, refusal
from ferrule._source import Source
from ferrule._specializer import Specializer
from ferrule._variant import CapturedVariant


def compile_ahead(specializer: Specializer, examples: Sequence[Any]) -> list[CapturedVariant]:
    """Compiles for the example, for all sizes above 1, and for a batch of 1.

    Returns the first two of these, which may be one.
    """
    contract = specializer.contract
    first = variant = specializer.compile(examples)
    general = contract.sizes
    for sizes in _dynamic_shapes.general_sizes(contract):
        if sizes == contract.sizes:
            break
        try:
            call = _dynamic_shapes.with_sizes(examples, sizes)
            variant = specializer.compile(call, is_made_up=True)
            general = sizes
            break
        except UnsupportedError:
            if sizes == _dynamic_shapes.required_sizes(contract):
                raise
    _check_not_fixed(contract, variant)
    single = _dynamic_shapes.single_batch_sizes(contract, general)
    if single is not None and single not in (contract.sizes, general):
        with contextlib.suppress(Error):  # a call with these sizes would report it
            specializer.compile(_dynamic_shapes.with_sizes(examples, single), is_made_up=True)
    return [first, variant]


def _check_not_fixed(contract: Contract, variant: CapturedVariant) -> None:
    causes = []
    for index, axis, place in variant.fixed_axes:
        dim = contract.dims[index][axis]
        if dim is not None and dim.required:
            reason = f"dynamic_shapes lets {contract.label(index, axis)} vary; the model fixes it"
            causes.append(Source(*place).cause("", reason))
    if causes:
        raise refusal(causes, "Leave that size out, or use Dim.AUTO to compile for each value.")
