"""Sends each operator that takes or makes a sparse tensor to its rule, or refuses it."""

import functools
from typing import TYPE_CHECKING, Any

from ferrule import _compat, _drift, _source
from ferrule._compat import Operator
from ferrule._sparse import (  # noqa: F401 (these fill the table)
    access,
    construction,
    conversions,
    elementwise,
    products,
    reductions,
    shapes,
)
from ferrule._sparse.form import LAYOUTS
from ferrule._sparse.table import MAKERS, RULES
from ferrule._sparse.traced import Sighting, Traced
from ferrule._trace import find

if TYPE_CHECKING:
    from ferrule._record import Recorder


def applies(operator: Operator, args: list[Any], kwargs: dict[str, Any]) -> bool:
    return (
        _name(operator) in MAKERS
        or kwargs.get("layout") in LAYOUTS
        or bool(find(Traced, [*args, *kwargs.values()]))
    )


def translate(
    recorder: "Recorder", operator: Operator, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    outermost = recorder.sparse_operator or operator
    rule = RULES.get(_name(operator))
    if rule is None and operator.namespace == "aten":
        rule = elementwise.rule_for(operator)
    if any(item.written and item.keyword_only for item in _compat.parameters(operator)):
        recorder.refuse(outermost, "`out` is not supported with sparse tensors")
    if rule is None:
        recorder.refuse(outermost, "it is not supported for sparse tensors; call to_dense() first")
    with _compat.replaced(recorder, "sparse_operator", outermost):
        result = recorder.expand(None, rule, args, kwargs)
    if isinstance(result, Traced) and not any(result is x for x in find(Traced, args)):
        if result.is_complex():
            recorder.refuse(outermost, "complex sparse tensors are not supported")
        result.home = recorder.region
    if recorder.sparse_operator is None and isinstance(result, Traced):
        name, source = str(operator.overloadpacket), recorder.source or _source.Source()
        recorder.sparse_tensors.append(Sighting.of(result, name, source))
    return result


@functools.cache
def _name(operator: Operator) -> str:
    """A rule for all overloads does not serve one that a later torch has added."""
    if operator.namespace != "aten" or not _drift.is_known(operator):
        return ""
    overload = str(operator).removeprefix("aten.")
    return overload if overload in RULES else overload.partition(".")[0]
