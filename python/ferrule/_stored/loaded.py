"""`load`, and the model that it returns. Neither needs torch, NumPy or the compiler."""

import array
import json
import operator
import os
from typing import Any

from ferrule import _native
from ferrule._errors import Error
from ferrule._stored import arrays, reserved
from ferrule._stored.ports import Ports

_HEADER_BYTES = 48
_MOST_THREADS = 4096


class LoadedModel:
    """A model from a `.ferrule` file. Call it as you would call the original."""

    __module__ = "ferrule"

    def __init__(
        self,
        path: reserved.FilePath,
        *,
        threads: int | None = None,
        weights: reserved.Weights | None = None,
        check_weights: bool = True,
    ) -> None:
        if threads is not None and (type(threads) is not int or not 1 <= threads <= _MOST_THREADS):
            raise Error(f"threads must be None or from 1 to {_MOST_THREADS}, but got {threads!r}")
        self.path = os.path.abspath(path)
        self._threads = threads
        self._check_weights = check_weights
        self._weights_path = (
            os.path.abspath(weights) if isinstance(weights, str | os.PathLike) else None
        )
        self._has_weights_from_memory = weights is not None and self._weights_path is None
        with reserved.file_errors(path):
            model = _native.Model(path, trust_weights=not check_weights)
            self.instruction_set = model.instruction_set
            self.description: dict[str, Any] = json.loads(model.description)
            with open(path, "rb") as file:
                self._header = file.read(_HEADER_BYTES)  # its checksums tell models apart
                matched = [] if weights is None else reserved.match(self.description, weights)
                for entry, tensor in matched:
                    if entry["missing"]:
                        model.bind(entry["name"], tensor)
                    else:
                        reserved.check_same(file, entry, tensor)
            self.missing = tuple(reserved.still_missing(self.description, matched))
            self._runner = None if self.missing else _native.Runner(model, threads or 0)
        try:
            self._ports = Ports(self.description)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Error(f"{self.path} does not say how to call it from Python: {error!r}") from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        runner, ports = self._ready(), self._ports
        leaves = ports.flatten(args, kwargs)
        library = ports.library(leaves)
        inputs = ports.inputs(leaves)
        try:
            if library == "torch":
                torch = arrays.torch_tensors()
                host = torch.CUDA_HOST if self.instruction_set == "cuda" else torch.HOST
                outputs = runner.run(inputs, host, 0 if self._threads else torch.threads())
                if ports.written:
                    torch.mark_written(inputs[index] for index in ports.written)
            else:
                outputs = runner.run(inputs)
        except _native.Error as error:
            raise Error(str(error)) from None
        return ports.results(outputs, leaves, library)

    @property
    def state(self) -> dict[str, _native.Tensor]:
        """The tensors that calls write to, uncopied, as DLPack producers."""
        runner = self._ready()
        return {x["name"]: runner.state(i) for i, x in enumerate(self.description["state"])}

    def reset(self) -> None:
        """Gives the state the values that the file, or `weights`, gave it."""
        self._ready().reset()

    def seed(self, seed: int) -> None:
        """Makes the random operators of the following calls repeatable."""
        self._ready().seed(operator.index(seed))

    def __repr__(self) -> str:
        return f"<ferrule.LoadedModel of {self.path!r}>"

    def __getstate__(self) -> dict[str, Any]:
        if self._has_weights_from_memory:
            raise Error(
                "a LoadedModel is pickled by path, so its weights must be in a file; "
                "use ferrule.write_weights, or pass the path of a safetensors file"
            )
        options = {
            "threads": self._threads,
            "weights": self._weights_path,
            "check_weights": self._check_weights,
        }
        state = {} if self.missing else {name: x.tobytes() for name, x in self.state.items()}
        return {"path": self.path, "options": options, "header": self._header, "state": state}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        LoadedModel.__init__(self, stored["path"], **stored["options"])
        if self._header != stored["header"]:
            raise Error(f"{self.path} is not the model that was pickled; use ferrule.load on it")
        state = self.state if stored["state"] else {}
        for name, data in stored["state"].items():
            memory, target = array.array("B", data), state[name]
            address = memory.buffer_info()[0]
            _native.copy(target, _native.tensor_at(memory, address, target.dtype, target.shape))

    def _ready(self) -> _native.Runner:
        if self._runner is None:
            names = ", ".join(map(repr, self.missing[:8]))
            more = f" and {len(self.missing) - 8} more" * (len(self.missing) > 8)
            raise Error(
                f"{self.path} lacks the weights {names}{more}; "
                "pass them as `weights` to ferrule.load, or use ferrule.write_weights"
            )
        return self._runner


def load(
    path: reserved.FilePath,
    *,
    threads: int | None = None,
    weights: reserved.Weights | None = None,
    check_weights: bool = True,
) -> LoadedModel:
    """Opens a file from `Module.save`. It holds machine code, so trust it as you would a library.

    `weights` supplies what the file only reserves space for: a mapping from names to tensors, or
    the path of a safetensors file. Without `check_weights`, the weights' checksums are skipped.
    """
    return LoadedModel(path, threads=threads, weights=weights, check_weights=check_weights)
