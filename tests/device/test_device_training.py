"""Training on the device against training on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, via_backend
from torch import nn

import ferrule


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 16), nn.Linear(16, 10)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True)

    def forward(self, tokens):
        return self.head(self.layer(self.words(tokens))).mean(1)


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(36, 10))
    return model, torch.randn(8, 2, 8, 8), lambda x: torch.optim.SGD(x, 0.05, momentum=0.9)


def transformer():
    return Transformer(), torch.randint(10, (8, 6)), lambda x: torch.optim.AdamW(x, 0.01)


def perceptron():
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 10))
    return model, torch.randn(8, 6), lambda x: torch.optim.SGD(x, 0.05, momentum=0.9)


def losses(model, inputs, optimizer_of, device, wrap=lambda model: model):
    model = copy.deepcopy(model).to(device)
    optimizer, run = optimizer_of(model.parameters()), wrap(model)
    while True:
        optimizer.zero_grad()
        loss = F.cross_entropy(run(inputs.to(device)), torch.arange(8).to(device))
        loss.backward()
        optimizer.step()
        yield loss.item()


def first(count, numbers):
    return torch.tensor([next(numbers) for _ in range(count)])


@pytest.mark.parametrize("make", [convolutional, transformer])
def test_training_reaches_eagers_loss(make, captures):
    problem = make()
    ours, expected = losses(*problem, "ferrule"), first(20, losses(*problem, "cpu"))
    assert_matches(first(2, ours), expected[:2])
    count = len(captures)
    assert_matches(first(18, ours), expected[2:])
    assert expected[-1] < expected[0] / 2 and len(captures) == count


def test_memory_is_steady_over_a_thousand_steps():
    steps = losses(*perceptron(), "ferrule")
    first(5, steps)
    reserved = torch.ferrule.memory_reserved()
    assert first(1000, steps)[-1] < 0.1
    assert torch.ferrule.memory_reserved() <= reserved
    torch.ferrule.empty_cache()
    assert torch.ferrule.memory_reserved() == torch.ferrule.memory_allocated() < reserved


def test_the_backend_trains_on_the_device():
    problem = perceptron()
    actual = first(5, losses(*problem, "ferrule", via_backend))
    assert_matches(actual, first(5, losses(*problem, "cpu")))


@pytest.mark.parametrize("via", [via_backend, lambda f, x: ferrule.optimize(f, x, target="opencl")])
def test_compiling_fuses_on_the_device(via, captures):
    def function(x):
        return (x.mul_(2).tanh() + torch.arange(3, device=x.device)).relu()

    x = torch.randn(4, 3)
    moved = x.to("ferrule")
    result = via(function, (moved,))(moved)
    assert result.device == moved.device and len(captures) == 1
    assert_matches((result.cpu(), moved.cpu()), (function(x), x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    def run(layer, x):
        y = layer(x)[0]
        return [z.cpu() for z in (y, *torch.autograd.grad(y, list(layer.parameters()), y))]

    layer, x = kind(4, 4), torch.randn(2, 3, 4)
    expected = run(layer, x)
    assert_matches(run(layer.to("ferrule"), x.to("ferrule")), expected)


@torch.no_grad()
def test_an_encoder_with_padding_needs_no_nested_tensors():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 0], [0, 0, 1]]).bool()
    with torch.enable_grad():
        expected = model(x, src_key_padding_mask=padding).detach()
    actual = model.to("ferrule")(x.to("ferrule"), src_key_padding_mask=padding.to("ferrule"))
    assert_matches(actual.cpu(), expected)


def test_a_move_to_the_cpu_is_a_copy_in_compiled_code():
    def function(x):
        copy, before, made = x.cpu().add_(1), x.to(torch.device("cpu")), torch.zeros(4)
        x.to((x + 1).device).mul_(3)
        copy[:2].cpu().add_(10)
        copy.to(x.device).add_(100)
        made.type_as(x).add_(1000)
        return (copy + before + made).to(x.device)

    x, y = (torch.arange(4.0).to("ferrule") for _ in range(2))
    result = ferrule.optimize(function, (x,), target="opencl")(x)
    assert_matches((result.cpu(), x.cpu()), (function(y).cpu(), y.cpu()))
