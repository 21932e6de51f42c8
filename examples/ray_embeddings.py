"""Embeds a data set with Ray Data. The model is compiled once, and each worker loads the file.

The workers use NumPy and never import torch. Those on one machine share the weights' memory.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from local_ray import local_cluster
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import ferrule

BATCH_SIZE = 16
LONGEST = 256  # tokens


class Embed:
    """Ray makes one of these in each worker, and calls it on batches of rows."""

    def __init__(self, path: str, tokenizer: Tokenizer) -> None:
        self.model = ferrule.load(path, threads=1)
        self.tokenizer = tokenizer

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        embeddings = self.model(**tokenize(self.tokenizer, batch["text"].tolist()))
        return batch | {"embedding": embeddings, "worker": np.full(len(embeddings), os.getpid())}


def tokenize(tokenizer: Tokenizer, texts: list[str]) -> dict[str, np.ndarray]:
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([item.ids for item in encodings], np.int64),
        "attention_mask": np.array([item.attention_mask for item in encodings], np.int64),
    }


def choose_model(texts: list[str], built_in: bool) -> tuple[Any, Tokenizer]:
    import sentence_search

    folder = None if built_in else sentence_search.find_model(sentence_search.MODEL)
    print(f"Model: {sentence_search.MODEL if folder else 'a small built-in one, untrained'}")
    if folder:
        model, _ = sentence_search.pretrained(folder)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    else:
        model, _ = sentence_search.built_in()
        tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.Lowercase()
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        trainer = trainers.WordLevelTrainer(special_tokens=["[PAD]", "[UNK]"], show_progress=False)
        tokenizer.train_from_iterator(texts, trainer)
    tokenizer.enable_padding(pad_to_multiple_of=8)
    tokenizer.enable_truncation(LONGEST)
    return model, tokenizer


def compile_model(model: Any, tokenizer: Tokenizer, texts: list[str], path: Path) -> None:
    import torch

    arrays = tokenize(tokenizer, (texts * 2)[:BATCH_SIZE])
    example = {name: torch.from_numpy(array) for name, array in arrays.items()}
    ferrule.optimize(model, (), example, dynamic_shapes=True).save(path)


def embed(texts: list[str], path: Path, tokenizer: Tokenizer, workers: int) -> list[dict[str, Any]]:
    """The rows, in the order of the texts. Every worker must be able to read `path`."""
    import ray.data

    rows = [{"line": line, "text": text} for line, text in enumerate(texts)]
    embedded = ray.data.from_items(rows, override_num_blocks=8 * workers).map_batches(
        Embed,
        fn_constructor_args=(str(path.resolve()), tokenizer),
        batch_size=BATCH_SIZE,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
    )
    return sorted(embedded.take_all(), key=lambda row: row["line"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).with_name("sentences.txt")
    parser.add_argument("texts", nargs="?", type=Path, default=default, help="one on each line")
    parser.add_argument("--output", type=Path, help="a .npy file for the embeddings")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--built-in", action="store_true", help="do not download a model")
    parser.add_argument("--address", help="of a running cluster; by default, start a local one")
    parser.add_argument("--shared", type=Path, help="a folder that all the cluster's nodes see")
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    if options.address and not options.shared:
        parser.error("--address needs --shared")
    try:
        options.texts = [line for line in options.texts.read_text().splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read the texts: {error}")
    if not options.texts:
        parser.error("there are no texts")
    return options


def main() -> None:
    options = parse_arguments()
    model, tokenizer = choose_model(options.texts, options.built_in)
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.shared)))
        path /= "embedder.ferrule"
        compile_model(model, tokenizer, options.texts, path)
        print(f"Compiled once, to a file of {path.stat().st_size / 1e6:.0f} MB")
        if options.address:
            import ray

            stack.enter_context(ray.init(options.address))
        else:
            stack.enter_context(local_cluster(options.workers))
        rows = embed(options.texts, path, tokenizer, options.workers)
    embeddings = np.stack([row["embedding"] for row in rows])
    workers = len({row["worker"] for row in rows})
    print(f"Embedded {len(rows)} texts, each as {embeddings.shape[1]} numbers; workers: {workers}")
    if options.output:
        np.save(options.output, embeddings)


if __name__ == "__main__":
    main()
