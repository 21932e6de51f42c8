"""What happens inside a worker that times training steps."""

import gc
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contestant import WrongResult
from benchmarks.trainees import Trainee
from benchmarks.workload import attention_flops

# Where a ReLU's input rounds to the other side of 0, a whole term of the gradient comes or goes.
TOLERANCE = 2e-2

TRAINERS: dict[str, Callable[[torch.nn.Module], Any]] = {
    "eager": lambda model: model,
    "compile": torch.compile,
    "backend": lambda model: torch.compile(model, backend="ferrule", options={"fallback": False}),
}


class Trainer:
    def __init__(self, name: str, trainee: Trainee) -> None:
        self._name, self._trainee = name, trainee

    def count_flops(self) -> int:
        self._load()
        aten = torch.ops.aten
        attention = {
            aten._scaled_dot_product_flash_attention_for_cpu: attention_flops,
            aten._scaled_dot_product_flash_attention_for_cpu_backward: (
                lambda gradient, *args, **kwargs: 2 * attention_flops(*args, **kwargs)
            ),
        }
        with FlopCounterMode(display=False, custom_mapping=attention) as count:
            self._differentiate(self._model)
        return count.get_total_flops()

    def enter(self, batch: int, threads: int) -> float:
        """Gets ready for a row, and returns the relative difference from eager's first step."""
        torch.set_num_threads(threads)
        self._load()
        self._call = TRAINERS[self._name](self._model)
        steps = [
            (self._differentiate(call), self._gradients()) for call in (self._call, self._model)
        ]
        errors = [(got - want).norm() / want.norm() for got, want in zip(*steps, strict=True)]
        error = torch.stack(errors).max().item()
        if not error <= TOLERANCE:
            raise WrongResult(f"differs from eager by {error:.1e}")
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-3, momentum=0.9)
        self.take_turn()
        gc.freeze()
        return error

    def take_turn(self) -> float:
        start = time.perf_counter()
        self._differentiate(self._call)
        self._optimizer.step()
        return time.perf_counter() - start

    def _load(self) -> None:
        torch.set_grad_enabled(True)
        self._model, self._batch = self._trainee.load()

    def _differentiate(self, call: Callable[..., torch.Tensor]) -> torch.Tensor:
        self._model.zero_grad()
        loss = call(*self._batch)
        loss.backward()
        return loss.detach()

    def _gradients(self) -> torch.Tensor:
        return parameters_to_vector([parameter.grad for parameter in self._model.parameters()])
