"""Tests one wheel on every supported version of torch. See docs/compatibility.md."""

import argparse
import os
import shlex
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.matrix import table
from scripts.matrix.environments import (
    CELLS,
    CHECKOUT,
    Environment,
    borrow_this_environment,
    prepare,
)
from scripts.matrix.stages import Stages

FOLDER = CHECKOUT / "build-matrix"
PAGE = CHECKOUT / "docs/compatibility.md"
QUICK = [
    "tests/python/test_backend.py::test_backward_does_not_repeat_writes_to_buffers",
    "tests/python/test_backend.py::test_graph_breaks",
    "tests/python/test_libraries.py",
    "tests/python/test_optimize.py",
    "-k=not hugging_face",  # it is slow, and tests/matrix has a model from transformers
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.matrix", description=__doc__)
    add = parser.add_argument
    add("wheel", type=Path, nargs="?", help="without one, only the environments are made")
    which = parser.add_mutually_exclusive_group().add_argument
    names = [cell.torch for cell in CELLS]
    which("--torch", nargs="+", choices=names, default=names, help="only these cells")
    which("--quick", action="store_true", help="a few tests, on the oldest torch and on this one")
    add("--tests", type=shlex.split, default=[], help="arguments for pytest, as one string")
    add("--again", action="store_true", help="also run what has already passed")
    add("--jobs", type=int, default=os.cpu_count(), help="the number of processes")
    add("--environments", type=Path, default=FOLDER / "environments", metavar="FOLDER")
    options = parser.parse_args()
    if options.wheel and not zipfile.is_zipfile(options.wheel):
        parser.error(f"{options.wheel} is not a wheel; `make portable-wheel` builds one")
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return options


def chosen_environments(options: argparse.Namespace) -> list[Environment]:
    folder = options.environments.resolve()
    if options.quick:
        return [prepare(CELLS[0], folder), borrow_this_environment(folder)]
    return [prepare(cell, folder) for cell in CELLS if cell.torch in options.torch]


def main(options: argparse.Namespace) -> int:
    environments = chosen_environments(options)
    if not options.wheel:
        return 0
    for environment in environments:
        environment.install("--no-deps", "--reinstall", "--no-cache", options.wheel.resolve())

    stages = Stages(options.wheel, FOLDER / "results", resume=not options.again)
    selection = options.tests or (QUICK if options.quick else [])
    # A few tests go faster side by side than shared out, since each process must import torch.
    side_by_side = min(options.jobs, len(environments)) if options.quick else 1
    jobs = 1 if options.quick else options.jobs
    with ThreadPoolExecutor(options.jobs) as pool:
        models = list(pool.map(stages.write_models, environments))
        wheel = list(pool.map(lambda one: stages.test_wheel(one, environments), environments))
    with ThreadPoolExecutor(side_by_side) as pool:
        python = list(pool.map(lambda one: stages.test_python(one, selection, jobs), environments))

    rows, failed = [], False
    for environment, *outcomes in zip(environments, models, wheel, python, strict=True):
        rows.append(table.Row(environment.versions(), outcomes))
        for name in (name for outcome in outcomes for name in outcome.failed):
            print(f"Failed with {environment.name}: {name}")
            failed = True
    print(table.table(rows), end="")
    if not selection and len(rows) == len(CELLS):
        table.write(PAGE, options.wheel, rows)
        print(f"Wrote {PAGE}")
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main(parse_arguments()))
    except subprocess.CalledProcessError as error:
        sys.exit(f"This failed: {shlex.join(map(str, error.cmd))}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from here.")
