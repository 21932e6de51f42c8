"""Each kind of kernel against eager, and a slice of OpInfo."""

import json

import pytest
import torch
import torch.nn.functional as F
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


@pytest.mark.parametrize(
    "name", ["elements", "reductions", "thin products", "linear layers", "ordered", "sparse"]
)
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


def test_a_tile_is_zero_past_a_depth_along_which_its_operands_repeat(target, as_on_a_gpu):
    def function(image, filters, a, b):
        attended = F.scaled_dot_product_attention(*(x[None, None] for x in (a, b, a @ b.T)))
        return F.conv1d(image, filters, groups=2), a.expand(9, 5) @ b.expand(9, 5).T, attended

    args = torch.randn(1, 2, 9), torch.randn(6, 1, 3), torch.randn(9, 1), torch.randn(9, 1)
    args[0][0, 1, 4] = torch.inf
    assert_matches(ferrule.optimize(function, args, target=target)(*args), function(*args))


def test_attention_in_groups_of_one_thread(target):
    args = torch.randn(1, 4, 1, 16), *torch.randn(2, 1, 4, 67, 16)
    attend = F.scaled_dot_product_attention
    assert_matches(ferrule.optimize(attend, args, target=target)(*args), attend(*args))


def test_a_long_cumsum_is_accurate_without_float64(target, monkeypatch):
    monkeypatch.setenv("FERRULE_DEVICE_LIMITS", "float64=0")
    x = torch.full((2, 10**6), 0.1)
    x[1, 5] = torch.inf
    assert_matches(ferrule.optimize(lambda x: x.cumsum(1), (x,), target=target)(x), x.cumsum(1))
