"""Eager tensors on the device: factories, views, writes, random numbers and errors."""

import json
import threading

import pytest
import torch
from gpu_cases import in_process
from support import assert_matches, assert_same_aliasing
from torch.utils._pytree import tree_map_only

import ferrule
from ferrule._compat_backend import CAN_EXCHANGE_MEMORY

DEVICE = torch.device("ferrule", 0)


def on_cpu(nest):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, nest)


def factories(device):
    return [
        torch.zeros(2, 3, device=device),
        torch.full((2,), 7, device=device),
        torch.arange(2, 9, 3, device=device),
        torch.linspace(0, 1, 5, device=device),
        torch.eye(3, device=device),
        torch.tensor([[1.5, 2]], device=device),
        torch.ones(0, 3, device=device),
    ]


def views_and_writes(device):
    x = torch.arange(24.0).view(2, 3, 4).to(device)
    row, turned = x[1], x.permute(2, 0, 1)
    row.mul_(2)
    x[:, 1:, ::2] = -1
    x[0] += x[1]
    x += x
    x[0, :, 0] = torch.tensor([7.0, 8, 9])
    turned[torch.tensor([0, 3])] = 5
    return x, row, turned, x.view(torch.int32), x.expand(2, 2, 3, 4), x.unfold(2, 2, 2)


def copies(device):
    x = torch.arange(24.0).view(1, 2, 3, 4).to(device)
    last = x.contiguous(memory_format=torch.channels_last)
    target = torch.zeros(3, 8, dtype=torch.float64)
    target[:, ::2] = x[0, 0]
    number = torch.complex(x, x)
    return last, x.mT.contiguous(), x.long(), target, number.conj().resolve_conj()


def resizes(device):
    x = torch.arange(4.0).to(device)
    tail = x[2:]
    x.resize_(9)[4:] = 1
    return x, tail, torch.add(x, 1, out=x.new_empty(0)), x[x > 1], x.sum().item()


def offsets_in_a_storage(device):
    x = torch.arange(10.0).to(device)
    copy = torch.as_strided_copy(x[2:6], (2, 2), (1, 2), 0)
    return copy, torch.as_strided_scatter(x[2:8], x[:2], (2,), (1,), 2)


RESIZES = pytest.param(
    resizes,
    marks=pytest.mark.xfail(
        not CAN_EXCHANGE_MEMORY, raises=NotImplementedError, reason="old torch"
    ),
)


@pytest.mark.parametrize(
    "program", [factories, views_and_writes, copies, RESIZES, offsets_in_a_storage]
)
def test_a_program_does_what_it_does_on_the_cpu(program):
    actual, expected = program(DEVICE), program("cpu")
    assert actual[0].device == DEVICE
    assert_matches(on_cpu(actual), expected)
    assert_same_aliasing(actual, expected)


def test_printing():
    x = torch.tensor([[1.5, -2], [0, 4]])
    assert str(x.to(DEVICE)) == str(x)[:-1] + ", device='ferrule:0')"
    assert x.to(DEVICE).tolist() == x.tolist()


def test_seeding():
    def draw(seed):
        torch.manual_seed(seed)
        return torch.stack([torch.randn(2000, device=DEVICE) for _ in range(2)]).cpu()

    first = draw(1)
    assert torch.equal(first, draw(1)) and not torch.equal(first, draw(2))
    assert not torch.equal(first[0], first[1])
    assert abs(first.mean()) < 0.1 and abs(first.std() - 1) < 0.1


def test_one_program_serves_other_sizes_and_numbers(captures):
    for size, scale in [(5, 0.5), (64, -3.25), (1001, 1e-9)]:
        x = torch.randn(size, 3, dtype=torch.float64)
        assert_matches((x.to(DEVICE) / scale).cpu(), x / scale)
    assert len(captures) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_numbers_are_not_compiled_in_for_narrow_dtypes(dtype, captures):
    def function(x, number):
        return x * number, number - x, x.clone().add_(number), x >= number

    x = torch.tensor([0.1, 3.3, -70, 1001]).to(dtype)
    for number in (0.1, 3.3, -1e-3) if dtype.is_floating_point else (3, -70, 100000):
        actual = on_cpu(function(x.to(DEVICE), number))
        torch.testing.assert_close(actual, function(x, number), rtol=0, atol=0)
    assert len(captures) <= 4


def test_a_large_sum_gets_a_program_of_its_own(captures):
    for size in (5, 1000, 2**20, 2**21 + 3, 7):
        assert torch.ones(size, dtype=torch.int32).to(DEVICE).sum().item() == size
    assert len(captures) == 2


def test_a_later_process_compiles_nothing():
    x = torch.ones(3, 4, device=DEVICE)
    assert x.cosh().isfinite().cpu().all()
    script = """
import torch, ferrule
ferrule.enable_device()
ferrule._native.compile = ferrule._specializer.capture = None
torch.testing.assert_close(torch.ones(7, 2).to("ferrule").cosh().cpu(), torch.ones(7, 2).cosh())
"""
    done = in_process({}, "-c", script)
    assert done.returncode == 0, done.stderr


def test_a_missing_operator_runs_on_the_cpu_with_one_warning():
    x = torch.randn(4, 4)
    with pytest.warns(UserWarning, match="aten._linalg_svd.* runs on the CPU") as caught:
        results = [torch.linalg.svdvals(x.to(DEVICE)) for _ in range(2)]
    assert len(caught) == 1 and results[1].device == DEVICE
    assert_matches(results[1].cpu(), torch.linalg.svdvals(x))


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_the_cpu_hands_back_writes_that_no_schema_mentions():
    def function(device):
        mean, variance = torch.ones(2, 3).to(device)
        torch.batch_norm_update_stats(torch.arange(6.0).view(2, 3).to(device), mean, variance, 0.5)
        return mean.cpu(), variance.cpu()

    assert_matches(function(DEVICE), function("cpu"))


def test_mistakes_raise_what_they_would_elsewhere():
    x = torch.ones(2, 3, device=DEVICE)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x.T
    with pytest.raises(RuntimeError, match="without overflow"):
        torch.empty(2, dtype=torch.uint8, device=DEVICE).fill_(300)
    with pytest.raises(IndexError, match="out of bounds"):
        x[torch.tensor([5], device=DEVICE)]
    with pytest.raises(torch.OutOfMemoryError, match="a buffer holds at most"):
        torch.empty(2**45, device=DEVICE)
    with pytest.raises(ferrule.Error, match="not dense, which the device lacks"):
        x.to_sparse()
    with pytest.raises(ferrule.Error, match="there is no ferrule:1"):
        x.to("ferrule:1")
    assert (x + torch.tensor(1.0)).sum().item() == 12


def test_threads_share_the_device():
    totals = {}

    def count(step):
        x = torch.zeros(50, device=DEVICE)
        for _ in range(200):
            x = x + step
        totals[step] = x.cpu().unique().tolist()

    threads = [threading.Thread(target=count, args=(step,)) for step in (1.0, 2.0, 3.0)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert totals == {1: [200], 2: [400], 3: [600]}


def test_a_slice_of_opinfo_has_no_wrong_result(tmp_path):
    results = tmp_path / "results.jsonl"
    options = ["--slice", 30, "--samples", 1, "--seed", 2, "--results", results]
    done = in_process({}, "-m", "tests.conformance", "--target", "device", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    statuses = [json.loads(line)["status"] for line in results.read_text().splitlines() if line]
    assert len(statuses) == 30 and statuses.count("native") > 20
