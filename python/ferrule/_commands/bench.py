"""Times a .ferrule file in the C runtime, on given or generated inputs."""

import argparse
import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ferrule._commands import generated, runner
from ferrule._commands.inspect import type_text
from ferrule._commands.usage import UsageError, named_shape, number

SUMMARY = "time a .ferrule file"
_TRIAL_RUNS = 3
_MOST_RUNS = 1_000_000
_FIGURES = {
    "load": "load_ms",
    "first run": "first_run_ms",
    "median": "median_ms",
    "least": "least_ms",
    "most": "most_ms",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.ferrule")
    add("inputs", metavar="INPUT", nargs="*", help="as for `ferrule run`")
    add(
        "-s",
        "--shape",
        metavar="NAME=2x128",
        type=named_shape,
        action="append",
        default=[],
        help="the sizes of a generated input; may be repeated",
    )
    add(
        "-t",
        "--threads",
        metavar="N",
        type=number(int, 1, 4096),
        action="append",
        help="may be repeated; by default, the processors that are available",
    )
    add("--seconds", type=number(float, 0, 3600), default=2, help="for each thread count: 2")
    add(
        "-w",
        "--weights",
        metavar="FILE",
        action="append",
        default=[],
        help="take missing weights from a safetensors file; may be repeated",
    )
    add("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    description = runner.describe(options.model)
    tensors = _to_generate(description, options.inputs, dict(options.shape))
    with tempfile.TemporaryDirectory() as folder:
        operands = [options.model, *options.inputs]
        if tensors:
            operands.append(str(Path(folder, "inputs.safetensors")))
            generated.write(operands[-1], tensors)
        arguments = [*(f"--weights={path}" for path in options.weights), "--", *operands]
        counts = options.threads or [min(len(os.sched_getaffinity(0)), 4096)]
        rows = [_measure(arguments, threads, options.seconds) for threads in counts]
    if options.json:
        shapes = {tensor["name"]: tensor["shape"] for tensor in tensors}
        print(json.dumps({"generated": shapes, "timings": rows}, indent=2))
        return 0
    for tensor in tensors:
        print(f"generated {tensor['name']}: {type_text(tensor)}")
    print("threads", *(f"{title + ' ms':>13}" for title in _FIGURES), f"{'runs':>8}")
    for row in rows:
        times = (f"{row[key]:13.3f}" for key in _FIGURES.values())
        print(f"{row['threads']:7}", *times, f"{row['runs']:8}")
    return 0


def _to_generate(
    description: Any, operands: Sequence[str], shapes: dict[str, list[int]]
) -> list[Any]:
    """Inputs that no operand names. After an operand without a name, there are none."""
    inputs = {item["name"]: item for item in description["inputs"]}
    given = {operand.partition("=")[0] if "=" in operand else None for operand in operands}
    wanted = [name for name in inputs if name not in given] if given <= inputs.keys() else []
    if unknown := [name for name in shapes if name not in wanted]:
        raise UsageError(f"--shape names '{unknown[0]}', but the inputs to generate are {wanted}")
    kinds = _kinds(description)
    tensors = []
    for index, (name, item) in enumerate(inputs.items()):
        if name not in wanted:
            continue
        if kinds.get(index) == "int":
            raise UsageError(f"input '{name}' is an integer that varies; give it, as in {name}=8")
        if kinds.get(index) == "sparse" or not generated.supports(item["dtype"]):
            raise UsageError(f"input '{name}' cannot be generated; give it, as in {name}=FILE.npy")
        tensors.append(item | {"shape": _shape(item, shapes.get(name))})
    return tensors


def _kinds(description: Any) -> dict[int, str]:
    """What each input stands for in Python. A sparse argument is all inputs up to the next one."""
    arguments = json.loads(description["python"] or "{}").get("arguments", [])
    starts = {item["input"]: item["kind"] for item in arguments if "input" in item}
    kinds: dict[int, str] = {}
    for index in range(len(description["inputs"])):
        kinds[index] = starts.get(index, kinds.get(index - 1, "tensor"))
    return kinds


def _shape(item: Any, given: list[int] | None) -> list[int]:
    declared: list[int] = item["shape"]
    shape = declared if given is None else given
    if len(shape) != len(declared) or not all(
        size >= 0 and fixed in (size, -1) for size, fixed in zip(shape, declared, strict=True)
    ):
        example = "x".join(str(2 if size < 0 else size) for size in declared)
        advice = f"give its sizes, as in --shape {item['name']}={example}" if declared else ""
        raise UsageError(f"input '{item['name']}' is {type_text(item)}; {advice or 'drop --shape'}")
    return shape


def _measure(arguments: Sequence[str], threads: int, seconds: float) -> dict[str, float]:
    """A short trial says how many runs fill the time, and brings the file into memory."""
    trial = _time(arguments, threads, _TRIAL_RUNS)
    runs = int(seconds * 1000 / max(trial["least_ms"], 1e-3))
    return _time(arguments, threads, min(max(runs, _TRIAL_RUNS), _MOST_RUNS))


def _time(arguments: Sequence[str], threads: int, runs: int) -> dict[str, float]:
    report = runner.output([f"--threads={threads}", f"--repeat={runs + 1}", *arguments]).stderr
    found = dict(re.findall(rf"({'|'.join(_FIGURES)}) ([\d.]+) ms", report))
    return {"threads": threads, "runs": runs} | {k: float(found[t]) for t, k in _FIGURES.items()}
