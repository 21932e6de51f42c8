"""Markdown tables."""

from collections.abc import Iterable


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *lines])
