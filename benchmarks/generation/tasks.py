"""The models that generate, their prompts, and the bytes that a token must read."""

from dataclasses import dataclass

import torch
import transformers

from benchmarks.catalogue import Unavailable

NEW_TOKENS = 69
PROMPT = (
    "summarize: The tower is 324 metres tall, about the same height as an 81-storey building, and "
    "the tallest structure in Paris. Its base is square, measuring 125 metres on each side. During "
    "its construction, it surpassed the Washington Monument to become"
)
_CLASSES = {
    "decoder": "AutoModelForCausalLM",
    "translator": "AutoModelForSeq2SeqLM",
    "speech": "AutoModelForSpeechSeq2Seq",
}
WHISPER_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


@dataclass(frozen=True)
class Entry:
    name: str
    checkpoint: str
    kind: str


GENERATORS = {
    entry.name: entry
    for entry in [
        Entry("distilgpt2", "distilbert/distilgpt2", "decoder"),
        Entry("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "decoder"),
        Entry("t5", "google-t5/t5-small", "translator"),
        Entry("bart-cnn", "facebook/bart-large-cnn", "translator"),
        Entry("whisper", "openai/whisper-tiny", "speech"),
    ]
}


class Task:
    """Greedy search for one text in float32, which goes on past the end of the text."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        try:
            kind = getattr(transformers, _CLASSES[entry.kind])
            self.model = kind.from_pretrained(entry.checkpoint).float().eval()
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(entry.checkpoint)
        except OSError as error:
            raise Unavailable(f"{entry.checkpoint} could not be loaded") from error
        own = self.model.generation_config
        if entry.kind == "speech":
            extractor = transformers.AutoFeatureExtractor.from_pretrained(entry.checkpoint)
            sound = torch.sin(torch.arange(160000) ** 1.2 / 50).numpy()
            self.input = extractor(sound, sampling_rate=16000, return_tensors="pt").input_features
            own.suppress_tokens, own.begin_suppress_tokens = [own.eos_token_id], None
            self._options = {"language": "en", "task": "transcribe"}
        else:
            self.input = self.tokenizer(PROMPT, return_tensors="pt").input_ids
            self.model.generation_config = transformers.GenerationConfig(
                decoder_start_token_id=own.decoder_start_token_id, pad_token_id=own.pad_token_id
            )
            self._options = {"eos_token_id": None, "attention_mask": torch.ones_like(self.input)}

    def generate(self, count: int) -> list[int]:
        tokens = self.model.generate(self.input, max_new_tokens=count, **self._options)
        return tokens[0, -count:].tolist()

    def bytes_per_token(self) -> int:
        """The matrices that a step multiplies by, and the keys and values of the middle step."""
        matrices: dict[int, int] = {}
        caches = []

        def note(module: torch.nn.Module, *_: object) -> None:
            matrices[id(module)] = module.weight.nbytes

        def start(*_: object) -> None:
            matrices.clear()

        def finish(module: torch.nn.Module, args: object, result: dict[str, object]) -> None:
            caches[:] = [result[key] for key in result if key in ("cache", "past_key_values")]

        products = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
        hooks = [
            x.register_forward_hook(note) for x in self.model.modules() if isinstance(x, products)
        ]
        hooks += [
            self.model.register_forward_pre_hook(start),
            self.model.register_forward_hook(finish),
        ]
        self.generate(NEW_TOKENS // 2)
        for hook in hooks:
            hook.remove()
        rows = (x for layer in caches[0] for x in layer if isinstance(x, torch.Tensor))
        return sum(matrices.values()) + sum(x.nbytes for x in rows)
