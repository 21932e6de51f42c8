"""Recipes and contracts as JSON. Checkpoints hold the names of the records and of their fields."""

import dataclasses
from typing import Any

from ferrule import _assembly, _checks, _tree
from ferrule._contract import Dim, Kind
from ferrule._formula import Fact, Formula
from ferrule._recipe import Feed, Recipe
from ferrule._sparse.boundary import Format
from ferrule._sparse.form import Form
from ferrule._stored import constants, nesting

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Recipe, Feed, Format, Form, Formula, Fact, Dim, Kind),
        *(_checks.SameValue, _checks.SameOffset, _checks.SameFormat),
        *(_assembly.Assembly, _assembly.Dense, _assembly.Sparse, _assembly.Number),
        *(_assembly.Argument, _assembly.Constant),
    )
}


def encode(value: Any) -> Any:
    kind = type(value)
    if kind is _tree.Tree or kind is dict:
        return {"tree": value if kind is dict else nesting.encode(value)}
    if _RECORDS.get(kind.__name__) is kind:
        if kind is Formula:
            value.check()
        fields = dataclasses.asdict(value) if kind is Dim else value._asdict()
        return {"record": kind.__name__, **{name: encode(x) for name, x in fields.items()}}
    return list(map(encode, value)) if isinstance(value, tuple) else constants.encode(value)


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(decode, data))
    if isinstance(data, dict) and "record" in data:
        fields = {name: decode(x) for name, x in data.items() if name != "record"}
        record = _RECORDS[data["record"]](**fields)
        if isinstance(record, Formula):
            record.check()
        return record
    return data["tree"] if isinstance(data, dict) and "tree" in data else constants.decode(data)
