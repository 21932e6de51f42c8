"""`explain`: compiles a model, times its steps, and says where each came from."""

import math
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ferrule import _compat, _compile, _native, _options, _report_html
from ferrule._capture import Capture
from ferrule._compat_measured import symbols_in
from ferrule._copies import copy_all
from ferrule._errors import Error, UnsupportedError
from ferrule._example import Example
from ferrule._graph_text import torch_name
from ferrule._plan import Use, read_plan
from ferrule._progress import Progress
from ferrule._report import Report, Step
from ferrule._sparse.traced import Sighting
from ferrule._specializer import QuietSpecializer
from ferrule._split import Piece, SplitProgram
from ferrule._target import Target
from ferrule._trace import Call, Value
from ferrule._variant import Variant

_RUNS = 15
_PATIENCE_SECONDS = 1.0


def explain(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    html: str | os.PathLike[str] | None = None,
    dump: str | os.PathLike[str] | None = None,
    precision: str | None = None,
    target: str = "cpu",
) -> None:
    """Prints the kernels of this call, with source lines, time and memory, and what fell back.

    `html` names a file for a page that adds the fused graph. `dump` names a folder for the IR
    after each stage of the compiler. `precision` and `target` are as for `optimize`. Neither the
    model nor the arguments are changed.
    """
    for name, path in (("html", html), ("dump", dump)):
        if not isinstance(path, str | os.PathLike | None):
            raise Error(f"{name} must be a path, but is {path!r}")
    _options.check(precision=precision)
    example = Example(model, args, kwargs)
    example.model.precision = precision
    example.model.target = Target.of(target, example.leaves, precision)
    report = Report(getattr(model, "__name__", type(model).__name__))
    with tempfile.TemporaryDirectory(prefix="ferrule-") as scratch:
        folders = _Inspector(example, scratch).fill(report)
        print(report.text())
        try:
            if html is not None:
                Path(html).write_text(_report_html.page(report), "utf-8", "backslashreplace")
            if dump is not None:
                for number, folder in enumerate(folders, 1):
                    shutil.copytree(folder, Path(dump, f"program-{number}"), dirs_exist_ok=True)
        except OSError as error:
            raise Error(f"the explanation cannot be written: {error}") from None


class _Inspector(QuietSpecializer):
    """Compiles as `optimize` does, but keeps each program's capture and dump."""

    def __init__(self, example: Example, scratch: str) -> None:
        super().__init__(example.model, example.contract, fallback=True)
        self._leaves = example.leaves
        self._scratch = scratch
        self._loaded: dict[_native.Program, tuple[Capture, Path]] = {}

    def _load(self, captured: Capture, text: str, progress: Progress) -> _native.Program:
        root = tempfile.mkdtemp(dir=self._scratch)
        isa = _compile.best_for(text, self.model.target)
        program = self._program(text, _compile.build(text, captured.code_at, progress, root, isa))
        self._loaded[program] = (captured, next(Path(root).iterdir()))
        return program

    def fill(self, report: Report) -> list[Path]:
        """Returns the dump of each program."""
        try:
            variant = self.compile(self._leaves)
        except UnsupportedError as error:
            report.captured, report.causes = False, error._causes
            return []
        program = variant.program
        parts: Sequence[Piece | Call]
        if isinstance(program, SplitProgram):
            captured, parts, report.causes = program.capture, program.steps, program.causes
        else:
            captured, parts = (
                self._loaded[program][0],
                [Piece(variant.recipe.text, program, [], [], [])],
            )
        folders = {p.program: self._loaded[p.program][1] for p in parts if isinstance(p, Piece)}
        steps = _Steps(captured)
        for part in parts:
            if isinstance(part, Piece):
                report.steps += steps.of_piece(part, folders[part.program])
            else:
                report.steps.append(steps.of_call(part))
        graph = captured.graph
        report.sparse = list(dict.fromkeys(map(_sparse_row, captured.sparse)))
        report.inputs.update(graph.inputs.items())
        report.outputs = [*graph.updates, *map(_result, range(len(graph.outputs)))]
        report.memory = {
            "weights": sum(_sizes(graph.weights).values()),
            "packed weights": self.packings.store.prepared_bytes,
            "temporaries": steps.temporary_bytes,
            "results": sum(_sizes(value for value, _ in graph.outputs).values()),
        }
        report.threads = torch.get_num_threads()
        times = _measure(variant, self._leaves, list(captured.recipe.written))
        for step, seconds in zip(report.steps, times, strict=True):
            step.seconds = seconds
        return list(folders.values())


class _Steps:
    """Describes the parts of a program, naming each tensor alike in all of them."""

    def __init__(self, captured: Capture) -> None:
        self.temporary_bytes = 0
        self._graph = captured.graph
        self._arena_bytes = 0
        sources = {call.source for call in captured.graph.calls}
        self._code = {str(source): source.cause("", "").code for source in sources}

    def of_piece(self, piece: Piece, folder: Path) -> list[Step]:
        plan = read_plan(folder)
        inputs = [*self._graph.inputs, *piece.operands]
        # Pieces take turns in one arena, and what passes between them lives until the end.
        growth = max(0, plan.arena_bytes - self._arena_bytes)
        self._arena_bytes += growth
        self.temporary_bytes += growth + sum(_sizes(piece.results).values())

        def tensor(use: Use) -> Hashable:
            if use.space == "input" and use.position < len(inputs):
                return inputs[use.position]
            if use.space == "output":
                return piece.results[use.position] if piece.results else _result(use.position)
            return folder, use.buffer

        return [
            Step(
                kernel.name,
                self._sources(kernel.sources or [kernel.main_source]),
                {tensor(use): use.size for use in kernel.reads},
                {tensor(use): use.size for use in kernel.writes},
            )
            for kernel in plan.kernels
        ]

    def of_call(self, call: Call) -> Step:
        name = str(call.operator).removesuffix(".default")
        reads, writes = _sizes(call.operands()), _sizes(filter(None, call.results))
        self.temporary_bytes += sum(writes.values())
        return Step(name, self._sources([str(call.source)]), reads, writes, in_torch=True)

    def _sources(self, locations: list[str]) -> list[tuple[str, str]]:
        return [(location, self._code.get(location, "")) for location in locations if location]


def _sparse_row(tensor: Sighting) -> tuple[str, ...]:
    def number(size: _compat.Size) -> str:
        return "?" if symbols_in(size) else str(_compat.hint(size))

    _, location, code, _ = tensor.source.cause("", "")
    return (
        tensor.name,
        f"{torch_name(tensor.dtype)}[{', '.join(map(number, tensor.sizes))}]",
        torch_name(tensor.form.layout).removeprefix("sparse_").upper(),
        tensor.form.levels(),
        number(tensor.entries),
        f"{location}  {code}".strip(),
    )


def _result(position: int) -> Hashable:
    return "result", position


def _sizes(values: Iterable[Value]) -> dict[Hashable, int]:
    return {v: math.prod(map(_compat.hint, v.sizes)) * v.dtype.itemsize for v in values}


def _measure(variant: Variant, leaves: Sequence[Any], written: Sequence[int]) -> list[float]:
    """The median seconds of each step. Every run starts from the same state."""
    with torch.random.fork_rng(devices=[]):
        inputs = variant.inputs(leaves)
    assert inputs is not None

    def run() -> list[float]:
        fresh = [copy_all([x])[0] if place in written else x for place, x in enumerate(inputs)]
        return [seconds for _, seconds in variant.program.profile(fresh, torch.get_num_threads())]

    with torch.random.fork_rng(devices=[]), _compile.public_errors():
        run()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        runs = [run()]
        while len(runs) < _RUNS and time.monotonic() < deadline:
            runs.append(run())
    return [statistics.median(times) for times in zip(*runs, strict=True)]
