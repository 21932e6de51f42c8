"""Checks that an installed Ferrule works through both entry points, with no LLVM of the system.

It leaves model.ferrule, which maps float32[5, 20] to float32[5, 30], in the current folder.
"""

import sys
from pathlib import Path

import torch


@torch.no_grad()
def main() -> None:
    model = torch.nn.Sequential(torch.nn.Linear(20, 30), torch.nn.GELU()).eval()
    x = torch.randn(5, 20)
    # Before any import of Ferrule, so that torch must find the backend by its entry point.
    compiled = torch.compile(model, backend="ferrule", options={"fallback": False})
    torch.testing.assert_close(compiled(x), model(x))

    import ferrule

    fast = ferrule.optimize(model, (x,))
    torch.testing.assert_close(fast(x), model(x))
    fast.save("model.ferrule")
    assert Path(ferrule.__file__).is_relative_to(sys.prefix), ferrule.__file__
    mapped = Path("/proc/self/maps").read_text()
    assert "/libLLVM" not in mapped and "/libMLIR" not in mapped


if __name__ == "__main__":
    main()
