"""Times each model at each precision, with every runner in a process of its own."""

import gc
from dataclasses import replace

import torch

from benchmarks import phases, runners
from benchmarks.catalogue import CATALOGUE, Entry, Unavailable
from benchmarks.contestant import TURN_SECONDS, seconds_per_call
from benchmarks.precision.accuracy import Judge
from benchmarks.precision.runners import RUNNERS
from benchmarks.results import Results
from benchmarks.worker import Worker
from benchmarks.workload import Workload

MODELS = ("minilm", "bert", "distilgpt2")


class Contestant:
    def __init__(self, runner: runners.Runner, workload: Workload, judge: Judge) -> None:
        self._runner, self._workload, self._judge = runner, workload, judge

    def export(self, batch: int) -> None:
        runners.export_onnx(self._workload, batch)

    def enter(self, batch: int, threads: int) -> float:
        """Gets ready for a row, and returns its accuracy."""
        torch.set_num_threads(threads)
        self._inputs = self._workload.inputs(batch)
        self._call = self._runner.build(self._workload, batch)
        accuracy = self._judge(self._call)
        gc.freeze()
        return accuracy

    def take_turn(self) -> float:
        return seconds_per_call(lambda: self._call(self._inputs), TURN_SECONDS)


class Field(phases.InferenceField):
    """Of one batch size."""

    def __init__(self, entry: Entry, batch: int) -> None:
        super().__init__(entry, [batch])
        self.judge = Judge(self.workload, batch)
        self.precision = ""

    def fork(self, name: str) -> Worker:
        return Worker(Contestant(RUNNERS[self.precision][name], self.workload, self.judge))

    def _assign(self, name: str, batch: int, threads: int) -> None:
        self.dismiss(name)
        self.workers[name] = self.fork(name)


def time_precisions(plan: phases.Plan, precisions: list[str], results: Results) -> None:
    for name in (name for name in MODELS if name in plan.models):
        entry = CATALOGUE[name]
        cases = [(entry, batch) for batch in dict.fromkeys(x for x, _ in plan.rows(entry))]
        if entry.architecture.endswith("LMHeadModel") and "1" in plan.batches:
            cases.append((replace(entry, size=1), 1))  # the products of one step of decoding
        try:
            for case, batch in cases:
                _time_case(case, batch, plan, precisions, results)
        except Unavailable as reason:
            print(f"Skipping {name}: {reason}", flush=True)


def _time_case(
    entry: Entry, batch: int, plan: phases.Plan, precisions: list[str], results: Results
) -> None:
    done = {row.key for row in results.precision if plan.resume}
    labels = {x: f"{x} {entry.name}{' step' * (entry.size == 1)}" for x in precisions}
    rows = [(x, n) for x in precisions for n in plan.threads if (labels[x], batch, n) not in done]
    if not rows:
        return
    with Field(entry, batch) as field:
        for precision, threads in rows:
            field.precision = precision
            names = [x for x in RUNNERS[precision] if x in plan.runners or x == "float32"]
            cells = field.enter(names, batch, threads, jobs=1)
            for cell in cells.values():
                figure, cell.difference = cell.difference, None
                if field.judge.is_language_model:
                    cell.perplexity_change = figure
                else:
                    cell.cosine = figure
            phases.run_rounds(field, cells, plan.seconds)
            row = replace(phases.row_of(field, batch, threads, cells), model=labels[precision])
            results.record(results.precision, row)
            phases.log_row(field, batch, threads, cells)
            for name in names:
                field.dismiss(name)
