"""Times Ferrule beside its peers, and prints the tables. docs/benchmarks.md gives the method."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from benchmarks import chart, loading, machine, phases, report, runners
from benchmarks.catalogue import CATALOGUE
from benchmarks.generation.contestant import RUNNERS as GENERATION_RUNNERS
from benchmarks.generation.phase import time_generation
from benchmarks.generation.tasks import GENERATORS
from benchmarks.gpu import phase as gpu
from benchmarks.kernels import phase as kernels
from benchmarks.precision.phase import time_precisions
from benchmarks.precision.runners import RUNNERS as PRECISIONS
from benchmarks.results import Results
from benchmarks.sparse.contestant import RUNNERS as SPARSE_RUNNERS
from benchmarks.sparse.matrices import FAMILIES
from benchmarks.sparse.phase import ENTRIES, SparsePlan, time_sparse
from benchmarks.sparse.problems import OPERATIONS
from benchmarks.trainees import TRAINEES

ROOT = Path(__file__).parent.parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "phase",
        nargs="?",
        default="all",
        choices=[
            "all",
            "prepare",
            "cold",
            "speed",
            "load",
            "training",
            "sparse",
            "generation",
            "precision",
            "kernels",
            "gpu",
            "report",
        ],
        help="all: the timed ones. prepare: only fill the caches. report: only print",
    )
    for option, choices in [
        ("--models", list(CATALOGUE | TRAINEES | GENERATORS)),
        ("--runners", list(runners.RUNNERS | SPARSE_RUNNERS | loading.FILES | GENERATION_RUNNERS)),
        ("--batches", ["1", "throughput"]),
        ("--precisions", list(PRECISIONS)),
        ("--tables", [*kernels.NAMES, *gpu.TABLES]),
        ("--operations", list(OPERATIONS)),
        ("--families", list(FAMILIES)),
    ]:
        parser.add_argument(option, nargs="+", choices=choices, default=choices)
    parser.add_argument("--entries", nargs="+", type=int, choices=ENTRIES, default=ENTRIES)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument(
        "--seconds", type=float, help="for the rounds of one row: 8, or 0.6 for a sparse one"
    )
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "benchmarks.json")
    parser.add_argument("--avx2", action="store_true", help="hold all that allow it to AVX2")
    parser.add_argument("--resume", action="store_true", help="skip the rows that are complete")
    parser.add_argument("--update-docs", action="store_true", help="write docs/benchmarks.md")
    arguments = parser.parse_args()
    if min(arguments.threads) < 1:
        parser.error("--threads must be at least 1")
    if arguments.phase == "report" and not arguments.results.exists():
        parser.error(f"{arguments.results} does not exist; run the benchmark first")
    return arguments


def open_results(path: Path, *, adding: bool) -> Results:
    results = Results.load(path) if path.exists() else Results(path, machine.describe())
    if adding and results.setting != machine.describe():
        raise SystemExit(
            f"{path} was measured with other hardware or versions: {results.setting}. "
            "Remove it, or choose another file with --results."
        )
    return results


def main() -> None:
    options = parse_arguments()
    if options.avx2:
        machine.hold_to_avx2()
    plan = phases.Plan(
        [name for name in options.models if name in CATALOGUE],
        [name for name in options.runners if name in runners.RUNNERS],
        options.batches,
        options.threads,
        8 if options.seconds is None else options.seconds,
        options.resume,
        [name for name in options.models if name in TRAINEES],
    )
    # This process forks the workers, so it must start no pool of threads.
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    runners.use_compile_caches(runners.CACHE)

    if options.phase == "prepare":
        phases.prepare(plan)
        return
    results = open_results(options.results, adding=options.phase != "report")
    if options.phase in ("all", "cold"):
        phases.time_cold_compiles(plan, results)
    if options.phase in ("all", "speed"):
        phases.time_calls(plan, results)
    if options.phase in ("all", "load"):
        names = [name for name in options.runners if name in loading.FILES]
        models = loading.MODELS if plan.models == list(CATALOGUE) else plan.models
        loading.time_loads(replace(plan, models=models, runners=names), results)
    if options.phase in ("all", "training"):
        phases.time_training(plan, results)
    if options.phase in ("all", "generation"):
        models = [name for name in options.models if name in GENERATORS]
        names = [name for name in options.runners if name in GENERATION_RUNNERS]
        time_generation(replace(plan, models=models, runners=names), results)
    if options.phase in ("all", "sparse"):
        sparse_plan = SparsePlan(
            options.operations,
            options.families,
            options.entries,
            [name for name in options.runners if name in SPARSE_RUNNERS],
            options.threads,
            0.6 if options.seconds is None else options.seconds,
            options.resume,
        )
        time_sparse(sparse_plan, results)
    if options.phase in ("all", "precision"):
        time_precisions(plan, options.precisions, results)
    if options.phase in ("all", "kernels"):
        kernels.measure(plan, options.tables, results)
    if options.phase in ("all", "gpu"):
        gpu.measure(options.tables, options.resume, results)
    print("", *report.sections(results).values(), sep="\n\n")
    if options.update_docs:
        report.update_page(ROOT / "docs" / "benchmarks.md", results)
        if "results" in report.sections(results):
            chart.draw(results, ROOT / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
