"""llama.cpp's server, on the same float32 weights and with a float32 cache."""

import contextlib
import ctypes
import http.client
import json
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.generation.tasks import Task
from benchmarks.runners import CACHE
from benchmarks.worker import PR_SET_PDEATHSIG

ARCHITECTURES = {"gpt2": "GPT2", "llama": "LLAMA"}
_START_SECONDS = 60


def start(task: Task, threads: int) -> Callable[[int], list[int]]:
    program = shutil.which("llama-server")
    if program is None:
        raise FileNotFoundError("llama-server is not on PATH; install llama.cpp")
    path = CACHE / "gguf" / f"{task.entry.name}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _convert(task, path.with_suffix(".draft"))
        path.with_suffix(".draft").replace(path)
    address = str(path.with_suffix(".sock"))
    Path(address).unlink(missing_ok=True)
    options = f"-t {threads} -c 512 -np 1 -ctk f32 -ctv f32 --cache-ram 0 --log-disable"
    server = subprocess.Popen(
        [program, "-m", path, "--host", address, *options.split()],
        preexec_fn=lambda: ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    )

    def generate(count: int) -> list[int]:
        request = {"prompt": task.input[0].tolist(), "n_predict": count, "cache_prompt": False}
        request |= {"samplers": ["top_k"], "top_k": 1, "return_tokens": True, "ignore_eos": True}
        return _post(address, request)["tokens"]

    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, KeyError):  # it is still loading
            generate(1)
            return generate
        time.sleep(0.2)
    raise RuntimeError("llama-server did not start")


def _post(address: str, request: dict[str, Any]) -> Any:
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(address)
        connection.request("POST", "/completion", json.dumps(request))
        return json.load(connection.getresponse())


def _convert(task: Task, path: Path) -> None:
    import gguf

    model, config = task.model, task.model.config
    architecture = gguf.MODEL_ARCH[ARCHITECTURES[config.model_type]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _describe(writer, task)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if type(owner).__name__ == "Conv1D" and weight.ndim == 2:
            weight = weight.T
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(stored, weight.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, task: Task) -> None:
    config = task.model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_rope_freq_base(getattr(config, "rope_parameters", vars(config))["rope_theta"])
    # Prompts arrive as numbers, so the words need only differ. Requests forbid the end of the text,
    # which must therefore not be the model's own.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([f"w{token}" for token in range(config.vocab_size)])
    writer.add_token_merges(["w 0"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
