"""A comparison, and the history of releases, as text, Markdown or JSON."""

import json
import re
from collections.abc import Iterator, Sequence

from ferrule._ops.catalog import Operator
from ferrule._ops.diff import ADDED, CHANGED, REMOVED, Diff, Difference
from ferrule._ops.files import printable
from ferrule._ops.history import Step
from ferrule._ops.schemas import Breaks

FORMATS = ("text", "markdown", "json")
_WHOM = ("Python callers", "saved graphs", "C++ kernels")
_MARKUP = re.compile(
    r"""[\\`*\[\]<|&~$\#@]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore inside a word marks nothing
    | ^[-+>]                      # a list, a rule or a quotation
    | :(?=//) | (?<=www)\.        # a link
    """,
    re.VERBOSE,
)


def of_diff(diff: Diff, form: str) -> str:
    if form == "json":
        return json.dumps(_diff_json(diff), indent=2)
    lines = _diff_markdown(diff) if form == "markdown" else _diff_text(diff)
    return "\n".join(map(printable, lines))


def of_history(steps: Sequence[Step], form: str) -> str:
    if form == "json":
        return json.dumps([step._asdict() for step in steps], indent=2)
    heading = ["From", "To", "Operators", "Added", "Removed", "Changed"]
    heading += [f"Break {whom}" for whom in _WHOM]
    totals = [sum(column) for column in zip(*(step[3:] for step in steps), strict=True)]
    cells: list[Sequence[object]] = [heading, *steps, ["All", "", "", *totals]]
    rows = [[str(cell) for cell in row] for row in cells]
    if form == "markdown":
        rows.insert(1, ["---"] * 2 + ["---:"] * (len(heading) - 2))
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _diff_json(diff: Diff) -> object:
    def side(operator: Operator | None) -> object:
        return operator and {"schema": operator.schema, "cpp": operator.cpp_signature()}

    return {
        "old": diff.old,
        "new": diff.new,
        "summary": {
            "compared": diff.compared,
            **{status: diff.count_with(status) for status in (ADDED, REMOVED, CHANGED)},
            "breaking": diff.count_breaking(),
            "breaks": {whom: diff.count_breaking([whom]) for whom in Breaks._fields},
        },
        "notes": diff.notes,
        "operators": [
            {
                "name": difference.name,
                "status": difference.status,
                "breaks": difference.breaks._asdict(),
                "before": side(difference.before),
                "after": side(difference.after),
                "changes": [
                    {**change._asdict(), "breaks": change.breaks._asdict()}
                    for change in difference.changes
                ],
            }
            for difference in diff.differences
        ],
    }


def _diff_text(diff: Diff) -> Iterator[str]:
    yield f"From {diff.old} to {diff.new}"
    for title, differences in _sections(diff):
        yield from ["", title]
        for difference in differences:
            yield from ["", difference.name]
            for change in difference.changes:
                yield f"  {change.description} ({_verdict(change.breaks)})"
            yield from (f"    {line}" for line in _signatures(difference))
    yield ""
    yield from diff.notes
    yield _summary(diff)


def _diff_markdown(diff: Diff) -> Iterator[str]:
    yield from [f"# Operators from {_escaped(diff.old)} to {_escaped(diff.new)}", ""]
    yield _summary(diff)
    for note in diff.notes:
        yield from ["", f"> {_escaped(note)}"]
    for title, differences in _sections(diff):
        yield from ["", f"## {title}"]
        for difference in differences:
            yield from ["", f"### `{difference.name}`", ""]
            yield from [f"| Change | {' | '.join(_WHOM)} |", "|---|---|---|---|"]
            for change in difference.changes:
                cells = ["**breaks**" if broken else "no" for broken in change.breaks]
                yield f"| {_escaped(change.description)} | {' | '.join(cells)} |"
            # No line can close the block, since each starts with a mark.
            yield from ["", "```diff", *_signatures(difference), "```"]


def _sections(diff: Diff) -> Iterator[tuple[str, list[Difference]]]:
    groups: dict[str, list[Difference]] = {"Breaking": [], "Compatible": [], "Added": []}
    for each in diff.differences:
        title = "Breaking" if any(each.breaks) else "Added" if not each.before else "Compatible"
        groups[title].append(each)
    return ((f"{title} ({len(group)})", group) for title, group in groups.items() if group)


def _signatures(difference: Difference) -> Iterator[str]:
    """Schemas and C++ signatures, marked as in a patch."""
    sides = difference.before, difference.after
    for label, (old, new) in [
        ("schema", [side.schema if side else None for side in sides]),
        ("C++   ", [side.cpp_signature() if side else None for side in sides]),
    ]:
        marked = [(" ", old)] if old == new else [("-", old), ("+", new)]
        yield from (f"{mark} {label}  {text}" for mark, text in marked if text)


def _verdict(breaks: Breaks) -> str:
    broken = [whom for whom, flag in zip(_WHOM, breaks, strict=True) if flag]
    return f"breaks {', '.join(broken) or 'nothing'}"


def _summary(diff: Diff) -> str:
    compared = f"{diff.compared} operator{'s' * (diff.compared != 1)} compared"
    if not diff.differences:
        return f"{compared}: no changes."
    counts = ", ".join(f"{diff.count_with(each)} {each}" for each in (ADDED, REMOVED, CHANGED))
    if not diff.count_breaking():
        return f"{compared}: {counts}. Nothing breaks."
    broken = ", ".join(
        f"{diff.count_breaking([field])} for {whom}"
        for field, whom in zip(Breaks._fields, _WHOM, strict=True)
    )
    return f"{compared}: {counts}. {diff.count_breaking()} breaking: {broken}."


def _escaped(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", text.lstrip(" "))
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", text)  # or it would start a numbered list
