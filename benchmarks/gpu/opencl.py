"""The OpenCL target: matmuls against CLBlast, and a model against its operators one by one."""

import statistics

import torch

import ferrule
from benchmarks.catalogue import CATALOGUE
from benchmarks.gpu.clblast import Blas
from benchmarks.gpu.turns import check, median_seconds, verdict
from benchmarks.kernels.limits import SHAPES
from benchmarks.tables import table
from benchmarks.workload import Workload

# The rows, depth and columns of ResNet-18's convolutions, as products.
RESNET18 = [(3136, 576, 64), (784, 1152, 128), (196, 2304, 256), (49, 4608, 512)]
MODELS = {
    "minilm": [*SHAPES["minilm"][:2], (128, 1536, 384)],
    "distilgpt2": [(64, 768, 2304), (64, 3072, 768), (64, 768, 50257), (1, 768, 3072)],
    "resnet18": RESNET18,
}


def heading() -> str:
    return f"On the OpenCL device {torch.ferrule.get_device_name()}."


def _product_seconds(blas: Blas, m: int, k: int, n: int) -> dict[str, float]:
    a, b = torch.randn(m, k), torch.randn(k, n)
    operands = a.to("ferrule"), b.to("ferrule")
    fast = ferrule.optimize(torch.matmul, operands, target="opencl")
    multiply, fetch = blas.product(a, b)
    multiply()
    check([fast(*operands), fetch()], [a @ b] * 2)
    ours = {"ours": lambda: (fast(*operands), torch.ferrule.synchronize())}
    return median_seconds(ours | {"theirs": multiply})


def matmuls() -> str:
    ferrule.enable_device()
    blas, lines, ratios = Blas(torch.ferrule.get_device_name()), [], []
    for model, shapes in MODELS.items():
        for m, k, n in shapes:
            seconds = _product_seconds(blas, m, k, n)
            rates = (f"{2 * m * k * n / seconds[name] / 1e9:.1f}" for name in ("theirs", "ours"))
            ratios.append(seconds["theirs"] / seconds["ours"])
            lines.append([model, f"{m} x {k} x {n}", *rates, f"{ratios[-1]:.2f}x"])
    mean = statistics.geometric_mean(ratios)
    lines.append(["geometric mean", f"at least 1x: {verdict(mean >= 1)}", "", "", f"{mean:.2f}x"])
    header = ["model", "rows x depth x columns", "CLBlast, GFLOP/s", "`optimize`", "speed-up"]
    return f"{heading()}\n\n{table(header, lines)}"


def fusion() -> str:
    ferrule.enable_device()
    workload = Workload(CATALOGUE["minilm"])
    expected, _ = workload.reference(1)
    model, inputs = workload.module.to("ferrule"), [x.to("ferrule") for x in workload.inputs(1)]
    fast = ferrule.optimize(model, (inputs,), target="opencl")
    calls = {"eager": model, "optimize": fast}
    for call in calls.values():
        check(call(inputs), expected)
    eager, compiled = median_seconds(
        {name: lambda f=f: (f(inputs), torch.ferrule.synchronize()) for name, f in calls.items()}
    ).values()
    line = [f"minilm 1x{workload.entry.size}", f"{eager * 1e3:.0f}", f"{compiled * 1e3:.0f}"]
    line += [f"{eager / compiled:.2f}x", f"at least 1.5x: {verdict(eager / compiled >= 1.5)}"]
    header = ["model", "operator by operator, ms", "`optimize`, ms", "speed-up", "target"]
    return f"{heading()}\n\n{table(header, [line])}"
