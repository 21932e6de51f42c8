"""Searches a few sentences by meaning, with an embedding model that Ferrule compiles."""

import argparse
import re
import statistics
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from hub import find_model

import ferrule

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()

Tokens = dict[str, torch.Tensor]
Tokenize = Callable[[list[str]], Tokens]


class Embedder(torch.nn.Module):
    """A sentence's embedding is the mean of its tokens' states, scaled to length 1."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return torch.nn.functional.normalize((states * attention_mask[..., None]).sum(1))


def pretrained(folder: Path) -> tuple[Embedder, Tokenize]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = {"padding": True, "truncation": True, "return_token_type_ids": False}
    return (
        Embedder(transformers.AutoModel.from_pretrained(folder)),
        lambda texts: dict(tokenizer(texts, return_tensors="pt", **settings)),
    )


def built_in() -> tuple[Embedder, Tokenize]:
    """An untrained encoder, whose embeddings are close when sentences share words."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        hidden_size=256, intermediate_size=512, num_attention_heads=4, num_hidden_layers=2
    )
    encoder = transformers.BertModel(config)
    torch.nn.init.normal_(encoder.embeddings.word_embeddings.weight)

    def encode(text: str) -> torch.Tensor:
        words = re.findall(r"\w+|\S", text.lower())[: config.max_position_embeddings]
        return torch.tensor([1 + zlib.crc32(w.encode()) % (config.vocab_size - 1) for w in words])

    def tokenize(texts: list[str]) -> Tokens:
        ids = torch.nn.utils.rnn.pad_sequence([encode(text) for text in texts], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}

    return Embedder(encoder), tokenize


def median_milliseconds(models: list[torch.nn.Module], tokens: Tokens) -> list[float]:
    """The models take turns, so that a change in the machine's load falls on all of them."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(20):
        for model, samples in zip(models, times, strict=True):
            start = time.perf_counter()
            model(**tokens)
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) * 1e3 for samples in times]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How can I keep bread from going stale?")
    question = parser.parse_args().question
    if not question.strip():
        parser.error("the question is empty")

    transformers.logging.disable_progress_bar()
    folder = find_model(MODEL)
    print(f"Model: {MODEL if folder else 'a small built-in one, as the hub cannot be reached'}")
    model, tokenize = pretrained(folder) if folder else built_in()
    tokens = tokenize(SENTENCES)

    start = time.perf_counter()
    fast = ferrule.optimize(model, (), tokens, dynamic_shapes=True)
    print(f"Compiled for any batch size and length in {time.perf_counter() - start:.1f} s")

    embeddings = fast(**tokens)
    scores = embeddings @ fast(**tokenize([question]))[0]
    print(f"\nQuestion: {question}\nAnswer:   {SENTENCES[scores.argmax()]}\n")

    print(f"Largest difference from eager: {(embeddings - model(**tokens)).abs().max():.1e}")
    eager, compiled = median_milliseconds([model, fast], tokens)
    print(
        f"Embedding {len(SENTENCES)} sentences: eager {eager:.1f} ms, Ferrule {compiled:.1f} ms, "
        f"a speed-up of {eager / compiled:.2f}x"
    )


if __name__ == "__main__":
    main()
