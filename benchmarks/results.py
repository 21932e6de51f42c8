"""The measurements, kept in a JSON file that is rewritten after every row."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Cell:
    """One runner on one row."""

    seconds: list[float] = field(default_factory=list)  # one sample for each round
    difference: float | None = None  # from eager
    failure: str | None = None
    timed_at: float | None = None  # equal among cells whose rounds were interleaved

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / 2 / self.median


@dataclass
class Row:
    model: str
    batch: int
    threads: int
    size: int
    flops: int
    cells: dict[str, Cell]

    @property
    def key(self) -> tuple[str, int, int]:
        return self.model, self.batch, self.threads


@dataclass
class Results:
    path: Path
    setting: dict[str, str] = field(default_factory=dict)  # the hardware and the peers' versions
    fma_limits: dict[int, float] = field(default_factory=dict)  # FLOP/s by thread count
    speed: list[Row] = field(default_factory=list)
    cold: list[Row] = field(default_factory=list)
    training: list[Row] = field(default_factory=list)

    @staticmethod
    def load(path: Path) -> "Results":
        stored = json.loads(path.read_text())
        tables = (
            [
                Row(**row | {"cells": {name: Cell(**cell) for name, cell in row["cells"].items()}})
                for row in stored.get(table, [])
            ]
            for table in ("speed", "cold", "training")
        )
        limits = {int(threads): limit for threads, limit in stored["fma_limits"].items()}
        return Results(path, stored["setting"], limits, *tables)

    def record(self, table: list[Row], row: Row) -> None:
        """Adds a row to one of the tables. Earlier cells of other runners stay."""
        for position, old in enumerate(table):
            if old.key == row.key:
                row.cells = old.cells | row.cells if old.size == row.size else row.cells
                table[position] = row
                break
        else:
            table.append(row)
        self._save()

    def record_limit(self, threads: int, limit: float) -> None:
        self.fma_limits[threads] = max(limit, self.fma_limits.get(threads, 0))

    def _save(self) -> None:
        stored = {name: value for name, value in asdict(self).items() if name != "path"}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(stored, indent=1) + "\n")
        draft.replace(self.path)
