"""The measurements as Markdown."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.results import Cell, GenerationRow, Results, Row, SparseRow
from benchmarks.sparse import targets as sparse
from benchmarks.tables import table
from benchmarks.targets import (
    LOAD_TARGETS,
    PEERS,
    PRECISION_TARGETS,
    TARGETS,
    TRAINING_TARGET,
    Target,
    relative_memory,
    relative_time,
    share_of_limit,
)

TITLES = {
    "eager": "eager",
    "inductor": "Inductor, frozen",
    "autotune": "max-autotune",
    "aoti": "AOTInductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "scipy": "SciPy",
    "mkl": "MKL",
    "optimize": "`optimize`",
    "dynamic": "`optimize`, dynamic",
    "backend": "Ferrule backend",
    "float32": "`optimize`, float32",
    "load": "`ferrule.load`",
    "compile": "`torch.compile()`",
    "ctranslate2": "CTranslate2",
    "llama.cpp": "llama.cpp",
    "accelerate": "`accelerate`",
}
ABSENT = "-"


def sections(results: Results) -> dict[str, str]:
    """The text of each part of the page that has measurements, by the name in its markers."""
    texts = {}
    if any(name in row.cells for row in results.speed for name in PEERS):
        texts["avx2" if results.is_held_to_avx2 else "results"] = _inference(results)
    if any(name in row.cells for row in results.speed for name in ("dynamic", "backend")):
        texts["entry points"] = _other_entry_points(results)
    if results.cold:
        texts["cold"] = _cold_compiles(results)
    if results.loading:
        texts["load"] = _loading(results)
    if results.training:
        texts["training"] = _training(results)
    if results.generation:
        texts["generation"] = _generation(results)
    if results.sparse:
        texts["sparse"] = _sparse(results)
    if results.precision:
        texts["precision"] = _precision(results)
    machine = {name: value for name, value in results.setting.items() if name in ("CPU", "torch")}
    return texts | {name: f"{_setting(machine)}\n\n{text}" for name, text in results.tables.items()}


def markers(name: str) -> tuple[str, str]:
    return f"<!-- {name}: begin -->", f"<!-- {name}: end -->"


def update_page(path: Path, results: Results) -> None:
    page = path.read_text()
    for name, text in sections(results).items():
        begin, end = markers(name)
        before, _, rest = page.partition(begin)
        _, marker, after = rest.partition(end)
        if not marker:
            raise ValueError(f"{path} lacks the lines {begin} and {end}")
        page = f"{before}{begin}\n{text}\n{end}{after}"
    path.write_text(page)


def _setting(setting: dict[str, str]) -> str:
    listed = ", ".join(f"{name} {value}" for name, value in setting.items())
    return f"Measured with: {listed}."


def _by_threads(rows: list[Row]) -> Iterator[tuple[int, str, list[Row]]]:
    for threads in sorted({row.threads for row in rows}):
        heading = f"Milliseconds per call on {threads} thread{'s' * (threads > 1)}."
        yield threads, heading, [row for row in rows if row.threads == threads]


def _inference(results: Results) -> str:
    targets = [TARGETS[name] for name in ("mean", "worst", "clear")]
    parts = [_setting(results.setting), _targets(targets, results)]
    for threads, heading, rows in _by_threads(results.speed):
        limit = f"The FMA limit is {results.fma_limits[threads] / 1e9:.0f} GFLOP/s."
        parts += [f"{heading} {limit}", _against_peers(rows, results)]
    return "\n\n".join(filter(None, [*parts, _notes(results.speed, [])]))


def _other_entry_points(results: Results) -> str:
    targets = [TARGETS[name] for name in ("dynamic", "backend", "live")]
    parts = [_setting(results.setting), _targets(targets, results)]
    for _, heading, rows in _by_threads(results.speed):
        parts += [heading, _entry_points(rows)]
    return "\n\n".join(parts)


def _cold_compiles(results: Results) -> str:
    parts = [_setting(results.setting), _targets([TARGETS["cold"]], results)]
    parts += ["Seconds to the first result.", _cold(results.cold), _notes([], results.cold)]
    return "\n\n".join(filter(None, parts))


def _loading(results: Results) -> str:
    names = ("onnxruntime", "load")

    def mebibytes(row: Row, name: str) -> str:
        return _missing(row, name) or f"{row.cells[name].peak_bytes / 2**20:.0f}"

    rows = table(
        [
            *("model", "threads"),
            *(f"{TITLES[name]}, ms" for name in names),
            "ratio",
            *(f"{TITLES[name]}, MiB" for name in names),
            "ratio",
        ],
        (
            [
                *(row.label, str(row.threads)),
                *(_milliseconds(row, name) for name in names),
                _ratio(relative_time(row, "load", ("onnxruntime",))),
                *(mebibytes(row, name) for name in names),
                _ratio(relative_memory(row, "load", ("onnxruntime",))),
            ]
            for row in results.loading
        ),
    )
    parts = [_setting(results.setting), _targets(LOAD_TARGETS.values(), results), rows]
    return "\n\n".join(filter(None, [*parts, _notes(results.loading, [])]))


def _training(results: Results) -> str:
    names = ("eager", "compile", "backend")
    rows = table(
        ["model", "threads", "GFLOP", *(TITLES[name] for name in names), "over `torch.compile()`"],
        (
            [
                row.label,
                str(row.threads),
                f"{row.flops / 1e9:.1f}",
                *(_milliseconds(row, name) for name in names),
                _speed_up(row, "backend", ("compile",)),
            ]
            for row in results.training
        ),
    )
    parts = [
        _setting(results.setting),
        _targets([TRAINING_TARGET], results),
        "Milliseconds per step.",
    ]
    return "\n\n".join(filter(None, [*parts, rows, _notes(results.training, [])]))


def _precision(results: Results) -> str:
    names = ("eager", "inductor", "onnxruntime", "openvino", "optimize")

    def with_accuracy(row: Row, name: str) -> str:
        if text := _missing(row, name):
            return text
        cell = row.cells[name]
        if cell.cosine is not None:
            return f"{_milliseconds(row, name)} ({cell.cosine:.5f})"
        return f"{_milliseconds(row, name)} ({cell.perplexity_change:+.2%})"

    rows = table(
        ["model", "threads", *(TITLES[name] for name in names), "speed-up", "over float32"],
        (
            [
                *(row.label, str(row.threads)),
                *(with_accuracy(row, name) for name in names),
                _speed_up(row, "optimize", PEERS),
                _speed_up(row, "optimize", ("float32",)),
            ]
            for row in sorted(results.precision, key=lambda row: row.key)
        ),
    )
    parts = [
        _setting(results.setting),
        _targets(PRECISION_TARGETS.values(), results),
        "Milliseconds per call. In brackets is the least cosine of an embedding to float32's, "
        "or the change of perplexity.",
    ]
    return "\n\n".join(filter(None, [*parts, rows, _notes(results.precision, [])]))


def _sparse(results: Results) -> str:
    shared = {name: value for name, value in results.setting.items() if name in ("CPU", "torch")}
    parts = [_setting(shared | results.sparse_setting), _targets(sparse.TARGETS.values(), results)]
    for threads, rate in sorted(results.bandwidths.items()):
        rows = [row for row in results.sparse if row.threads == threads]
        if not rows:
            continue
        rows.sort(key=lambda row: (row.operation in sparse.NETWORKS, row.key))
        parts += [
            f"Milliseconds per call on {threads} thread{'s' * (threads > 1)}. "
            f"The memory bandwidth is {rate / 1e9:.1f} GB/s.",
            _against_sparse_peers(rows, results),
        ]
    return "\n\n".join(filter(None, [*parts, _notes(results.sparse, [], "the reference")]))


def _against_sparse_peers(rows: list[SparseRow], results: Results) -> str:
    names = [*sparse.PEERS, "optimize"]

    def share(row: SparseRow) -> str:
        if row.operation in sparse.NETWORKS:
            return ABSENT
        return _missing(row, "optimize") or f"{sparse.share_of_bandwidth(row, results):.0%}"

    return table(
        [
            "operation, matrix, entries",
            *(TITLES[name] for name in names),
            *("speed-up", "of bandwidth", "growth in time", "growth in memory"),
        ],
        (
            [
                row.label,
                *(_missing(row, name) or _three_digits(row.cells[name]) for name in names),
                _speed_up(row, "optimize", sparse.PEERS),
                share(row),
                _ratio(sparse.growth(row, results, sparse.seconds)),
                _ratio(sparse.growth(row, results, sparse.peak_bytes)),
            ]
            for row in rows
        ),
    )


def _three_digits(cell: Cell) -> str:
    milliseconds = cell.median * 1e3
    decimals = max(0, 2 - math.floor(math.log10(milliseconds)))
    return f"{milliseconds:.{decimals}f} ±{cell.spread:.0%}"


def _targets(targets: Iterable[Target], results: Results) -> str:
    lines = []
    for target in targets:
        outcome = [ABSENT, "0", "not measured"]
        if verdict := target.judge(results):
            value = _ratio(verdict.value)
            outcome = [value, str(verdict.rows), "met" if verdict.met else "**missed**"]
        lines.append([target.title, f"{target.relation} {target.bound:.3g}x", *outcome])
    return table(["", "target", "measured", "rows", "verdict"], lines)


def _against_peers(rows: list[Row], results: Results) -> str:
    names = [name for name in (*PEERS, "optimize") if any(name in row.cells for row in rows)]
    return table(
        [
            "model",
            "GFLOP",
            *(TITLES[name] for name in names),
            "speed-up",
            "of the limit",
            "of the probe beside it",
        ],
        (
            [
                row.label,
                f"{row.flops / 1e9:.1f}",
                *(_milliseconds(row, name) for name in names),
                _speed_up(row, "optimize", PEERS),
                _missing(row, "optimize") or f"{share_of_limit(row, results):.0%}",
                _share(row, row.fma_rate),
            ]
            for row in rows
        ),
    )


def _generation(results: Results) -> str:
    peers = ("eager", "ctranslate2", "llama.cpp")

    def rate(row: GenerationRow, name: str) -> str:
        cell = row.cells.get(name, Cell())
        return _missing(row, name) or f"{1 / cell.median:.1f} ±{cell.spread:.0%}"

    def line(row: GenerationRow) -> list[str]:
        limit = results.bandwidths[row.threads] / row.size
        share = _missing(row, "accelerate") or f"{1 / row.cells['accelerate'].median / limit:.0%}"
        return [
            *(row.label, str(row.threads)),
            *(rate(row, name) for name in (*peers, "accelerate")),
            *(_speed_up(row, "accelerate", peers), f"{limit:.1f}", share),
        ]

    header = ["model", "threads", *(TITLES[name] for name in (*peers, "accelerate"))]
    header += ["over the fastest peer", "bandwidth limit", "share of it"]
    rows = table(header, map(line, results.generation))
    parts = [_setting(results.setting), "Tokens per second.", rows, _notes(results.generation, [])]
    return "\n\n".join(filter(None, parts))


def _entry_points(rows: list[Row]) -> str:
    return table(
        [
            "model",
            *(TITLES["dynamic"], "time over `optimize`"),
            *(TITLES["backend"], "time over `optimize`"),
            *(TITLES["compile"], "backend's speed-up"),
        ],
        (
            [
                row.label,
                _milliseconds(row, "dynamic"),
                _ratio(relative_time(row, "dynamic", ("optimize",))),
                _milliseconds(row, "backend"),
                _ratio(relative_time(row, "backend", ("optimize",))),
                _milliseconds(row, "compile"),
                _speed_up(row, "backend", ("compile",)),
            ]
            for row in rows
        ),
    )


def _cold(rows: list[Row]) -> str:
    names = ("inductor", "optimize")
    return table(
        ["model", "threads", *(TITLES[name] for name in names), "time over Inductor's"],
        (
            [
                row.label,
                str(row.threads),
                *(_missing(row, name) or f"{row.cells[name].median:.1f}" for name in names),
                _ratio(relative_time(row, "optimize", ("inductor",))),
            ]
            for row in rows
        ),
    )


def _notes(rows: list[Row], cold: list[Row], reference: str = "eager") -> str:
    notes = [
        f"{TITLES[name]} failed on {row.label}, threads {row.threads}: {cell.failure}"
        for row in rows + cold
        for name, cell in row.cells.items()
        if cell.failure
    ]
    worst: dict[str, float] = {}
    mixed = 0
    for row in rows:
        timed = {name: cell for name, cell in row.cells.items() if not cell.failure}
        mixed += len({cell.timed_at for cell in timed.values()}) > 1
        for name, cell in timed.items():
            worst[name] = max(worst.get(name, 0), cell.difference or 0)
    if listed := ", ".join(f"{TITLES[name]} {value:.0e}" for name, value in worst.items() if value):
        notes.append(f"Largest difference from {reference}: {listed}.")
    if mixed:
        notes.append(f"Rows that join separate runs, and so were not all interleaved: {mixed}.")
    return "\n".join(f"- {note}" for note in notes)


def _missing(row: Row, name: str) -> str | None:
    if name not in row.cells:
        return ABSENT
    return "failed" if row.cells[name].failure else None


def _milliseconds(row: Row, name: str) -> str:
    if text := _missing(row, name):
        return text
    cell = row.cells[name]
    return f"{cell.median * 1e3:.{1 if cell.median < 0.1 else 0}f} ±{cell.spread:.0%}"


def _share(row: Row, limit: float | None) -> str:
    if limit is None:
        return ABSENT
    return _missing(row, "optimize") or f"{row.flops / row.cells['optimize'].median / limit:.0%}"


def _speed_up(row: Row, ours: str, others: tuple[str, ...]) -> str:
    time = relative_time(row, ours, others)
    return _ratio(time and 1 / time)


def _ratio(value: float | None) -> str:
    if value is None:
        return ABSENT
    return "failed" if value in (0, math.inf) else f"{value:.2f}x"
