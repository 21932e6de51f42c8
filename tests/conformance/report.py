"""Writes the results as the text of docs/operators.md."""

import collections
import re
import textwrap
from pathlib import Path

import torch

from tests.conformance.trial import INVALID, NATIVE, REFUSED, UNCAPTURABLE, WRONG

DTYPES = ("float32", "float64", "bfloat16", "int64", "bool")


def native_share(records):
    """Of the entries that torch.export captures."""
    statuses = [record["status"] for record in records if record["capturable"]]
    return statuses.count(NATIVE) / len(statuses) if statuses else 0.0


def totals(records):
    heading = ["dtype", "entries", "samples", "native", "refused", "not capturable", "wrong"]
    rows = []
    for dtype in DTYPES:
        own = [r for r in records if r["dtype"] == dtype and r["status"] != INVALID]
        if own:
            statuses = [record["status"] for record in own]
            counts = [statuses.count(each) for each in (NATIVE, REFUSED, UNCAPTURABLE, WRONG)]
            samples = sum(n for r in own for each, n in r["samples"].items() if each != INVALID)
            rows.append([dtype, len(own), samples, *counts, f"{native_share(own):.1%}"])
    return _table([*heading, "native, of capturable"], rows)


def page(records):
    builds = len({record["build"] for record in records})
    strided = [r for r in records if r["status"] == NATIVE and r["reasons"]]
    template = Path(__file__).with_name("operators.md.in").read_text()
    return template.format(
        torch=torch.__version__.partition("+")[0],
        builds="" if builds == 1 else f" The results come from {builds} builds of Ferrule.",
        totals=totals(records),
        wrong=_by_reason(records, WRONG),
        refused=_by_reason(records, REFUSED),
        uncapturable=_paragraph(_with_status(records, UNCAPTURABLE), records),
        native=_paragraph(_with_status(records, NATIVE), records),
        strided=_paragraph(strided, records),
        invalid=_paragraph(_with_status(records, INVALID), records),
    )


def _with_status(records, status):
    return [record for record in records if record["status"] == status]


def _by_reason(records, status):
    """Entries that are refused for one reason share a row, whichever operator gave it."""
    groups = collections.defaultdict(list)
    for record in _with_status(records, status):
        reason = record["reasons"][0][0]
        groups[re.sub(r"^(aten|prims)\.\S+: ", "", reason)].append(record)
    rows = [
        [reason.replace("|", r"\|"), _names(group, records)]
        for reason, group in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
    ]
    return _table(["Main reason", "Entries"], rows) if rows else "None."


def _names(chosen, records):
    """An entry is followed by its dtypes, unless all that it has are meant."""
    dtypes = collections.defaultdict(list)
    for record in chosen:
        dtypes[record["name"]].append(record["dtype"])
    counts = collections.Counter(record["name"] for record in records)
    return ", ".join(
        f"`{name}`" if len(own) == counts[name] else f"`{name}` ({', '.join(own)})"
        for name, own in sorted(dtypes.items())
    )


def _paragraph(chosen, records):
    return textwrap.fill(_names(chosen, records) or "None.", 120, break_on_hyphens=False)


def _table(heading, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])
