"""Models of speech, detection and classification, with their heads and realistic inputs."""

import dataclasses
from collections.abc import Callable

import torch
import transformers

from benchmarks import inputs
from benchmarks.catalogue import Entry, Subject, _enlarge_matrices, _vary_vectors

SAMPLES_PER_SECOND = 16_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskEntry(Entry):
    architecture: str
    tiny_config: dict
    tiny_size: int
    # Takes the configuration, the checkpoint's folder or None, the batch and the size.
    tensors: Callable
    options: dict = dataclasses.field(default_factory=dict)
    throughput_batch: int = 1

    def _full(self):
        folder = self._folder()
        architecture = getattr(transformers, self.architecture)
        return self._subject(architecture.from_pretrained(folder).float(), folder)

    def _tiny(self):
        architecture = getattr(transformers, self.architecture)
        model = architecture(architecture.config_class(**self.tiny_config))
        return self._subject(_vary_vectors(_enlarge_matrices(model)), None)

    def _subject(self, model, folder):
        return Subject(
            model, lambda *shape: self.tensors(model.config, folder, *shape), self.options
        )


def speech(batch, samples):
    """Syllables of a gliding voice with two moving formants, over faint noise."""
    generator = torch.Generator().manual_seed(0)
    time = torch.arange(samples) / SAMPLES_PER_SECOND
    voices = torch.rand(batch, 1, 1, generator=generator)
    pitch = 110 + 90 * voices + 20 * torch.sin(5 * time)
    harmonics = torch.arange(1, 31)[:, None]
    formants = 550 + 250 * torch.sin(9 * time + 6 * voices), 1600 + 600 * torch.sin(7 * time)
    loudness = sum(1 / (1 + ((harmonics * pitch - peak) / 120) ** 2) for peak in formants)
    phase = 2 * torch.pi * pitch.cumsum(-1) / SAMPLES_PER_SECOND
    voice = (loudness * torch.sin(harmonics * phase)).sum(1) * torch.sin(11 * time).square()
    return 0.1 * voice + 0.002 * torch.randn(batch, samples, generator=generator)


def _encoder(folder, end):
    if folder is None:
        return lambda text, count: [*text.encode()[: count - 1], end]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return lambda text, count: tokenizer.encode(text, truncation=True, max_length=count)


def _text(config, folder, batch, length):
    return inputs.tokens(_encoder(folder, config.eos_token_id), config.pad_token_id, batch, length)


def _spectrogram_and_text(config, folder, batch, length):
    extract = transformers.WhisperFeatureExtractor(chunk_length=config.max_source_positions // 50)
    sound = list(speech(batch, 3 * SAMPLES_PER_SECOND).numpy())
    features = extract(sound, sampling_rate=SAMPLES_PER_SECOND, return_tensors="pt")
    text = _text(config, folder, batch, length)
    return {"input_features": features["input_features"], "decoder_input_ids": text["input_ids"]}


def _sound(config, folder, batch, samples):
    sound = speech(batch, samples)
    return {"input_values": torch.nn.functional.layer_norm(sound, [samples], eps=1e-7)}


def _photos(config, folder, batch, side):
    return {"pixel_values": inputs.photos(batch, side)}


def _padded_photos(config, folder, batch, side):
    """Wider than high. Every image but the first is padded."""
    pixels = inputs.photos(batch, side)[:, :, : side * 3 // 4]
    mask = torch.ones_like(pixels[:, 0], dtype=torch.int64)
    mask[1:, :, side * 2 // 3 :] = 0
    return {"pixel_values": pixels * mask[:, None], "pixel_mask": mask}


_SEQUENCE_TO_SEQUENCE = {
    "d_model": 48,
    **{
        f"{half}_{name}": value
        for half in ("encoder", "decoder")
        for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 100}.items()
    },
}
_ENCODER = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1}
_TOKENS = {"vocab_size": 131, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}

_ENTRIES = [
    TaskEntry(
        name="bart-classifier",
        repository="facebook/bart-large-mnli",
        architecture="BartForSequenceClassification",
        size=32,
        tiny_size=19,
        tensors=_text,
        options={"use_cache": False},
        tiny_config=_SEQUENCE_TO_SEQUENCE | _TOKENS,
    ),
    TaskEntry(
        name="whisper",
        repository="openai/whisper-tiny",
        architecture="WhisperForConditionalGeneration",
        size=24,
        tiny_size=7,
        tensors=_spectrogram_and_text,
        options={"use_cache": False},
        tiny_config=_SEQUENCE_TO_SEQUENCE
        | _TOKENS
        | {"max_source_positions": 50, "decoder_start_token_id": 0},
    ),
    TaskEntry(
        name="wav2vec2",
        repository="facebook/wav2vec2-base-960h",
        architecture="Wav2Vec2ForCTC",
        size=3 * SAMPLES_PER_SECOND,
        tiny_size=1009,
        tensors=_sound,
        tiny_config=_ENCODER
        | {
            "intermediate_size": 100,
            "conv_dim": (24, 24, 24),
            "conv_kernel": (10, 3, 2),
            "conv_stride": (5, 2, 2),
            "num_conv_pos_embeddings": 16,
            "num_conv_pos_embedding_groups": 4,
        },
    ),
    TaskEntry(
        name="detr",
        repository="facebook/detr-resnet-50",
        architecture="DetrForObjectDetection",
        size=480,
        tiny_size=72,
        tensors=_padded_photos,
        tiny_config=_SEQUENCE_TO_SEQUENCE
        | {
            "num_queries": 7,
            # Old transformers must be told these as well.
            **{"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None},
            "backbone_config": {
                "model_type": "resnet",
                "embedding_size": 8,
                "hidden_sizes": [16, 24],
                "depths": [1, 1],
                "out_features": ["stage2"],
            },
        },
    ),
    TaskEntry(
        name="dinov2",
        repository="facebook/dinov2-small",
        architecture="Dinov2Model",
        # Not the size that the positions were trained for, so they are interpolated.
        size=224,
        tiny_size=56,
        tensors=_photos,
        tiny_config=_ENCODER | {"image_size": 98},
    ),
]

TASKS = {entry.name: entry for entry in _ENTRIES}
