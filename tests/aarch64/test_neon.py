"""Files saved for NEON, run by an AArch64 ferrule-run under qemu-user, against eager.

`make test-aarch64` builds that program and runs these tests.
"""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from operator_cases import GROUPS
from safetensors.torch import load_file, save_file
from support import assert_matches, in_float64
from torch import nn
from torch.utils._pytree import tree_leaves

import ferrule

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build-aarch64"
# The Cortex-A53 has nothing beyond the first version of the architecture.
QEMU = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", "/usr/aarch64-linux-gnu"]
TOOL = [*QEMU, BUILD / "tools/ferrule-run"]


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def arrays_of(tensor):
    if tensor.layout == torch.sparse_csr:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.indices(), tensor.values()] if tensor.is_sparse else [tensor]


def write(tensor, stem):
    if tensor.dtype == torch.bfloat16:
        save_file({"tensor": tensor.contiguous()}, stem)
    else:
        with stem.open("wb") as file:
            np.save(file, tensor.numpy())
    return stem


def read(folder, name):
    if (folder / f"{name}.npy").exists():
        return torch.from_numpy(np.load(folder / f"{name}.npy"))
    return load_file(folder / f"{name}.safetensors")[name]


def run_emulated(path, args, tool=TOOL):
    arrays = [array for argument in args for array in arrays_of(argument)]
    files = [write(array, path.with_name(f"input{i}")) for i, array in enumerate(arrays)]
    folder = path.with_name("outputs")
    output_of(*tool, path, *files, "--threads", "3", "--output", folder)
    outputs = json.loads(output_of(*TOOL, path, "--json"))["outputs"]
    return [read(folder, output["name"].replace("/", "_")) for output in outputs]


def compare(path, model, args):
    actual, exact = run_emulated(path, args), in_float64(model, *args)
    leaves = tree_leaves(model(*args))
    # An argument that is returned is no output of the file.
    kept = [i for i, leaf in enumerate(leaves) if all(leaf is not argument for argument in args)]
    assert_matches(
        actual, [leaves[i] for i in kept], lambda: [tree_leaves(exact())[i] for i in kept]
    )


@pytest.fixture
def check(tmp_path):
    @torch.no_grad()
    def check(model, example, *others, dynamic_shapes=None):
        path = tmp_path / "model.ferrule"
        fast = ferrule.optimize(model, example, dynamic_shapes=dynamic_shapes)
        fast.save(path, instruction_sets=["neon"])
        for args in (example, *others):
            compare(path, model, args)

    return check


def whole_numbers(*shape):
    """Sums of their products are exact in every dtype, in any order."""
    return torch.randint(-2, 3, shape).float()


# That group depends on its argument's storage offset, so it cannot be saved.
@pytest.mark.parametrize("name", [name for name in GROUPS if name != "views"])
def test_operators(check, name):
    check(GROUPS[name].compute, GROUPS[name].make(3))


def test_matmul_at_varying_sizes(check):
    model = nn.Sequential(nn.Linear(300, 70), nn.GELU(), nn.LayerNorm(70), nn.Linear(70, 5)).eval()
    check(model, *[(torch.randn(rows, 300),) for rows in (7, 1, 50)], dynamic_shapes=True)


def test_convolutions(check):
    model = nn.Sequential(
        nn.Conv2d(3, 18, 5, stride=2, padding=2),
        nn.BatchNorm2d(18),
        nn.ReLU(),
        nn.Conv2d(18, 18, 3, padding=1, groups=18),
        nn.Conv2d(18, 33, 3),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(33, 4, 3, stride=2),
    )
    check(model.eval(), (torch.randn(2, 3, 23, 29),))


def test_attention(check):
    def attend(q, k, v):
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return causal, F.scaled_dot_product_attention(q, k, v, attn_mask=k[0, 0, :, :1].t() > -1)

    check(attend, tuple(torch.randn(2, 3, 270, 24) for _ in "qkv"))


def test_transformer_layer(check):
    model = nn.TransformerEncoderLayer(48, 4, 100, batch_first=True).eval()
    check(model, (torch.randn(2, 19, 48),))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(check, dtype):
    def compute(a, b, wide, every):
        casts = wide.to(dtype), wide.double().to(dtype), every.float(), every.isnan()
        return a @ b, (a * 3 + 1).relu(), a.amax(1), a.sum(0), every * 3, casts

    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = torch.randn(1001) * 10.0 ** torch.randint(-9, 9, (1001,))
    check(compute, (whole_numbers(13, 37).to(dtype), whole_numbers(37, 21).to(dtype), wide, every))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_transcendental_functions(check, dtype):
    names = "exp expm1 log log1p log2 sin cos tan asin acos atan sinh cosh tanh erf erfc lgamma"

    def compute(x):
        return [getattr(torch, name)(x) for name in names.split()], x.abs() ** x, x.softmax(0)

    check(compute, (torch.linspace(-6.1, 6.3, 403, dtype=dtype),))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_sparse_arguments(check, layout):
    def compute(s, dense):
        return s @ dense, s @ dense[:, 0], (s @ s).to_dense(), (s * (dense @ dense.t())).to_dense()

    def make(density):
        matrix = torch.randn(60, 60) * (torch.rand(60, 60) < density)
        return matrix.to_sparse(layout=layout), torch.randn(60, 19)

    check(compute, make(0.1), make(0.4))


def test_a_kernel_reports_a_bad_index(tmp_path):
    path, table = tmp_path / "model.ferrule", torch.randn(4, 3)
    fast = ferrule.optimize(lambda x, i: x[i], (table, torch.tensor([1, 2])))
    fast.save(path, instruction_sets=["neon"])
    with pytest.raises(AssertionError, match="index out of range"):
        run_emulated(path, (table, torch.tensor([1, 4])))


def test_each_processor_refuses_the_code_of_the_other(tmp_path):
    fast = ferrule.optimize(lambda x: x + 1, (torch.zeros(3),))
    for tool, foreign in (TOOL, "avx2"), ([ROOT / "python/ferrule/bin/ferrule-run"], "neon"):
        fast.save(tmp_path / "model.ferrule", instruction_sets=[foreign])
        done = subprocess.run([*tool, tmp_path / "model.ferrule"], capture_output=True, text=True)
        assert done.returncode == 3 and foreign in done.stderr


@pytest.mark.parametrize("library", ["libferrule_runtime.so", "libferrule_runtime.a"])
def test_c_example(tmp_path, library):
    output_of("cmake", "--install", BUILD, "--strip", "--prefix", tmp_path)
    (installed,) = tmp_path.rglob(library)
    assert installed.stat().st_size < 1_000_000
    includes = [f"-I{tmp_path}/include", f"-I{tmp_path}/include/ferrule/third_party"]
    link = [installed, "-lm", f"-Wl,-rpath,{installed.parent}", "-o", tmp_path / "predict"]
    output_of("aarch64-linux-gnu-gcc", *includes, ROOT / "examples/c/predict.c", *link)

    model, x = nn.Linear(4, 3).eval().requires_grad_(False), torch.randn(1, 4)
    ferrule.optimize(model, (x,)).save(tmp_path / "model.ferrule", instruction_sets=["neon"])
    numbers = map(repr, x[0].tolist())
    printed = output_of(*QEMU, tmp_path / "predict", tmp_path / "model.ferrule", *numbers)
    assert_matches(torch.tensor([[float(number) for number in printed.split()]]), model(x))


@pytest.mark.parametrize("cpu", ["cortex-a53", "neoverse-n1"])  # without and with dot products
@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("rows", [1, 11])
def test_lower_precision_agrees_with_this_machine(rows, precision, cpu, tmp_path):
    linear, convolution = nn.Linear(1100, 150), nn.Conv2d(16, 20, 3, padding=1)
    linear.weight.data[:8] = linear.weight[:8, :1].sign()  # the largest sums that 16 bits may hold
    args = torch.randn(rows, 1100).sign(), torch.randn(2, 16, 5, rows)
    fast = ferrule.optimize(lambda x, y: (linear(x), convolution(y)), args, precision=precision)
    fast.save(tmp_path / "model.ferrule", instruction_sets=["neon"])
    tool = [cpu if word == "cortex-a53" else word for word in TOOL]
    assert_matches(run_emulated(tmp_path / "model.ferrule", args, tool), list(fast(*args)))
