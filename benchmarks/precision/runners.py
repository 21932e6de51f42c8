"""The ways to run a model at each precision. Each is built in a process of its own."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from benchmarks import runners
from benchmarks.runners import Call, Runner
from benchmarks.workload import Workload


def _optimize(workload: Workload, batch: int, *, precision: str | None) -> Call:
    import ferrule

    return ferrule.optimize(workload.module, (workload.inputs(batch),), precision=precision)


def _under_autocast(build: Callable[[Workload, int], Call], workload: Workload, batch: int) -> Call:
    # The worker never leaves the region, so eager keeps the weights that it has rounded.
    torch.autocast("cpu", torch.bfloat16).__enter__()
    return build(workload, batch)


def _eager_bf16(workload: Workload, batch: int) -> Call:
    return torch.inference_mode()(workload.module.bfloat16().__call__)


def _eager_int8(workload: Workload, batch: int) -> Call:
    """PyTorch quantises only `nn.Linear`, so GPT-2's own layers are turned into those first."""
    from torch.ao import quantization

    for name, layer in list(workload.module.named_modules()):
        if isinstance(layer, Conv1D):
            linear = torch.nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            workload.module.set_submodule(name, linear)
    settings = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
    return quantization.quantize_dynamic(workload.module, settings)


def _onnxruntime_int8(workload: Workload, batch: int) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import quantize_dynamic

    source = runners.onnx_file(workload, batch)
    # ONNX Runtime advises 7-bit weights where its products could saturate.
    saturates = torch.backends.cpu.get_cpu_capability().startswith("AVX") and (
        "vnni" not in Path("/proc/cpuinfo").read_text()
    )
    path = source.with_name(f"int{7 if saturates else 8}.onnx")
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        quantize_dynamic(source, draft, ["MatMul"], per_channel=True, reduce_range=saturates)
        draft.rename(path)
    return runners.run_onnxruntime(path)


def _openvino_bf16(workload: Workload, batch: int) -> Call:
    return runners.run_openvino(runners.onnx_file(workload, batch), "bf16")


def _openvino_int8(workload: Workload, batch: int) -> Call:
    """NNCF quantises the weights, and OpenVINO then quantises activations at each call."""

    def compress(model: Any) -> Any:
        import nncf

        return nncf.compress_weights(model)

    return runners.run_openvino(runners.onnx_file(workload, batch), "f32", compress)


def _ours(precision: str) -> dict[str, Runner]:
    return {
        "optimize": Runner(functools.partial(_optimize, precision=precision)),
        "float32": Runner(functools.partial(_optimize, precision=None)),
    }


RUNNERS = {
    "bf16": {
        "eager": Runner(_eager_bf16),
        "inductor": Runner(functools.partial(_under_autocast, runners.RUNNERS["inductor"].build)),
        "openvino": Runner(_openvino_bf16, reads_onnx=True),
        **_ours("bf16"),
    },
    "int8": {
        "eager": Runner(_eager_int8),
        "onnxruntime": Runner(_onnxruntime_int8, reads_onnx=True),
        "openvino": Runner(_openvino_int8, reads_onnx=True),
        **_ours("int8"),
    },
}
