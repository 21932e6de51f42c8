"""Finds a Hugging Face model on disk or downloads it, and gives up quickly without a network."""

import contextlib
import functools
import threading
import urllib.error
import urllib.request
from pathlib import Path

from huggingface_hub import constants, snapshot_download

WEIGHTS = "model.safetensors"
FILES = [WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json"]
PATIENCE_SECONDS = 5


def find_model(repository: str) -> Path | None:
    """The folder that holds the model's files, or None if they cannot be had."""
    for offline in (True, False):
        if offline or is_reachable():
            with contextlib.suppress(OSError):
                folder = Path(
                    snapshot_download(repository, allow_patterns=FILES, local_files_only=offline)
                )
                if (folder / WEIGHTS).exists():
                    return folder
    return None


@functools.cache
def is_reachable() -> bool:
    """Asks once, where the hub's own client would retry for minutes."""
    if constants.HF_HUB_OFFLINE:
        return False
    answered = threading.Event()

    def ask() -> None:
        request = urllib.request.Request(constants.ENDPOINT, method="HEAD")
        try:
            urllib.request.urlopen(request, timeout=PATIENCE_SECONDS).close()
        except urllib.error.HTTPError:
            pass  # A mirror may serve models and no front page.
        except OSError:
            return
        answered.set()

    # A socket's timeout does not cover the lookup of the name.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return answered.is_set()
