"""A seeded slice of `make conformance`, and the harness's own ability to notice faults."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ferrule
from tests.conformance import entry, report, trial, workers
from tests.conformance.sample import Sample
from tests.conformance.store import Store

aten = torch.ops.aten
ROOT = Path(__file__).parents[2]


def test_a_slice_of_opinfo_has_no_wrong_result(tmp_path):
    results = tmp_path / "results.jsonl"
    options = ["--slice", "60", "--samples", "2", "--jobs", "2", "--results", results]
    command = [sys.executable, "-m", "tests.conformance", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    records = [json.loads(line) for line in results.read_text().splitlines() if line]
    assert len(records) == 60
    assert {record["dtype"] for record in records} == set(report.DTYPES)
    assert report.native_share(records) > 0.75


def judge(name, operator, *args, **kwargs):
    dtype = str(args[0].dtype).removeprefix("torch.")
    return trial.judge(name, dtype, Sample(operator, args, kwargs))


def _topk(x, k, change):
    values, indices = x.flip(0).topk(k)
    return values, change(len(x) - 1 - indices)


FAULTS = {
    "a value": ("exp", torch.exp, [torch.ones(4)], aten.exp, lambda x: x.exp() * 1.001),
    "float32 for float64": (
        *("exp", torch.exp, [torch.linspace(0, 1, 50).double()]),
        *(aten.exp, lambda x: x.float().exp().double()),
    ),
    "three steps of bfloat16": (
        *("neg", torch.neg, [torch.ones(4).bfloat16()]),
        *(aten.neg, lambda x: x * (-1 - 3 * 2**-7)),
    ),
    "an argument afterwards": (
        *("neg", lambda x: x.neg_().abs(), [torch.ones(4)]),
        *(aten.neg, lambda x: x * 1),
    ),
    "an exception": ("neg", torch.neg, [torch.ones(4)], aten.neg, lambda x: x[1:]),
    "an index of another value": (
        *("topk", torch.topk, [torch.tensor([1.0, 5, 5, 0]), 2]),
        *(aten.topk, lambda x, k: _topk(x, k, lambda indices: indices + 1)),
    ),
    "a repeated index": (
        *("topk", torch.topk, [torch.tensor([1.0, 5, 5, 0]), 2]),
        *(aten.topk, lambda x, k: _topk(x, k, torch.ones_like)),
    ),
    "a distribution": (
        *("randn_like", torch.randn_like, [torch.ones(4)]),
        *(aten.randn_like, lambda x, **options: torch.randn(x.shape) + 1),
    ),
    "a support": (
        *("rand_like", torch.rand_like, [torch.ones(4)]),
        *(aten.rand_like, lambda x, **options: torch.rand(x.shape) * 1.02),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_lowering_is_wrong(fault):
    name, operator, args, lowered, lowering = FAULTS[fault]
    assert judge(name, operator, *args) == (trial.NATIVE, "")
    ferrule.register_lowering(lowered)(lowering)
    outcome = judge(name, operator, *args)
    assert outcome.status == trial.WRONG
    assert ("Error" in outcome.reason) == (fault == "an exception")


@pytest.mark.parametrize("index", [1, 2])
def test_either_of_two_equal_elements_may_be_chosen(index):
    ferrule.register_lowering(aten.topk)(lambda x, k: (x.amax(0, True), torch.full([1], index)))
    assert judge("topk", torch.topk, torch.tensor([1.0, 5, 5, 0]), 1).status == trial.NATIVE


def run_jobs(samples, timeout=300):
    jobs = [entry.Job(name, "float32") for name in samples]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    try:
        finished = list(workers.run_all(jobs, lambda name, _: samples[name], 1, timeout))
    finally:
        torch.set_num_threads(threads)
    return {job.name: entry.summarize(job, steps) for job, steps in finished}


def calls(*operators):
    return [Sample(operator, (torch.ones(2, 2),), {}) for operator in operators]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_every_status_and_a_dying_worker():
    records = run_jobs(
        {
            "dies": calls(F.relu, lambda x: os.kill(os.getpid(), signal.SIGKILL), F.relu),
            "fine": calls(F.relu, lambda x: x.view(3)),
            "lacking": calls(F.relu, lambda x: torch.linalg.svdvals(x[None])),
            "branches": calls(F.relu, lambda x: x if x.sum() > 0 else -x),
        }
    )
    assert records["dies"]["samples"] == {"native": 2, "wrong": 1}
    assert records["dies"]["reasons"][0][0] == "crash: SIGKILL"
    statuses = [record["status"] for record in records.values()]
    assert statuses == [trial.WRONG, trial.NATIVE, trial.REFUSED, trial.UNCAPTURABLE]
    page = report.page([{**record, "build": ""} for record in records.values()])
    assert "| float32 | 4 | 8 | 1 | 1 | 1 | 1 | 33.3% |" in page
    assert "| crash: SIGKILL | `dies` |" in page


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_hang_is_wrong():
    record = run_jobs({"hangs": calls(lambda x: time.sleep(600))}, timeout=0.5)["hangs"]
    assert record["status"] == trial.WRONG
    assert record["reasons"][0][0].startswith("hang")


def test_the_store_survives_a_kill_and_tells_builds_apart(tmp_path):
    path = tmp_path / "results.jsonl"
    Store(path, "old").add({"name": "abs", "dtype": "bool"})
    path.write_text(path.read_text() + '\n{"name": "ne')
    Store(path, "new").add({"name": "neg", "dtype": "bool"})
    builds = {name: record["build"] for (name, _), record in Store(path, "").latest().items()}
    assert builds == {"abs": "old", "neg": "new"}
