"""How far a runner is from float32 on real text: the language reference that ships with Python."""

import math
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from benchmarks.catalogue import TextEntry
from benchmarks.workload import Workload
from examples.hub import find_model

TOKENS = 2048
MOST_CALLS = 256
# Those that are mostly prose.
TOPICS = ("objects", "execmodel", "exceptions", "naming", "types")

Call = Callable[[list[torch.Tensor]], Sequence[Any]]


class Judge:
    """Holds passages of one shape, and what eager makes of them in float32."""

    def __init__(self, workload: Workload, batch: int) -> None:
        entry = workload.entry
        assert isinstance(entry, TextEntry)
        self.is_language_model = entry.architecture.endswith("LMHeadModel")
        tokenizer = transformers.AutoTokenizer.from_pretrained(find_model(entry.repository))
        text = " ".join(word for topic in TOPICS for word in topics[topic].split())
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        calls = min(max(TOKENS // (batch * entry.size), 1), MOST_CALLS)
        # One more token than the model sees, for it to predict.
        self._passages = torch.tensor(ids[: calls * batch * (entry.size + 1)]).view(
            calls, batch, -1
        )
        if not self.is_language_model:
            self._passages[..., 0] = tokenizer.cls_token_id
            self._passages[..., -2] = tokenizer.sep_token_id
        self._expected = self._observe(workload.module)

    def __call__(self, call: Call) -> float:
        """The relative change of perplexity, or the least cosine of a passage's embedding."""
        actual = self._observe(call)
        if self.is_language_model:
            return math.expm1((actual - self._expected).mean().item())
        return torch.cosine_similarity(actual, self._expected).min().item()

    def _observe(self, call: Call) -> torch.Tensor:
        observed = []
        for passages in self._passages:
            ids = passages[:, :-1].clone(memory_format=torch.contiguous_format)
            result = torch.as_tensor(call([ids, torch.ones_like(ids)])[0]).float()
            if self.is_language_model:
                observed.append(-result.log_softmax(-1).gather(2, passages[:, 1:, None]))
            else:
                observed.append(result.mean(1))
        return torch.cat(observed)
