"""Each kind of kernel against eager, and a slice of OpInfo."""

import json

import pytest
import torch
from gpu_cases import CASES, check, in_process
from reports import CASES as REPORTS
from sparse_support import assert_same_storage
from support import assert_matches
from torch.utils._pytree import tree_leaves

import ferrule
from tests.conformance import report


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_as_on_a_gpu(name, target, as_on_a_gpu):
    check(name, target)


@pytest.mark.parametrize("name", ["elements", "reductions", "thin products", "ordered", "sparse"])
def test_a_kernel_for_the_device_itself(name, target):
    check(name, target)


def test_one_program_serves_other_sizes(target, as_on_a_gpu, captures):
    def function(x, w):
        return (x @ w).softmax(-1).sum(0)

    example = torch.randn(40, 30), torch.randn(30, 50)
    fast = ferrule.optimize(function, example, dynamic_shapes=True, target=target)
    count = len(captures)
    for rows, depth, columns in [(2, 2, 2), (131, 67, 300), (5, 257, 3)]:
        args = torch.randn(rows, depth), torch.randn(depth, columns) / depth
        assert_matches(fast(*args), function(*args))
    assert len(captures) == count


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", REPORTS)
def test_a_reported_case(name, target):
    def build():
        torch.manual_seed(0)
        return REPORTS[name][1]()

    (reference, reference_args), (model, args) = build(), build()
    with torch.no_grad():
        results = ferrule.optimize(model, args, target=target)(*args), reference(*reference_args)
    if name.startswith("sparse_"):
        for actual, expected in zip(*map(tree_leaves, results), strict=True):
            assert_same_storage(actual, expected, "result")
    else:
        assert_matches(*results)
        assert_matches(args, reference_args, where="arguments")


def test_a_slice_of_opinfo_has_no_wrong_result(target, as_on_a_gpu, tmp_path):
    results = tmp_path / "results.jsonl"
    options = ["--slice", 30, "--samples", 1, "--seed", 1, "--target", target, "--results", results]
    done = in_process({}, "-m", "tests.conformance", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    records = [json.loads(line) for line in results.read_text().splitlines() if line]
    assert len(records) == 30
    assert report.native_share(records) > 0.75
