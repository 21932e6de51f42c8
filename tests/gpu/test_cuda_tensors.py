"""Torch's own CUDA tensors and streams. These need an NVIDIA GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_models import MODELS, load
from support import assert_matches, in_float64, via_backend
from torch.utils._pytree import tree_map_only

import ferrule

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def via_optimize(model, args, kwargs=None):
    return ferrule.optimize(model, args, kwargs, target="cuda")


@pytest.mark.parametrize("via", [via_optimize, via_backend])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_the_gpu(name, via):
    model, arguments = load(name)
    with torch.no_grad():
        expected, exact = model(**arguments)[0], in_float64(model, **arguments)()[0]
        arguments = tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments)
        actual = via(model.cuda(), (), arguments)(**arguments)[0]
    assert actual.is_cuda
    assert_matches(actual.cpu(), expected, exact)


@pytest.mark.parametrize("via", [via_optimize, via_backend])
def test_a_write_follows_the_work_of_the_current_stream(via):
    x = torch.zeros(1000, device="cuda")
    fast = via(lambda x: x.mul_(2) + 1, (x,))
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x.fill_(3)
        assert (fast(x).sum().item(), x.sum().item()) == (7000, 6000)


def test_gradients():
    layer, x = torch.nn.Linear(24, 7).cuda(), torch.randn(5, 24, device="cuda")
    actual, expected = (
        torch.autograd.grad(function(x).square().sum(), list(layer.parameters()))
        for function in (via_backend(layer), layer)
    )
    assert_matches(actual, expected)


def test_a_loaded_model_keeps_its_results_on_the_gpu(tmp_path):
    x = torch.randn(9, device="cuda")
    via_optimize(torch.exp, (x,)).save(tmp_path / "model")
    assert_matches(ferrule.load(tmp_path / "model")(x), x.exp())


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_in_a_cuda_graph_is_refused():
    x = torch.randn(9, device="cuda")
    fast = via_optimize(torch.exp, (x,))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ferrule.Error, match="CUDA graph"):
        fast(x)
    assert_matches(fast(x), x.exp())


@pytest.mark.parametrize("via", [via_optimize, via_backend])
def test_views_at_any_offset_and_cpu_scalars(via):
    def function(a, b, scale):
        return (a @ b * scale).softmax(-1), a.mT @ a

    memory = torch.randn(3 + 64 * 64, device="cuda")
    args = memory[1:-2].view(64, 64), memory[3:].view(64, 64).T, torch.tensor(0.1)
    assert_matches(via(function, args)(*args), function(*args))


@pytest.mark.parametrize("via", [via_optimize, via_backend])
def test_streams_and_threads_share_a_model(via):
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
    layers.cuda().requires_grad_(False)
    inputs = list(torch.randn(4, 512, 256, device="cuda"))
    fast = via(layers, (inputs[0],))
    fast(inputs[0])
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [fast(x) for _ in range(20)][-1].cpu()

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert_matches(list(pool.map(work, inputs)), [layers(x).cpu() for x in inputs])
