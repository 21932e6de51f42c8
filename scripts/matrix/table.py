"""The table of results in docs/compatibility.md."""

import re
from dataclasses import dataclass
from pathlib import Path

from scripts.matrix.stages import Outcome

_SECTION = re.compile(r"(?<=<!-- matrix -->\n).*(?=<!-- end of matrix -->)", re.DOTALL)


@dataclass
class Row:
    versions: list[str]
    outcomes: list[Outcome]


def table(rows: list[Row]) -> str:
    lines = [
        "| torch | Python | transformers | Passed | Skipped | Failed |",
        "|---|---|---|---:|---:|---:|",
    ]
    for row in rows:
        counts = [(one.passed, one.skipped, len(one.failed)) for one in row.outcomes]
        totals = [str(sum(column)) for column in zip(*counts, strict=True)]
        lines.append(f"| {' | '.join(row.versions + totals)} |")
    return "\n".join(lines) + "\n"


def write(page: Path, wheel: Path, rows: list[Row]) -> None:
    section = f"With `{wheel.name}`, of {wheel.stat().st_size / 1e6:.1f} MB:\n\n{table(rows)}"
    text, found = _SECTION.subn(lambda _: section, page.read_text())
    if not found:
        raise SystemExit(f"{page} lacks the lines <!-- matrix --> and <!-- end of matrix -->")
    page.write_text(text)
