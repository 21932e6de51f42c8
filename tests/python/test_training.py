"""Whole models follow eager through many steps of training, alone and in two processes.

Training a ResNet is chaotic: one ReLU that rounds to the other side of 0 sends two float32 runs
apart for good, eager's own on other threads included. So that model trains in float64, where 50
steps cannot grow a rounding error to the tolerance.
"""

import copy
import datetime
import multiprocessing
import os

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import assert_matches, via_backend
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from benchmarks.trainees import Transformer, WithLoss


def transformer():
    def draw(generator):
        ids = torch.randint(50, (4, 24), generator=generator)
        return ids, ids.roll(1, 1) % 10

    return WithLoss(Transformer(50, length=24, width=32, heads=4, layers=2)), draw


def resnet():
    def draw(generator):
        labels = torch.randint(3, (8,), generator=generator)
        noise = torch.randn(8, 3, 16, 16, generator=generator, dtype=torch.float64)
        return noise + torch.eye(3)[labels, :, None, None], labels

    return WithLoss(torchvision.models.resnet18(num_classes=10).double()), draw


RATES = {transformer: 0.3, resnet: 1e-4}


def train(function, model, draw, rate, steps, seed=0):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    generator = torch.Generator().manual_seed(seed)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = function(*draw(generator))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_same_state(model, reference, start):
    """Float64 keeps the digits of the changes, where large weights cannot hide a wrong gradient."""
    for name, first in start.items():
        base = first if first.dtype == torch.float64 else 0
        actual, expected = (part.state_dict()[name] - base for part in (model, reference))
        assert_matches(actual, expected, where=name)


@pytest.mark.parametrize("build", RATES)
def test_the_loss_follows_eagers_for_50_steps(build, captures):
    model, draw = build()
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    actual = train(via_backend(model), model, draw, RATES[build], 50)
    expected = train(reference, reference, draw, RATES[build], 50)
    assert_matches(actual, expected)
    assert_same_state(model, reference, start)
    assert expected[-10:].mean() < 0.9 * expected[:10].mean(), "the model must learn something"
    assert len(captures) == 2


def train_in_a_pair(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", f"file://{folder}/store", patience, 2, rank)
    for build, rate in RATES.items():
        torch.manual_seed(0)
        model, draw = build()
        reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
        # Dynamo cuts the graph at each bucket, and the ResNet fills several.
        fast = via_backend(DistributedDataParallel(model, bucket_cap_mb=50))
        eager = DistributedDataParallel(reference, bucket_cap_mb=50)
        losses = train(fast, model, draw, rate, 2, seed=rank)
        assert_matches(losses, train(eager, reference, draw, rate, 2, seed=rank))
        assert_same_state(model, reference, start)
    distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path):
    context = multiprocessing.get_context("spawn")
    pair = [context.Process(target=train_in_a_pair, args=(rank, tmp_path)) for rank in range(2)]
    for process in pair:
        process.start()
    for process in pair:
        process.join()
    assert [process.exitcode for process in pair] == [0, 0]


def replicated(x):
    return F.pad(x[0], (2, -1), "replicate").sum() + F.pad(x, (1, 2, 3, 0), "replicate")


def depthwise(x):
    return F.conv2d(x, x[0, :, None, :2], groups=x.shape[1])


def scattered(x):
    return x.masked_scatter(x[0] > 0, x.mT * 2)


@pytest.mark.parametrize("function", [replicated, depthwise, scattered])
def test_gradients_at_varying_sizes(function):
    fast = via_backend(function, dynamic=True)
    for shape in ((2, 3, 4, 5), (2, 6, 4, 7)):
        x = torch.randn(shape, requires_grad=True)
        seed = torch.randn_like(function(x))
        assert_matches(*(torch.autograd.grad(f(x), x, seed) for f in (fast, function)))


def detached_result(x):
    doubled = (x * 2)[0]
    return doubled.flatten(), doubled.detach()


def detached_argument(x):
    return (x.detach()[1:],)


@pytest.mark.parametrize("function", [detached_result, detached_argument])
def test_a_detached_view_needs_no_gradient(function):
    x = torch.randn(2, 3, 4, requires_grad=True)
    actual, expected = via_backend(function)(x), function(x)
    assert [y.requires_grad for y in actual] == [y.requires_grad for y in expected]
