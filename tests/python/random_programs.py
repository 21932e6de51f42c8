"""Generates random programs from a seed, and compares Ferrule with eager on them.

    python tests/python/random_programs.py --seconds 600 --first 1000

A failure prints its seed and the program's source.
"""

import argparse
import itertools
import random
import sys
import time
import traceback

import torch
from support import assert_matches, assert_same_aliasing, via_backend

import ferrule

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33, 50]
LARGEST = 40_000

# In a template, a and b are tensors of the program, i and j are axes of a, and k is a small
# integer. A line that eager rejects is dropped. Nothing here turns a rounding error into a large
# one: the only comparison reads the argument x before any arithmetic.
VIEWS = [
    "{a}.transpose({i}, {j})",
    "{a}.unsqueeze({i})",
    "{a}.select({i}, -1)",
    "{a}[1:]",
    "{a}[..., ::{k}]",
    "{a}[..., : {a}.shape[-1] // 2 + 1]",
    "{a}.chunk(2, {i})[0]",
    "{a}.diagonal(0, {i}, {j})",
    "{a}.flatten({i})",
    "{a}.reshape(-1, {a}.shape[0])",
    "{a}.contiguous()",
]
COMPUTATIONS = [
    "{a} + {b}",
    "{a} - {k} * {b}",
    "{a} * {b}.tanh()",
    "{a} / ({b}.abs() + 1)",
    "torch.maximum({a}, {b})",
    "{a}.unsqueeze(-1) + {b}.flatten()[:{k}]",
    "{a}.expand({k}, *{a}.shape) * 0.5",
    "{a}.relu()",
    "{a}.sigmoid()",
    "torch.nn.functional.gelu({a})",
    "{a} / {a}.shape[{i}]",
    "{a} + torch.arange({a}.shape[-1])",
    "torch.where(positive, {a}, {b})",
    "{a}.masked_fill(positive, {k})",
    "{a}.double().sin().to({a}.dtype)",
    "{a}.sum({i})",
    "{a}.sum()",
    "{a}.mean({i}, keepdim=True)",
    "{a}.amax({i})",
    "{a}.var({i}, correction=0)",
    "{a}.cumsum({i})",
    "{a}.softmax({i})",
    "torch.nn.functional.layer_norm({a}, {a}.shape[-1:], eps=0.1)",
    "torch.cat([{a}, {b}], {i})",
    "{a}.flip({i})",
    "{a}.roll({k}, {i})",
    "torch.nn.functional.pad({a}, ({k}, 1), value=0.5)",
    "{a}.index_select({i}, torch.tensor([0, {a}.shape[{i}] - 1, 0]))",
    "{a}.gather({i}, picks({a}, {i}))",
    "{a}.scatter_add({i}, picks({a}, {i}), {a} * 0.25)",
    "{a}.clone()",
]
PRODUCTS = [
    "{a} @ {b} / 4",
    "{a} @ {b}.transpose(-1, -2) / 4",
    "{a} @ weight[: {a}.shape[-1], : {k} * 11]",
    "torch.nn.functional.linear({a}, weight[: {k} * 7, : {a}.shape[-1]], weight[0, : {k} * 7])",
    "attend({a}[None].tanh(), {b}[None].tanh(), {b}[None], is_causal={k} == 1)[0]",
    "attend({a}[None].tanh(), {a}[None, ..., :{k}, :].tanh(), {a}[None, ..., -{k}:, :])[0]",
]
WRITES = [
    "{a}.add_({b}.clone())",
    "{a}.mul_(0.5)",
    "{a}.copy_({b}.clone())",
    "{a}.clamp_(min=-0.5)",
    "{a}[..., ::2].fill_({k})",
    "{a}.select({i}, 0).sub_({b}.mean())",
    "{a}.masked_fill_(positive, -1.0)",
    "{a}.scatter_({i}, picks({a}, {i}).narrow({i}, 0, 1), {k})",
]
PRELUDE = ["positive = x > 0"]


def picks(tensor, axis):
    """Positions along an axis, with repeats, which the compiler cannot see through."""
    counts = torch.arange(tensor.numel()).view(tensor.shape)
    return (counts * counts + 1) % tensor.shape[axis]


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seed = seed
        self.axes = [self.random.choices("lmn", k=self.random.randint(1, 3)) for _ in range(3)]
        self.dynamic = self.random.random() < 0.5
        self.calls = [self._choose_call() for _ in range(3)]
        if not self.dynamic:
            self.calls = [self.calls[0], (self.calls[0][0], self.calls[1][1])]
        generator = torch.Generator().manual_seed(seed)
        self.weight = torch.randn(64, 64, generator=generator) / 4
        self.lines = list(PRELUDE)
        self.names = ["x", "y", "z"]
        for _ in range(self.random.randint(2, 12)):
            self._extend()
        self.results = {self.names[-1], *self.random.choices(self.names, k=2)}

    def source(self, lines=None, results=None):
        body = [*(lines or self.lines), f"return {', '.join(sorted(results or self.results))},"]
        return "def program(x, y, z):\n" + "".join(f"    {line}\n" for line in body)

    def function(self, lines=None, results=None, dtype=torch.float32):
        namespace = {"torch": torch, "weight": self.weight.to(dtype), "__name__": __name__}
        namespace |= {"picks": picks, "attend": torch.nn.functional.scaled_dot_product_attention}
        exec(compile(self.source(lines, results), f"program{self.seed}.py", "exec"), namespace)
        return namespace["program"]

    def arguments(self, call):
        """Made afresh each time, since a copy would lose the strides."""
        sizes, layouts = call
        generator = torch.Generator().manual_seed(self.seed)
        shapes = [[sizes[axis] for axis in axes] for axes in self.axes]
        return tuple(_tensor(*pair, generator) for pair in zip(shapes, layouts, strict=True))

    def _choose_call(self):
        while True:
            sizes = dict(zip("lmn", self.random.choices(SIZES, k=3), strict=True))
            if all(torch.Size(map(sizes.get, axes)).numel() < LARGEST for axes in self.axes):
                layouts = ["contiguous"] * 3 + ["transposed", "stepped", "offset"]
                return sizes, self.random.choices(layouts, k=3)

    def _extend(self):
        """Adds a line that is usable in every call."""
        templates = self.random.choices([VIEWS, COMPUTATIONS, PRODUCTS, WRITES], [3, 6, 2, 2])[0]
        name = f"v{len(self.lines)}"
        for _ in range(8):
            # Recent tensors are likelier, so that chains form.
            a, b = self.random.choices(self.names, range(1, len(self.names) + 1), k=2)
            i, j = self.random.choices([-2, -1, 0, 1], k=2)
            k = self.random.randint(1, 3)
            line = f"{name} = {self.random.choice(templates).format(a=a, b=b, i=i, j=j, k=k)}"
            if all(self._is_usable([*self.lines, line], name, call) for call in self.calls):
                self.lines.append(line)
                self.names.append(name)
                return

    def _is_usable(self, lines, name, call):
        """Whether eager accepts the last line, and its result is more than rounding noise."""
        try:
            (result,) = self.function(lines, [name])(*self.arguments(call))
            wide = [argument.double() for argument in self.arguments(call)]
            (exact,) = self.function(lines, [name], torch.float64)(*wide)
        except (RuntimeError, IndexError):
            return False
        if not 0 < result.numel() < LARGEST:
            return False
        scale = exact.square().mean().sqrt()
        return not 0 < scale < 0.05 and (result - exact).abs().max() <= 1e-5 * scale


def _tensor(shape, layout, generator):
    if layout == "transposed":
        return torch.randn(shape[::-1], generator=generator).permute(*reversed(range(len(shape))))
    if layout == "stepped":
        return torch.randn([*shape[:-1], 2 * shape[-1] + 1], generator=generator)[..., 1::2]
    if layout == "offset":
        return torch.randn([shape[0] + 1, *shape[1:]], generator=generator)[1:]
    return torch.randn(shape, generator=generator)


def check(seed):
    """Raises AssertionError, with the program's source, if Ferrule differs from eager."""
    program = Program(seed)
    function = program.function()
    call = program.calls[0]
    try:
        if seed % 5 == 0:
            fast = via_backend(function, dynamic=program.dynamic)
        else:
            fast = ferrule.optimize(
                function, program.arguments(call), dynamic_shapes=program.dynamic
            )
        for call in program.calls:
            args, reference_args = program.arguments(call), program.arguments(call)
            actual, expected = (args, fast(*args)), (reference_args, function(*reference_args))
            assert_matches(actual, expected)
            assert_same_aliasing(actual, expected)
    except Exception as error:
        setting = f"seed {seed}, dynamic={program.dynamic}, axes {program.axes}, call {call}"
        raise AssertionError(f"{setting}\n{program.source()}{error}") from error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seconds", type=float, default=60, help="how long to run")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    failed = []
    for seed in itertools.count(options.first):
        try:
            check(seed)
        except AssertionError as error:
            failed.append(seed)
            traceback.print_exception(error, limit=0, chain=False)
        if time.monotonic() > deadline:
            print(f"seeds {options.first} to {seed}: {len(failed)} failed {failed}")
            return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
