"""The faults of torch's hook for devices, each with its fix or its error, and checkpoints."""

import copy
import io

import pytest
import torch
from gpu_cases import in_process
from support import assert_matches, assert_same_aliasing

import ferrule
from ferrule._compat_backend import CAN_EXCHANGE_MEMORY

DEVICE = torch.device("ferrule", 0)


def succeeds(script, *arguments):
    done = in_process({}, "-c", script, *arguments)
    assert done.returncode == 0, done.stderr


def tensors(device):
    x = torch.arange(12.0).view(3, 4).to(device)
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16).to(device))
    return {"x": x, "row": x[1], "turned": x.T, "weight": weight, "none": x.new_empty(0)}


def assert_is_a_copy(actual, device):
    assert {x.device for x in actual.values()} == {torch.device(device)}
    assert isinstance(actual["weight"], torch.nn.Parameter) and actual["weight"].requires_grad
    assert_matches({name: x.cpu() for name, x in actual.items()}, tensors("cpu"))
    assert_same_aliasing(actual, tensors("cpu"))


def test_deepcopy():
    assert_is_a_copy(copy.deepcopy(tensors(DEVICE)), DEVICE)
    state = torch.nn.BatchNorm1d(3).to(DEVICE).state_dict()
    assert copy.deepcopy(state)["weight"].tolist() == [1, 1, 1]


@pytest.mark.xfail(not CAN_EXCHANGE_MEMORY, raises=NotImplementedError, reason="old torch")
def test_storages():
    storage = torch.UntypedStorage(4, device=DEVICE).copy_(torch.UntypedStorage([1, 2, 3, 4]))
    clone = storage.clone()
    storage.resize_(9)
    assert (storage.nbytes(), storage.device, clone.device) == (9, DEVICE, DEVICE)
    assert storage.cpu().tolist()[:4] == clone.cpu().tolist() == [1, 2, 3, 4]


def test_pinning_is_harmless():
    data = torch.utils.data.TensorDataset(torch.arange(4.0))
    batches = torch.utils.data.DataLoader(data, batch_size=2, pin_memory=True)
    assert [x.to(DEVICE, non_blocking=True).tolist() for [x] in batches] == [[0, 1], [2, 3]]
    assert torch.ones(2).to(DEVICE).to("cpu", non_blocking=True).tolist() == [1, 1]
    torch.accelerator.synchronize()
    with pytest.raises(NotImplementedError, match="PinnedMemoryAllocator"):
        torch.ones(2, pin_memory=True)


def test_the_accelerator_knows_its_memory():
    x = torch.empty(2**20, dtype=torch.uint8, device=DEVICE)
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_reserved() == torch.accelerator.memory_allocated() >= x.nbytes


def test_an_exception_in_a_backward_hook_reaches_the_caller():
    x = torch.ones(3).to(DEVICE).requires_grad_()
    y = x.view(3, 1)
    y.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.backward(y.detach())


@pytest.mark.xfail(type(torch.Generator) is type, raises=NotImplementedError, reason="old torch")
def test_generators():
    def draw():
        generator = torch.Generator(DEVICE).manual_seed(3)
        return torch.randn(2000, generator=generator, device=DEVICE).cpu()

    assert torch.equal(draw(), draw()) and draw().std() > 0.5


BACKWARD_FIRST = """
import torch, ferrule

assert not hasattr(torch, "ferrule")
x = torch.ones(2, requires_grad=True)
x.sum().backward()
ferrule.enable_device()
ferrule.enable_device()
(x.to("ferrule") * 2).sum().backward()
assert x.grad.tolist() == [3, 3]
"""


def test_importing_registers_nothing_and_an_earlier_backward_does_no_harm():
    succeeds(BACKWARD_FIRST)


def test_a_torch_without_the_hook_is_named(monkeypatch):
    monkeypatch.setattr("ferrule._device.enable._LIBRARIES", [])
    monkeypatch.delattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend")
    with pytest.raises(ferrule.Error, match=r"needs torch 2\.10 or later"):
        ferrule.enable_device()


@pytest.mark.parametrize("place", [None, "cpu"])
def test_a_checkpoint_keeps_views(place):
    torch.save(tensors(DEVICE), file := io.BytesIO())
    file.seek(0)
    assert_is_a_copy(torch.load(file, place, weights_only=True), place or DEVICE)


def test_a_checkpoint_of_the_cpu_loads_onto_the_device():
    torch.save(tensors("cpu"), file := io.BytesIO())
    file.seek(0)
    assert_is_a_copy(torch.load(file, "ferrule", weights_only=True), DEVICE)


def test_skip_data_writes_no_values(tmp_path):
    x = torch.tensor([1.2345] * 100).to(DEVICE)
    with torch.serialization.skip_data():
        torch.save(x, tmp_path / "empty.pt")
    assert x.cpu().numpy().tobytes() not in (tmp_path / "empty.pt").read_bytes()
    loaded = torch.load(tmp_path / "empty.pt", weights_only=True)
    assert (loaded.shape, loaded.device) == (x.shape, DEVICE)


WITHOUT_NUMPY = """
import sys
sys.modules["numpy"] = None
import torch, ferrule

ferrule.enable_device()
x = torch.arange(4.0).to("ferrule") + 1
torch.save([x, x[2:]], sys.argv[1])
x, tail = torch.load(sys.argv[1], weights_only=True)
assert tail.data_ptr() == x.data_ptr() + 8 and tail.device.type == "ferrule"
"""
WITHOUT_FERRULE = """
import sys
sys.modules["ferrule"] = None
import torch

assert torch.load(sys.argv[1], "cpu", weights_only=True)[1].tolist() == [3, 4]
"""


def test_a_checkpoint_needs_neither_numpy_nor_ferrule(tmp_path):
    succeeds(WITHOUT_NUMPY, tmp_path / "x.pt")
    succeeds(WITHOUT_FERRULE, tmp_path / "x.pt")
