"""The models that the benchmark times and the tests check, each with its inputs.

Every entry also comes in a tiny form: the same architecture with random weights and few, narrow
layers, which needs no download.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers

from benchmarks import inputs
from examples.hub import find_model

Tensors = dict[str, torch.Tensor]


class Unavailable(Exception):
    """The weights are neither on disk nor to be had from the hub."""


@dataclass(frozen=True)
class Subject:
    """A model in evaluation mode, called as `model(**tensors(batch, size), **options)`."""

    model: torch.nn.Module
    tensors: Callable[[int, int], Tensors]
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    size: int  # tokens, or the side of an image
    throughput_batch: int
    repository: str | None = None  # None: the weights are random
    # The benchmark's: loose enough for any order of float32 operations, too tight for bfloat16.
    tolerance: float = 1e-3

    def load(self, *, tiny: bool = False) -> Subject:
        torch.manual_seed(0)
        subject = self._tiny() if tiny else self._full()
        subject.model.eval()
        return subject

    def _folder(self) -> Path:
        folder = self.repository and find_model(self.repository)
        if not folder:
            raise Unavailable(f"{self.repository} is not on disk, and the hub does not provide it")
        return folder

    def _full(self) -> Subject:
        raise NotImplementedError

    def _tiny(self) -> Subject:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class TextEntry(Entry):
    architecture: str  # a class of transformers
    tiny_config: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    needs_decoder_input: bool = False

    def _full(self) -> Subject:
        folder = self._folder()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return self._subject(
            getattr(transformers, self.architecture).from_pretrained(folder).float(),
            lambda text, count: tokenizer.encode(text, truncation=True, max_length=count),
        )

    def _tiny(self) -> Subject:
        architecture = getattr(transformers, self.architecture)
        config = architecture.config_class(vocab_size=131, **self.tiny_config)
        model = _vary_vectors(_enlarge_matrices(architecture(config)))
        return self._subject(model, lambda text, count: list(text.encode()[:count]))

    def _subject(self, model: Any, encode: Callable[[str, int], list[int]]) -> Subject:
        padding = getattr(model.config, "pad_token_id", None) or 0

        def tensors(batch: int, length: int) -> Tensors:
            result = inputs.tokens(encode, padding, batch, length)
            if self.needs_decoder_input:
                target = inputs.tokens(encode, padding, batch, length // 2)
                result["decoder_input_ids"] = target["input_ids"]
            return result

        return Subject(model, tensors, self.options)


@dataclass(frozen=True, kw_only=True)
class ImageEntry(Entry):
    size: int = 224
    tiny_size: int = 64
    argument: str = "x"
    build: Callable[..., torch.nn.Module]  # takes the repository's folder, if there is one
    build_tiny: Callable[[], torch.nn.Module]

    def _full(self) -> Subject:
        if self.repository:
            return self._subject(self.build(self._folder()))
        return self._subject(_as_if_trained(self.build(), self.size))

    def _tiny(self) -> Subject:
        return self._subject(_as_if_trained(_enlarge_matrices(self.build_tiny()), self.tiny_size))

    def _subject(self, model: torch.nn.Module) -> Subject:
        return Subject(model, lambda batch, side: {self.argument: inputs.photos(batch, side)})


@torch.no_grad()
def _enlarge_matrices(model: torch.nn.Module) -> torch.nn.Module:
    """With fresh weights a narrow model attends evenly, and all but ignores its input."""
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.normal_(std=min(parameter.shape) ** -0.5)
    return model


@torch.no_grad()
def _vary_vectors(model: torch.nn.Module) -> torch.nn.Module:
    """Fresh biases and scales are all 0 or 1, which would hide a wrong one, or a whole branch."""
    for parameter in model.parameters():
        if parameter.squeeze().dim() == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@torch.no_grad()
def _as_if_trained(model: torch.nn.Module, side: int) -> torch.nn.Module:
    """Gives batch norm real statistics; without them, activations fade to nothing with depth."""
    _vary_vectors(model)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(inputs.photos(8, side))
    return model


def _tiny_vit() -> torch.nn.Module:
    config = transformers.ViTConfig(image_size=64, num_labels=10, **_TINY_ENCODER)
    return transformers.ViTForImageClassification(config)


def _tiny_resnet() -> torch.nn.Module:
    bottleneck = timm.models.resnet.Bottleneck
    return timm.models.ResNet(bottleneck, (2, 1, 1, 1), channels=(8, 12, 16, 24), num_classes=10)


def _tiny_mobilenet() -> torch.nn.Module:
    block = torchvision.models.mobilenetv3.InvertedResidualConfig
    blocks = [
        block(16, 3, 16, 16, False, "RE", 1, 1, 1.0),
        block(16, 5, 72, 24, True, "RE", 2, 1, 1.0),
        block(24, 5, 88, 24, True, "HS", 1, 1, 1.0),
        block(24, 3, 96, 40, False, "HS", 2, 1, 1.0),
    ]
    return torchvision.models.MobileNetV3(blocks, last_channel=64, num_classes=10)


def _tiny_convnext() -> torch.nn.Module:
    stage = torchvision.models.convnext.CNBlockConfig
    return torchvision.models.ConvNeXt([stage(24, 40, 1), stage(40, None, 2)], num_classes=10)


_TINY_ENCODER = {
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
_NO_CACHE = {"use_cache": False}

_ENTRIES = [
    TextEntry(
        name="minilm",
        repository="sentence-transformers/all-MiniLM-L6-v2",
        architecture="BertModel",
        size=128,
        throughput_batch=8,
        tiny_config=_TINY_ENCODER,
    ),
    TextEntry(
        name="bert",
        repository="google-bert/bert-base-uncased",
        architecture="BertModel",
        size=128,
        throughput_batch=4,
        tiny_config=_TINY_ENCODER | {"hidden_size": 128, "num_attention_heads": 2},
    ),
    TextEntry(
        name="distilgpt2",
        repository="distilbert/distilgpt2",
        architecture="GPT2LMHeadModel",
        size=64,
        throughput_batch=4,
        options=_NO_CACHE,
        tiny_config={"n_embd": 48, "n_head": 4, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0},
    ),
    TextEntry(
        name="bart",
        repository="facebook/bart-large-mnli",
        architecture="BartModel",
        size=32,
        tolerance=2e-2,  # on the throughput batch, eager itself is 3e-3 from float64
        throughput_batch=4,
        options=_NO_CACHE,
        tiny_config={
            "d_model": 48,
            "encoder_layers": 1,
            "encoder_attention_heads": 4,
            "encoder_ffn_dim": 100,
            "decoder_layers": 2,
            "decoder_attention_heads": 4,
            "decoder_ffn_dim": 100,
        },
    ),
    TextEntry(
        name="t5",
        repository="google-t5/t5-small",
        architecture="T5ForConditionalGeneration",
        size=64,
        throughput_batch=8,
        options=_NO_CACHE,
        needs_decoder_input=True,
        tiny_config={"d_model": 48, "d_kv": 12, "d_ff": 100, "num_heads": 4, "num_layers": 2},
    ),
    ImageEntry(
        name="vit",
        repository="google/vit-base-patch16-224",
        throughput_batch=4,
        argument="pixel_values",
        build=lambda folder: transformers.ViTForImageClassification.from_pretrained(folder),
        build_tiny=_tiny_vit,
    ),
    ImageEntry(
        name="resnet50",
        repository="timm/resnet50.a1_in1k",
        throughput_batch=8,
        build=lambda folder: timm.create_model(f"local-dir:{folder}", pretrained=True),
        build_tiny=_tiny_resnet,
    ),
    ImageEntry(
        name="mobilenetv3",
        throughput_batch=16,
        build=torchvision.models.mobilenet_v3_large,
        build_tiny=_tiny_mobilenet,
    ),
    ImageEntry(
        name="convnext",
        throughput_batch=4,
        build=torchvision.models.convnext_tiny,
        build_tiny=_tiny_convnext,
    ),
]

CATALOGUE = {entry.name: entry for entry in _ENTRIES}
