"""What `explain` found, and its form as text."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ferrule._errors import Cause, describe

COLUMNS = ("#", "step", "time", "share", "reads", "writes")
SPARSE_COLUMNS = ("sparse tensor", "type", "format", "levels", "entries", "source")


@dataclass
class Step:
    name: str
    sources: list[tuple[str, str]]  # each location with its code
    reads: dict[Hashable, int]  # the bytes of each tensor
    writes: dict[Hashable, int]
    in_torch: bool = False
    seconds: float = 0.0


@dataclass
class Report:
    title: str
    causes: tuple[Cause, ...] = ()  # of fallback
    captured: bool = True  # if not, the whole model runs in PyTorch
    steps: list[Step] = field(default_factory=list)
    sparse: list[tuple[str, ...]] = field(default_factory=list)  # cells under SPARSE_COLUMNS
    inputs: dict[Hashable, str] = field(default_factory=dict)  # with their names
    outputs: list[Hashable] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)
    threads: int = 1

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def summary(self) -> list[str]:
        if not self.captured:
            return []
        in_torch = sum(step.in_torch for step in self.steps)
        steps = _count(len(self.steps) - in_torch, "kernel")
        if in_torch:
            steps += f" and {_count(in_torch, 'operator')} in PyTorch"
        memory = ", ".join(f"{_bytes(size)} of {kind}" for kind, size in self.memory.items())
        return [
            f"{steps}: {_duration(self.seconds)} on {_count(self.threads, 'thread')}",
            f"Memory: {memory}",
        ]

    def fallback(self) -> str:
        if not self.causes:
            return "Nothing falls back to PyTorch."
        extent = "Part of the" if self.captured else "The whole"
        return f"{extent} model runs in PyTorch, because {describe(self.causes)}"

    def rows(self) -> list[tuple[str, ...]]:
        """The cells under COLUMNS, for each step."""
        total = self.seconds or 1.0
        return [
            (
                str(number),
                f"PyTorch: {step.name}" if step.in_torch else step.name,
                _duration(step.seconds),
                f"{step.seconds / total:.1%}",
                _bytes(sum(step.reads.values())),
                _bytes(sum(step.writes.values())),
            )
            for number, step in enumerate(self.steps, 1)
        ]

    def text(self) -> str:
        parts = [self._table(), self._sparse_table(), "\n".join(self.summary()), self.fallback()]
        return "\n\n".join(filter(None, parts))

    def _sparse_table(self) -> str:
        rows = [SPARSE_COLUMNS, *self.sparse] if self.sparse else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _table(self) -> str:
        if not self.steps:
            return ""
        rows = self.rows()
        widths = [max(map(len, column)) for column in zip(COLUMNS, *rows, strict=True)]

        def line(cells: tuple[str, ...], source: str) -> str:
            triples = zip(COLUMNS, cells, widths, strict=True)
            padded = [
                cell.ljust(n) if kind == "step" else cell.rjust(n) for kind, cell, n in triples
            ]
            return "  ".join([*padded, source]).rstrip()

        lines = [line(COLUMNS, "source")]
        for step, cells in zip(self.steps, rows, strict=True):
            first, *others = ["  ".join(source) for source in step.sources] or [""]
            lines += [line(cells, first), *(line(("",) * len(cells), other) for other in others)]
        return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _bytes(size: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size} B"
