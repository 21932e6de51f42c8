"""Times the steps of a compiled call, for work on Ferrule itself."""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _compile, _native
from ferrule._errors import Error
from ferrule._module import Module


def profile(fast: Module, /, *args: Any, **kwargs: Any) -> list[tuple[str, float]]:
    """The label and seconds of each step. The call runs twice, the first time to warm up."""
    program, inputs = _warmed_up(fast, args, kwargs)
    with _compile.public_errors():
        return program.profile(inputs, torch.get_num_threads())


def task_times(fast: Module, threads: int, /, *args: Any, **kwargs: Any) -> list[list[float]]:
    """For each step, the seconds of the tasks that so many threads would share, each run alone."""
    program, inputs = _warmed_up(fast, args, kwargs)
    with _compile.public_errors():
        times = program.time_tasks(inputs, threads)
    steps: list[list[float]] = [[]]
    for seconds in times:
        if seconds is None:
            steps.append([])
        else:
            steps[-1].append(seconds)
    return steps[:-1]


def _warmed_up(fast: Module, args: Any, kwargs: Any) -> tuple[_native.Program, Sequence[Any]]:
    fast(*args, **kwargs)
    variants = fast._specializer.variants  # the one that just ran comes first
    inputs = variants[0].inputs(fast._signature.flatten(args, kwargs)) if variants else None
    if inputs is None or not isinstance(variants[0].program, _native.Program):
        raise Error("this call falls back to PyTorch, so its steps cannot be timed")
    return variants[0].program, inputs
