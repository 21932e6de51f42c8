"""Text for the terminal."""

from collections.abc import Sequence

from ferrule._ops.files import printable


def size_text(count: int) -> str:
    for shift, unit in [(30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs().split("\n")))
