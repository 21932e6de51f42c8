"""Only the compat layer knows torch's private names, and no one operator is indispensable."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ferrule

PACKAGE = Path(ferrule.__file__).parent
# Those of `sys`, of named tuples, and the hooks that nn.Module documents for its subclasses.
PUBLIC = {"_getframe", "_asdict", "_fields", "_make", "_replace"}
PUBLIC |= {"_load_from_state_dict", "_save_to_state_dict"}
REFLECTION = ("getattr", "hasattr", "setattr")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_operator(name):
    return name != "_version" and hasattr(torch.ops.aten, name)


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("ferrule"):
            yield from (alias.name for alias in node.names)


def is_foreign(owner, name, own):
    """An operator's name may start with an underscore, and `aten` may name a missing one."""
    if not is_private(name) or name.startswith("_ferrule") or owner == "aten":
        return name == "node" or (owner, name) == ("torch", "ops")
    is_ours = name in own and owner.partition(".")[0] != "torch"
    return not (is_ours or name in PUBLIC or is_operator(name))


def private_uses(tree, own):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Attribute(ast.Name("torch"), "ops"), "ferrule"):
                node.value.attr = "own_operators"
            case ast.Attribute(owner, name) if is_foreign(ast.unparse(owner), name, own):
                yield node
            case ast.Call(ast.Name(function), [owner, ast.Constant(str(name)), *_]):
                if function in REFLECTION and is_foreign(ast.unparse(owner), name, own):
                    yield node
            case ast.Import() | ast.ImportFrom():
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for path in ((prefix + alias.name).split(".") for alias in node.names):
                    if path[0] == "torch" and (
                        any(map(is_private, path)) or "experimental" in path
                    ):
                        yield node


def version_tests(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and "torch.__version__" in ast.unparse(node):
            yield node
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch.__version__":
            yield from [node] * (node.attr in ("split", "startswith"))


def test_private_names_and_versions_stay_in_the_layer():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    own = {name for tree in trees.values() for name in own_names(tree)}
    found = []
    for path, tree in trees.items():
        in_layer = path.name.startswith("_compat")
        nodes = [*version_tests(tree), *(() if in_layer else private_uses(tree, own))]
        found += [f"{path.name}:{node.lineno} {ast.unparse(node)}" for node in nodes]
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.fx.experimental import symbolic_shapes",
        "torch._own()",
        "operator._schema",
        "tensor._version",
        "size.node",
        "getattr(tensor, '_base', None)",
        "torch.ops.aten.add.Tensor",
        "torch.__version__ >= '2.7'",
        "torch.__version__.startswith('2.6')",
    ],
)
def test_a_stray_is_noticed(source):
    tree = ast.parse(source)
    assert [*private_uses(tree, {"_own"}), *version_tests(tree)]


# Torch itself keeps its operators here, since a torch without one would not use it either.
WITHOUT_OPERATORS = """
import importlib, pkgutil, sys, types
import torch, torch._dynamo
import ferrule

class Packets:
    def __getattr__(self, name):
        return object()

real = torch.ops
aten = Packets() if sys.argv[1] == "overloads" else object()
torch.ops = types.SimpleNamespace(aten=aten, prim=real.prim, ferrule=real.ferrule)
import ferrule._compat_operators
torch.ops = real
for module in pkgutil.walk_packages(ferrule.__path__, "ferrule."):
    if not module.name.endswith("__main__") and "libferrule" not in module.name:
        importlib.import_module(module.name)

x = torch.randn(3, 4)
plain = lambda x: (x @ x.T).softmax(1) + 1
torch.testing.assert_close(ferrule.optimize(plain, (x,))(x), plain(x))
try:
    ferrule.optimize(lambda x: x.mul_(2), (x,))
except ferrule.UnsupportedError as error:
    print(error)
"""


@pytest.mark.parametrize("hidden", ["packets", "overloads"])
def test_only_a_model_that_needs_a_missing_operator_is_refused(hidden):
    command = [sys.executable, "-c", WITHOUT_OPERATORS, hidden]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Ferrule needs aten\.\w+\.default here, and torch \S+ lacks it", done.stdout)
