"""The whole models that run on each GPU target."""

import pytest
import torch
import torchvision

from benchmarks.catalogue import CATALOGUE, Unavailable

MODELS = ("minilm", "distilgpt2", "resnet18")


def load(name):
    """The model and its keyword arguments. Every row of text but the first is padded."""
    if name == "resnet18":
        return torchvision.models.resnet18().eval(), {"x": torch.randn(1, 3, 96, 96)}
    try:
        subject = CATALOGUE[name].load(tiny=False)
    except Unavailable as reason:
        pytest.skip(str(reason))
    return subject.model, subject.tensors(2, 19) | subject.options
