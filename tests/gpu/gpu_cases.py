"""A small program for each kind of GPU kernel, with sizes that no tile divides.

As a script it checks some in a process of its own, for drivers that are chosen by the environment.
"""

import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from support import assert_matches, in_float64
from torch import nn, randn

import ferrule

HERE = Path(__file__).parent


def elements(x, y, n):
    x[1:3] += y
    mixed = F.gelu(x).half().float().sin() + x.bfloat16().float()
    return mixed, (n * 77 // 5 % 9).to(torch.int8) << 5, x > y, (x * 9).long()


def in_double(x):
    return x.lgamma(), x @ x.T


def rows(x):
    return F.layer_norm(x, x.shape[-1:]).softmax(-1)


def reductions(x):
    return x.sum(), x.sum(0), x.amax(1), x.argmax(1)


def products(a, b, c):
    return (a @ b).tanh(), c.mT @ b.mT[: c.shape[1]]


def thin_products(a, b, c):
    return a @ b, a @ c.T


def linear_layers():
    return nn.Sequential(nn.Linear(37, 43), nn.Tanh(), nn.Linear(43, 5))


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 20, 3, 2, 1), nn.BatchNorm2d(20), nn.ReLU()),
        nn.Conv2d(20, 20, 3, padding=1, groups=20),
        *(nn.Conv2d(20, 18, 3, groups=2, padding=2), nn.MaxPool2d(2)),
    ).eval()


def attention(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    return attend(q, k, v, mask), attend(q, k, v, is_causal=True)


def ordered(x, index):
    return x.cumsum(1), x.sort(1), x.index_add(0, index, x), x[index]


def sparse(s, x, v):
    return s @ x, s @ v, (s @ (x * (x > 1)).to_sparse_csr()).to_dense()


def measured(x):
    kept = x[x > 0]
    return torch.cond(kept.sum() > 0, lambda y: y * 2, lambda y: y - 1, (x,)), kept


CASES = {
    "elements": lambda: (elements, randn(37, 19), randn(19), torch.arange(-50, 50)),
    "float64": lambda: (in_double, randn(9, 11).double()),
    "rows": lambda: (rows, randn(7, 200)),
    "reductions": lambda: (reductions, randn(70, 150)),
    "products": lambda: (products, randn(70, 37), randn(37, 43), randn(2, 21, 19)),
    "thin products": lambda: (thin_products, randn(3, 133), randn(133, 41), randn(27, 133)),
    "linear layers": lambda: (linear_layers(), randn(2, 7, 37)),
    "convolutions": lambda: (convolutions(), randn(2, 3, 11, 9)),
    "attention": lambda: (
        *(attention, randn(1, 2, 20, 12), randn(1, 2, 70, 12), randn(1, 2, 70, 9)),
        randn(20, 70) > 0,
    ),
    "ordered": lambda: (ordered, randn(3, 300), torch.tensor([1, 1, 0])),
    "sparse": lambda: (sparse, randn(30, 90).relu().to_sparse_csr(), randn(90, 20), randn(90)),
    "measured": lambda: (measured, randn(333)),
    "sweep": lambda: (torch.linalg.inv, randn(3, 9, 9) + 5 * torch.eye(9)),
}


def build(name):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        function, *args = CASES[name]()
    return function, tuple(args)


def check(name, target, **options):
    (function, args), (_, own) = build(name), build(name)
    fast = ferrule.optimize(function, args, target=target, **options)
    exact = None if name == "sparse" else in_float64(function, *copy.deepcopy(args))
    with torch.no_grad():
        assert_matches(fast(*args), function(*own), exact, where=name)
    assert_matches(args[0].to_dense(), own[0].to_dense(), where=f"{name}: the first argument")


def in_process(environment, *arguments):
    """Runs Python with these variables, and these tests' modules on its path."""
    path = os.pathsep.join(map(str, (HERE, HERE.parent / "python", HERE.parents[1])))
    environment = os.environ | {"PYTHONPATH": path} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


if __name__ == "__main__":
    for case in sys.argv[2:]:
        check(case, sys.argv[1])
