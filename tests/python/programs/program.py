"""A program, its text as a script that checks it, and the smaller programs within it."""

import collections
from typing import NamedTuple

from programs.comparison import Setting
from programs.oracle import Trial, Unusable
from programs.statements import Statement

SCRIPT = """\
# Run with tests/python on PYTHONPATH.
from programs.arguments import Argument, Call
from programs.comparison import Setting, compare
from programs.functions import *


class Model(torch.nn.Module):
    def __init__(self, state):
        super().__init__()
        self.register_buffer("state", state)

    def forward(self, x, y, z, order, fault):
        state = self.state
{body}


calls = (
{calls})
counts = compare(Model, Setting({entry!r}, {dynamic}, {state}, calls))
"""


class Program(NamedTuple):
    setting: Setting
    statements: tuple[Statement, ...]
    results: tuple[str, ...]

    def trials(self):
        """One for each call without a fault. Raises Unusable."""
        return [self._trial(call) for call in self.setting.calls if not any(call.fault)]

    def script(self):
        calls = "".join(f"    {self._with_rounding(call)},\n" for call in self.setting.calls)
        body = "\n".join(f"        {line}" for line in self._lines())
        return SCRIPT.format(**self.setting._asdict() | {"body": body, "calls": calls})

    def check(self):
        """Returns counts of what happened. Raises if Ferrule differs from eager."""
        scope = {"__name__": __name__}
        exec(compile(self.script(), "<program>", "exec"), scope)
        counts = scope["counts"]
        if counts["calls that matched"]:
            counts += collections.Counter(f"lines of {line.family}" for line in self.statements)
        return counts

    def simplified(self, still_fails):
        """Drops calls, results and lines for as long as `still_fails(program)`."""
        program = self
        for part in ("calls", "statements", "results", "statements"):
            for index in reversed(range(len(program._part(part)))):
                smaller = program._without(part, index)
                if smaller._is_usable() and still_fails(smaller):
                    program = smaller
        return program

    def _part(self, part):
        return getattr(self.setting if part == "calls" else self, part)

    def _without(self, part, index):
        items = self._part(part)
        rest = {part: items[:index] + items[index + 1 :]}
        if part == "calls":
            return self._replace(setting=self.setting._replace(**rest))
        if part == "statements" and not items[index].template.writes:
            # What the line read becomes a result in its place.
            name, read = items[index].name, items[index].operands().values()
            if name in self.results:
                rest["results"] = tuple(sorted({*self.results, *read} - {name}))
        return self._replace(**rest)

    def _is_usable(self):
        calls = self.setting.calls
        try:
            return bool(calls) and not any(calls[0].fault) and bool(self.trials())
        except (Unusable, KeyError):
            return False

    def _trial(self, call):
        trial = Trial(call, self.setting.state, self.setting.entry == "gradients")
        for statement in self.statements:
            trial.run(statement)
        return trial

    def _with_rounding(self, call):
        if any(call.fault):
            return call
        trial = self._trial(call)
        return call._replace(rounded=tuple(filter(trial.error, trial.tensors)))

    def _lines(self):
        faulty = any(any(call.fault) for call in self.setting.calls)
        trials = self.trials()
        lines, results = [], {}
        for number, statement in enumerate(self.statements):
            lines.append(statement.line())
            # Only a fault in an element that is used must raise, and later lines may overwrite it.
            if faulty and statement.family == "checked":
                lines.append(f"kept{number} = {statement.name}.clone()")
                results[f"{statement.name} at {number}"] = f"kept{number}"
        for name in self.results:
            # `optimize` returns a copy where eager returns a view of a buffer.
            is_state = any(trial.share_memory(name, "state") for trial in trials)
            results[name] = f"{name}.clone()" if is_state else name
        if any(statement.family == "random" for statement in self.statements):
            results["noise"] = "torch.rand(8)"
        pairs = ", ".join(f"{name!r}: {value}" for name, value in results.items())
        return [*lines, f"return {{{pairs}}}"]
