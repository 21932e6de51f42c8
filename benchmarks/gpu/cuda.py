"""The CUDA target against eager and Inductor, at batch 1."""

import contextlib

import torch

import ferrule
from benchmarks.catalogue import CATALOGUE, Unavailable
from benchmarks.gpu.turns import check, median_seconds
from benchmarks.tables import table
from benchmarks.workload import Workload

MODELS = ("minilm", "distilgpt2", "resnet50")


def _line(workload: Workload) -> list[str]:
    expected, _ = workload.reference(1)
    model, inputs = workload.module.cuda(), [x.cuda() for x in workload.inputs(1)]
    calls = {
        "eager": model,
        "inductor": torch.compile(model),
        "optimize": ferrule.optimize(model, (inputs,), target="cuda"),
    }
    for call in calls.values():
        check(call(inputs), expected)
    *peers, ours = median_seconds(
        {name: lambda f=f: (f(inputs), torch.cuda.synchronize()) for name, f in calls.items()}
    ).values()
    times = (f"{seconds * 1e3:.2f}" for seconds in (*peers, ours))
    return [f"{workload.entry.name} 1x{workload.entry.size}", *times, f"{min(peers) / ours:.2f}x"]


def models() -> str:
    if not torch.cuda.is_available():
        raise Unavailable("there is no NVIDIA GPU")
    torch.backends.cudnn.allow_tf32 = False
    lines = []
    for name in MODELS:
        with contextlib.suppress(Unavailable):
            lines.append(_line(Workload(CATALOGUE[name])))
    header = ["model", "eager, ms", "Inductor", "`optimize`", "speed-up"]
    return f"On {torch.cuda.get_device_name()}.\n\n{table(header, lines)}"
