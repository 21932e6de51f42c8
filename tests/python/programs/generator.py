"""Draws a program and its calls from a seed."""

import collections
import random

import torch

from programs.arguments import FILLS, LAYOUTS, MARGIN, NAMES, Argument, Call
from programs.comparison import Setting
from programs.oracle import Unusable, require
from programs.program import Program
from programs.statements import FAMILIES, Statement

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33, 50]
LARGEST_ARGUMENT = 10_000
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# The larger ones are in range again if they are cut to 32 bits, or multiplied by a stride.
FAULTS = [1, -1, 1, -1, 2**32 - 1, -(2**32), 2**62]
ATTEMPTS = 10


def generate(seed):
    return _Generator(seed).program()


class _Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.measured = collections.defaultdict(bool)  # by name: whether a size depends on data
        # By turns, so that a short run has each. Dynamo is slow.
        entry = {0: "compile", 4: "compile", 8: "gradients"}.get(seed % 12, "optimize")
        self.dtypes = self._dtypes() if entry != "gradients" else [torch.float32] * 4
        first = self._axes()
        self.axes = [first, *(first if self._chance(0.4) else self._axes() for _ in range(2))]
        dynamic = self._chance(0.4)
        example = self._sizes()
        calls = [self._call(example, entry)]
        calls += [self._call(self._sizes() if dynamic else example, entry) for _ in range(2)]
        state = Argument(self.dtypes[3], self.random.choice(calls[0].arguments).shape)
        self.setting = Setting(entry, dynamic, state, tuple(calls))

    def program(self):
        program = Program(self.setting, (), ())
        trials = program.trials()
        # Drawn for each program, so that a family can be dense in some and absent from others.
        weights = [weight * self.random.choice([0, 1, 1, 3]) for _, weight in FAMILIES.values()]
        weights[0] += 1
        for _ in range(self.random.randint(4, 18)):
            family = self.random.choices(list(FAMILIES), weights)[0]
            program, trials = self._extend(program, trials, family)
        names = _names(program)
        used = {name for line in program.statements for name in line.operands().values()}
        ends = [name for name in names[len(NAMES) + 1 :] if name not in used]
        results = {names[-1], self.random.choice(names), *ends[-5:]}
        program = program._replace(results=tuple(sorted(results)))
        return self._with_fault(program)

    def _chance(self, probability):
        return self.random.random() < probability

    def _dtypes(self):
        if self._chance(0.35):
            return [torch.float32] * 4
        if self._chance(0.5):
            return [self.random.choice(DTYPES)] * 4
        return self.random.choices(DTYPES, k=4)

    def _axes(self):
        return self.random.choices("lmn", k=self.random.choice([0, 1, 2, 2, 2, 3, 3, 4, 4]))

    def _sizes(self):
        while True:
            sizes = [0 if self._chance(0.03) else self.random.choice(SIZES) for _ in "lmn"]
            shapes = [tuple(sizes["lmn".index(axis)] for axis in axes) for axes in self.axes]
            if all(torch.Size(shape).numel() < LARGEST_ARGUMENT for shape in shapes):
                return shapes

    def _call(self, shapes, entry):
        fills = [6, 3, 1, 0 if entry == "gradients" else 2]
        arguments = [
            Argument(
                dtype,
                shape,
                self.random.choices(LAYOUTS, [8, 3, 3, 1, 1, 1])[0],
                self.random.choices(FILLS, fills)[0],
                self.random.choice([0, MARGIN, self.random.randrange(20)]),
            )
            for dtype, shape in zip(self.dtypes, shapes, strict=False)
        ]
        shared = self.dtypes[0] == self.dtypes[1] and entry != "gradients" and self._chance(0.15)
        return Call(self.random.randrange(1000), tuple(arguments), shared)

    def _extend(self, program, trials, family):
        """Adds a line that is usable in every call, if one is found."""
        templates, _ = FAMILIES[family]
        for attempt in range(2 * ATTEMPTS):
            if attempt % ATTEMPTS == 0:
                template = self.random.choice(templates)
            statement = self._statement(family, template, _names(program), trials)
            try:
                if family == "checked":
                    require(
                        all(trials[0].tensors[x].numel() for x in statement.operands().values())
                    )
                for trial in trials:
                    trial.run(statement)
                return program._replace(statements=(*program.statements, statement)), trials
            except Unusable:
                if template.writes:
                    trials = program.trials()
        return program, trials

    def _statement(self, family, template, names, trials):
        a, b, c = self._operands(family, names)
        i, j = self.random.choices([-2, -1, 0, 1], k=2)
        fields = {"a": a, "b": b, "c": c, "i": i, "j": j, "k": self.random.randint(1, 3)}
        fields["dtype"] = self.random.choice([*DTYPES, *self.dtypes])
        fields["clone"] = template.writes and any(trial.share_memory(a, b) for trial in trials)
        name = a if template.writes else f"v{len(names) - len(NAMES)}"
        if not template.writes:
            self.measured[name] = family == "sizes from data" or self.measured[a]
        return Statement(family, template, name, fields)

    def _operands(self, family, names):
        """A size that depends on data never broadcasts, and most of its views cannot be traced."""
        if family not in ("elements", "reductions"):
            names = [name for name in names if not self.measured[name]]
        # Recent tensors are likelier, so that chains form.
        operands = self.random.choices(names, range(3, len(names) + 3), k=3)
        return next(([name] * 3 for name in operands if self.measured[name]), operands)

    def _with_fault(self, program):
        """Adds a call that must raise, and then one that must work again."""
        if not any(line.family == "checked" for line in program.statements) or self._chance(0.3):
            return program
        example, *others = program.setting.calls
        fault = [0] * len(example.fault)
        fault[self.random.randrange(len(fault))] = self.random.choice(FAULTS)
        calls = (example, example._replace(fault=tuple(fault)), *others)
        return program._replace(setting=program.setting._replace(calls=calls))


def _names(program):
    made = [line.name for line in program.statements if not line.template.writes]
    return ["state", *NAMES, *made]
