"""The benchmark's arithmetic, on made-up measurements."""

import math

import pytest
import torch

from benchmarks import report
from benchmarks.catalogue import CATALOGUE
from benchmarks.kernels.balance import finish_time
from benchmarks.results import Cell, GenerationRow, Results, Row, SparseRow
from benchmarks.sparse import matrices, problems
from benchmarks.sparse.targets import TARGETS as SPARSE_TARGETS
from benchmarks.targets import TARGETS
from benchmarks.workload import Workload, difference


def row(batch=1, **times):
    """A time of None is a runner that seemed very fast and then failed."""
    cells = {
        name: Cell([time] * 5) if time else Cell([1e-9] * 5, failure="differs from eager")
        for name, time in times.items()
    }
    return Row("model", batch, threads=1, size=128, flops=30 * 10**9, cells=cells)


def judge(target, *rows):
    verdict = TARGETS[target].judge(Results(None, speed=list(rows), cold=list(rows)))
    return verdict and (pytest.approx(verdict.value), verdict.met)


def test_median_and_spread_ignore_an_outlier():
    cell = Cell([9, 10, 11, 8, 500])
    assert (cell.median, cell.spread) == (10, 0.1)


def test_each_row_is_held_against_its_own_fastest_peer():
    rows = row(eager=9, openvino=8, optimize=1), row(eager=1, openvino=3, optimize=2)
    assert judge("mean", *rows) == (2, True)
    assert judge("worst", *rows) == (0.5, False)


def test_a_row_near_the_limit_need_not_be_far_ahead():
    near, reading, far = (row(eager=0.41, optimize=time) for time in (0.35, 0.39, 0.4))
    reading.weight_bytes = 7 * 10**9
    results = Results(None, fma_limits={1: 100e9}, bandwidths={1: 20e9}, speed=[near, reading, far])
    verdict = TARGETS["clear"].judge(results)
    assert (verdict.value, verdict.met, verdict.rows) == (pytest.approx(1.025), False, 1)


def test_idle_workers_take_over_tasks():
    assert finish_time([4, 4, 1, 1], 2) == 6
    assert finish_time([1, 1, 1], 2) == 2
    assert finish_time([3], 64) == 3


def test_a_failed_peer_is_not_counted():
    assert judge("worst", row(eager=3, openvino=None, optimize=2)) == (1.5, True)


def test_a_failure_of_ferrule_misses_the_target():
    rows = row(eager=100, optimize=1, dynamic=1), row(eager=1, optimize=None, dynamic=None)
    assert judge("mean", *rows) == (0, False)
    assert judge("dynamic", *rows) == (math.inf, False)


def test_what_was_not_measured_gets_no_verdict():
    assert judge("mean", row(optimize=1), row(eager=1)) is None


def test_targets_of_the_other_entry_points():
    rows = (
        row(batch=1, optimize=1, dynamic=1.2, backend=4, compile=2, inductor=2),
        row(batch=8, optimize=4, dynamic=4, backend=5, compile=40, inductor=40),
    )
    assert judge("dynamic", *rows) == (1.2, False)
    assert judge("backend", *rows) == (2, True)
    assert judge("live", *rows) == (1.25, True)
    assert judge("cold", *rows) == (0.5, True)


def test_results_survive_the_file_and_join_later_runs(tmp_path):
    results = Results(tmp_path / "results.json", {"CPU": "some"})
    results.record_limit(1, 90.0)
    results.record_limit(1, 80.0)
    results.record(results.speed, row(eager=3, optimize=2))
    results.record(results.speed, row(optimize=1))
    loaded = Results.load(results.path)
    assert loaded.speed == [row(eager=3, optimize=1)]
    assert loaded.fma_limits == {1: 90.0}


def test_the_page_is_rewritten_between_its_markers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n{}\nstale\n{}\nafter\n".format(*report.markers("results")))
    rows = [row(eager=0.6, openvino=None, optimize=0.4)]
    report.update_page(page, Results(None, fma_limits={1: 100e9}, speed=rows))
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "| model 1x128 | 30.0 | 600 ±0% | failed | 400 ±0% | 1.50x | 75% |" in text
    assert "OpenVINO failed on model 1x128, threads 1: differs from eager" in text


def test_a_run_of_some_runners_rewrites_only_their_tables():
    def written(setting, **times):
        results = Results(None, setting, fma_limits={1: 100e9}, speed=[row(**times)])
        return list(report.sections(results))

    assert written({}, eager=2, optimize=1) == ["results"]
    assert written({"held to": "AVX2"}, eager=2, optimize=1) == ["avx2"]
    assert written({}, optimize=1, backend=2) == ["entry points"]


def test_training_rows_alone_leave_the_inference_tables(tmp_path):
    page = tmp_path / "page.md"
    inference = "{}\nkept\n{}\n".format(*report.markers("results"))
    page.write_text(inference + "{}\nstale\n{}\n".format(*report.markers("training")))
    results = Results(tmp_path / "results.json")
    results.record(results.training, row(eager=0.9, compile=0.4, backend=0.5))
    report.update_page(page, Results.load(results.path))
    text = page.read_text()
    assert text.startswith(inference) and "stale" not in text
    assert "| model 1x128 | 1 | 30.0 | 900 ±0% | 400 ±0% | 500 ±0% | 0.80x |" in text
    assert "| at least 1x | 0.80x | 1 | **missed** |" in text


def test_load_rows_are_judged_on_time_and_memory(tmp_path):
    results, measured = Results(tmp_path / "results.json"), row(onnxruntime=0.8, load=0.2)
    measured.cells["onnxruntime"].peak_bytes, measured.cells["load"].peak_bytes = 2**29, 2**29
    results.record(results.loading, measured)
    text = report.sections(Results.load(results.path))["load"]
    assert "| at most 0.333x | 0.25x | 1 | met |" in text
    assert "| below 1x | 1.00x | 1 | **missed** |" in text
    assert "| model 1x128 | 1 | 800 ±0% | 200 ±0% | 0.25x | 512 | 512 | 1.00x |" in text


def test_difference_notices_values_shapes_and_missing_results():
    expected = [torch.ones(4), torch.ones(2)]
    assert difference([torch.ones(4), torch.tensor([1, 1.5])], expected) == 0.25
    assert difference([torch.ones(4), torch.tensor([1, math.nan])], expected) == math.inf
    assert difference([torch.ones(4), torch.ones(1)], expected) == math.inf
    assert difference([torch.ones(4)], expected) == math.inf


@torch.no_grad()
def test_flops_include_attention():
    tokens, width, inner, layers = 128, 48, 100, 2
    projections = tokens * (4 * width * width + 2 * width * inner)
    attention = 2 * tokens * tokens * width
    pooler = width * width
    _, flops = Workload(CATALOGUE["minilm"], tiny=True).reference(3)
    assert flops == 2 * 3 * (layers * (projections + attention) + pooler)


def sparse_row(operation, entries, bytes_moved=0, peak=1, **times):
    cells = {name: Cell([time] * 3, peak_bytes=peak) for name, time in times.items()}
    return SparseRow(operation, "banded", entries, 2, bytes_moved, cells)


def test_sparse_targets_and_their_table(tmp_path):
    results = Results(tmp_path / "results.json", bandwidths={2: 1000})
    for measured in (
        sparse_row("SpMV", 10**4, 700, peak=5, eager=9, mkl=2, optimize=1),
        sparse_row("SpMV", 10**5, 16000, peak=45, scipy=16, optimize=20),
        sparse_row("GCN", 10**6, eager=3, optimize=1),
    ):
        results.record(results.sparse, measured)
    results = Results.load(results.path)
    verdicts = {name: target.judge(results) for name, target in SPARSE_TARGETS.items()}
    assert {name: (pytest.approx(v.value), v.met) for name, v in verdicts.items()} == {
        "ahead": (2, True),  # the slower row reaches 80% of the bandwidth
        "worst": (0.8, False),
        "networks": (3, True),
        "time": (20, False),
        "memory": (9, True),
    }
    line = "| SpMV banded 1e5 | - | 16000 ±0% | - | 20000 ±0% | 0.80x | 80% | 20.00x | 9.00x |"
    assert line in report.sections(results)["sparse"]


@pytest.mark.parametrize("family", matrices.FAMILIES)
def test_sparse_references_accept_eager_and_notice_an_error(family, tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "CACHE", tmp_path)
    for make in problems.KERNELS.values():
        problem = make(family, 10**4)
        assert 8500 < problem.operands[0].nnz <= 10**4
        result = problem.function(*map(problems.to_torch, problem.operands))
        assert problem.difference(problems.from_torch(result)) < 1e-4
        (result.values() if result.is_sparse_csr else result)[-1] += 1
        assert problem.difference(problems.from_torch(result)) > 1e-2


def test_generation_is_held_against_the_peers_and_the_bandwidth(tmp_path):
    times = {"eager": 0.05, "ctranslate2": 0.025, "accelerate": 0.02}
    cells = {name: Cell([time] * 5) for name, time in times.items()}
    results = Results(tmp_path / "results.json", bandwidths={1: 20e9})
    results.record(results.generation, GenerationRow("t5", 1, 200 * 10**6, cells))
    table = report.sections(Results.load(results.path))["generation"]
    assert "| t5 | 1 | 20.0 ±0% | 40.0 ±0% | - | 50.0 ±0% | 1.25x | 100.0 | 50% |" in table
