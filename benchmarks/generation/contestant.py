"""What happens inside a worker that generates."""

import gc
import time
from collections.abc import Callable

import torch

import ferrule
from benchmarks.contestant import WrongResult
from benchmarks.generation import ctranslate, llama_cpp
from benchmarks.generation.tasks import NEW_TOKENS, Task

# A peer's rounding may tip a close choice, and all that follows differs. So only these must agree.
CHECKED_TOKENS = 8
SHORT_TOKENS = 5


def _accelerated(task: Task, threads: int) -> Callable[[int], list[int]]:
    ferrule.accelerate(task.model)
    return task.generate


RUNNERS: dict[str, Callable[[Task, int], Callable[[int], list[int]]]] = {
    "eager": lambda task, threads: task.generate,
    "ctranslate2": ctranslate.start,
    "llama.cpp": llama_cpp.start,
    "accelerate": _accelerated,
}


def supports(runner: str, task: Task) -> bool:
    return runner != "llama.cpp" or task.model.config.model_type in llama_cpp.ARCHITECTURES


class Contestant:
    def __init__(self, runner: str, task: Task, expected: list[int]) -> None:
        self._runner, self._task, self._expected = runner, task, expected

    def enter(self, threads: int) -> float:
        """Gets ready, and returns the share of the tokens that are not eager's."""
        torch.set_num_threads(threads)
        self._generate = RUNNERS[self._runner](self._task, threads)
        checked = NEW_TOKENS if self._runner == "accelerate" else CHECKED_TOKENS
        short, tokens = self._generate(SHORT_TOKENS), self._generate(NEW_TOKENS)
        if (len(short), len(tokens)) != (SHORT_TOKENS, NEW_TOKENS):
            raise WrongResult(f"gave {len(short)} and {len(tokens)} tokens")
        if tokens[:checked] != self._expected[:checked]:
            raise WrongResult(f"gave {tokens[:checked]}, not {self._expected[:checked]}")
        gc.freeze()
        return sum(a != b for a, b in zip(tokens, self._expected, strict=True)) / NEW_TOKENS

    def take_turn(self) -> float:
        """Seconds for each further token, so that the prompt and the encoder do not count."""
        short, whole = map(self._seconds, (SHORT_TOKENS, NEW_TOKENS))
        return (whole - short) / (NEW_TOKENS - SHORT_TOKENS)

    def _seconds(self, count: int) -> float:
        start = time.perf_counter()
        self._generate(count)
        return time.perf_counter() - start
