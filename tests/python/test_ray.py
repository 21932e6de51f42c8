"""The Ray Data example, on a local cluster that it starts itself."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_matches

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="install ray[data]")
def test_workers_give_eagers_embeddings(tmp_path, monkeypatch):
    sentences = (EXAMPLES / "sentences.txt").read_text().splitlines()
    # Blocks of 17 rows, so that some batches have one. The lengths vary between batches.
    texts = [" ".join(sentences[line % 11 :][: 1 + line // 100]) for line in range(16 * 17)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    command = [EXAMPLES / "ray_embeddings.py", "texts.txt", "--built-in", "--output", "out.npy"]
    done = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert f"Embedded {len(texts)} texts" in done.stdout

    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("ray_embeddings")
    model, tokenizer = example.choose_model(texts, built_in=True)
    with torch.no_grad():
        expected = model(*map(torch.from_numpy, example.tokenize(tokenizer, texts).values()))
    assert_matches(torch.from_numpy(np.load(tmp_path / "out.npy")), expected)
