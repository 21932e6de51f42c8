"""Triton carries an LLVM of its own. Both compile in one process, whichever comes first."""

import importlib.util
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="Triton is not installed"
)

# Triton reads a kernel's source, so this must be a file. It compiles for a GPU without having one.
SCRIPT = """
import os, sys

def use_triton(size):
    global tl
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def halve(values, SIZE: tl.constexpr):
        places = values + tl.arange(0, SIZE)
        tl.store(places, tl.load(places) * 0.5)

    signature = {"values": "*fp32", "SIZE": "constexpr"}
    source = triton.compiler.ASTSource(halve, signature, {"SIZE": size})
    stages = triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm
    assert "fmul" in stages["llir"] and "st.global" in stages["ptx"]

def use_ferrule(size):
    import ferrule
    import torch

    # A sum of sparse tensors also runs the passes of MLIR.
    def model(x, s):
        return torch.softmax((s + s.t()) @ x, 1)

    arguments = torch.randn(size, 3), torch.randn(size, size).relu().to_sparse()
    torch.testing.assert_close(ferrule.optimize(model, arguments)(*arguments), model(*arguments))
    assert "libferrule_compiler" in open("/proc/self/maps").read()

def load_ferrule():
    from ferrule import _native
    assert _native.operators() and "triton" not in sys.modules

def load_triton():
    # With its symbols offered to every library that is loaded later.
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | os.RTLD_GLOBAL)
    import triton._C.libtriton
    sys.setdlopenflags(flags)

first, second = sys.argv[1:]
globals()[f"load_{first}"]()
for size in (8, 16):
    globals()[f"use_{first}"](size)
    globals()[f"use_{second}"](size)
print("done")
"""


@pytest.mark.parametrize("order", [("triton", "ferrule"), ("ferrule", "triton")], ids="-".join)
def test_both_compile_in_turn(order, tmp_path):
    script = tmp_path / "both.py"
    script.write_text(SCRIPT)
    caches = {
        "TRITON_CACHE_DIR": tmp_path / "triton-cache",
        "FERRULE_CACHE_DIR": tmp_path / "cache",
    }
    result = subprocess.run(
        [sys.executable, script, *order], env=os.environ | caches, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
