"""The ways to run a model: Ferrule's entry points and their peers.

Each `build` is called in a process of its own, where it may change global settings.
"""

import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.workload import Workload

Call = Callable[[list[torch.Tensor]], Sequence[Any]]

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ferrule-benchmarks"
# The first opset with an attention operator, which both of its readers run faster than the parts.
ONNX_OPSET = 23


@dataclass(frozen=True)
class Runner:
    build: Callable[[Workload, int], Call]  # for a batch size, and torch's current thread count
    any_batch: bool = False  # whether the result serves other batch sizes too
    any_threads: bool = False
    reads_onnx: bool = False
    uses_inductor: bool = False
    measures: bool = False  # while it builds


def use_compile_caches(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["FERRULE_CACHE_DIR"] = str(folder / "ferrule")


def onnx_file(workload: Workload, batch: int) -> Path:
    entry = workload.entry
    name = f"{entry.name}-{batch}x{entry.size}"
    return CACHE / f"onnx{ONNX_OPSET}-torch{torch.__version__}" / name / "model.onnx"


def export_onnx(workload: Workload, batch: int) -> None:
    """Writes `onnx_file` with fixed shapes, which let its readers fold the most."""
    path = onnx_file(workload, batch)
    if path.exists():
        return
    draft = path.parent.with_suffix(f".{os.getpid()}")
    draft.mkdir(parents=True)
    try:
        example = (workload.inputs(batch),)
        torch.onnx.export(
            workload.module, example, draft / path.name, opset_version=ONNX_OPSET, verbose=False
        )
        draft.rename(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _eager(workload: Workload, batch: int) -> Call:
    return torch.inference_mode()(workload.module.__call__)


def _inductor(workload: Workload, batch: int, *, freezing: bool, mode: str | None = None) -> Call:
    from torch._inductor import config

    config.freezing = freezing
    return torch.compile(workload.module, mode=mode)


def _aot_inductor(workload: Workload, batch: int) -> Call:
    """The number of threads is compiled in, so each has a package of its own."""
    name = f"{workload.entry.name}-{batch}x{workload.entry.size}-{torch.get_num_threads()}"
    vectors = torch.backends.cpu.get_cpu_capability()
    path = CACHE / f"aoti-{vectors}-torch{torch.__version__}" / f"{name}.pt2"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        program = torch.export.export(workload.module, (workload.inputs(batch),))
        draft = path.with_suffix(f".{os.getpid()}.pt2")
        # The shared cache would keep two more copies of the weights.
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(draft), inductor_configs={"freezing": True}
            )
        draft.rename(path)
    call = torch._inductor.aoti_load_package(str(path), run_single_threaded=True)
    # It has unpacked the weights into a folder, which a worker that is killed would leave behind.
    for folder in set(re.findall(r"/\S*/aotinductor_\w+", Path("/proc/self/maps").read_text())):
        shutil.rmtree(folder)
    return call


def _onnxruntime(workload: Workload, batch: int) -> Call:
    return run_onnxruntime(onnx_file(workload, batch))


def run_onnxruntime(path: Path) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return lambda tensors: session.run(
        None, {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
    )


def _openvino(workload: Workload, batch: int) -> Call:
    return run_openvino(onnx_file(workload, batch), "f32")


def run_openvino(path: Path, precision: str, change: Callable[[Any], Any] | None = None) -> Call:
    # With this module present, importing OpenVINO reports to an analytics service.
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than it is given
    }
    core = openvino.Core()
    model = core.compile_model(change(core.read_model(path)) if change else path, "CPU", settings)
    request = model.create_infer_request()
    return lambda tensors: request.infer(
        [tensor.numpy() for tensor in tensors], share_inputs=True, share_outputs=True
    ).to_tuple()


def _optimize(workload: Workload, batch: int) -> Call:
    import ferrule

    return ferrule.optimize(workload.module, (workload.inputs(batch),))


def _optimize_dynamic(workload: Workload, batch: int) -> Call:
    import ferrule

    example, dynamic_shapes = workload.dynamic_example()
    return ferrule.optimize(workload.module, (example,), dynamic_shapes=dynamic_shapes)


def _backend(workload: Workload, batch: int) -> Call:
    return torch.compile(workload.module, backend="ferrule", options={"fallback": False})


RUNNERS = {
    "eager": Runner(_eager, any_batch=True, any_threads=True),
    "inductor": Runner(functools.partial(_inductor, freezing=True), uses_inductor=True),
    "autotune": Runner(
        functools.partial(_inductor, freezing=True, mode="max-autotune"),
        uses_inductor=True,
        measures=True,
    ),
    "aoti": Runner(_aot_inductor, uses_inductor=True),
    "onnxruntime": Runner(_onnxruntime, reads_onnx=True),
    "openvino": Runner(_openvino, reads_onnx=True),
    "optimize": Runner(_optimize, any_threads=True),
    "dynamic": Runner(_optimize_dynamic, any_batch=True, any_threads=True),
    "backend": Runner(_backend),
    "compile": Runner(functools.partial(_inductor, freezing=False), uses_inductor=True),
}
