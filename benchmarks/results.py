"""The measurements, kept in a JSON file that is rewritten after every row."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar


@dataclass
class Cell:
    """One runner on one row."""

    seconds: list[float] = field(default_factory=list)  # one sample for each round
    difference: float | None = None  # from eager
    failure: str | None = None
    timed_at: float | None = None  # equal among cells whose rounds were interleaved
    peak_bytes: int | None = None  # a load's process; a sparse row's operands and what a call adds
    cosine: float | None = None  # at a lower precision: the least of an embedding to float32's
    perplexity_change: float | None = None  # or, for a language model, this share of float32's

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
    weight_bytes: int = 0  # that a call must read
    fma_rate: float | None = None  # of the probe, in the same rounds

    @property
    def key(self) -> tuple[str, int, int]:
        return self.model, self.batch, self.threads

    @property
    def label(self) -> str:
        return f"{self.model} {self.batch}x{self.size}"


@dataclass
class SparseRow:
    operation: str
    family: str
    size: int  # entries
    threads: int
    bytes_moved: int = 0  # the least that any method could
    cells: dict[str, Cell] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str, int, int]:
        return self.operation, self.family, self.size, self.threads

    @property
    def label(self) -> str:
        return f"{self.operation} {self.family} 1e{math.log10(self.size):.0f}"


@dataclass
class GenerationRow:
    """Its cells hold seconds per token, and the share of tokens that are not eager's."""

    model: str
    threads: int
    size: int  # the bytes that one token must read
    cells: dict[str, Cell]

    @property
    def key(self) -> tuple[str, int, int]:
        return self.model, 1, self.threads

    @property
    def label(self) -> str:
        return self.model


AnyRow = TypeVar("AnyRow", Row, SparseRow, GenerationRow)


@dataclass
class Results:
    path: Path
    setting: dict[str, str] = field(default_factory=dict)  # the hardware and the peers' versions
    fma_limits: dict[int, float] = field(default_factory=dict)  # FLOP/s by thread count
    speed: list[Row] = field(default_factory=list)
    cold: list[Row] = field(default_factory=list)
    training: list[Row] = field(default_factory=list)
    sparse: list[SparseRow] = field(default_factory=list)
    bandwidths: dict[int, float] = field(default_factory=dict)  # bytes per second by thread count
    sparse_setting: dict[str, str] = field(default_factory=dict)  # the sparse peers' versions
    loading: list[Row] = field(default_factory=list)
    generation: list[GenerationRow] = field(default_factory=list)
    precision: list[Row] = field(default_factory=list)  # a model's name starts with the precision
    tables: dict[str, str] = field(default_factory=dict)  # in Markdown, from `benchmarks.kernels`

    @property
    def is_held_to_avx2(self) -> bool:
        return "held to" in self.setting

    @staticmethod
    def load(path: Path) -> "Results":
        stored = json.loads(path.read_text())
        *tables, loading, generation, precision = (
            [
                kind(**row | {"cells": {name: Cell(**cell) for name, cell in row["cells"].items()}})
                for row in stored.get(table, [])
            ]
            for table, kind in {
                "speed": Row,
                "cold": Row,
                "training": Row,
                "sparse": SparseRow,
                "loading": Row,
                "generation": GenerationRow,
                "precision": Row,
            }.items()
        )
        limits, bandwidths = (
            {int(threads): rate for threads, rate in stored.get(name, {}).items()}
            for name in ("fma_limits", "bandwidths")
        )
        versions = stored.get("sparse_setting", {})
        return Results(
            path,
            stored["setting"],
            limits,
            *tables,
            bandwidths,
            versions,
            loading,
            generation,
            precision,
            stored.get("tables", {}),
        )

    def record(self, table: list[AnyRow], row: AnyRow) -> None:
        """Adds a row to one of the tables. Earlier cells of other runners stay."""
        for position, old in enumerate(table):
            if old.key == row.key:
                row.cells = old.cells | row.cells if old.size == row.size else row.cells
                table[position] = row
                break
        else:
            table.append(row)
        self._save()

    def record_table(self, name: str, text: str) -> None:
        self.tables[name] = text
        self._save()

    def record_limit(self, threads: int, limit: float) -> None:
        self.fma_limits[threads] = max(limit, self.fma_limits.get(threads, 0))

    def record_bandwidth(self, threads: int, rate: float) -> None:
        self.bandwidths[threads] = max(rate, self.bandwidths.get(threads, 0))

    def _save(self) -> None:
        stored = {name: value for name, value in asdict(self).items() if name != "path"}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(stored, indent=1) + "\n")
        draft.replace(self.path)
