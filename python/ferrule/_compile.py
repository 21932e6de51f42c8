"""Graph text to a program: the extension module, the disk cache and their settings."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ferrule import (
    _cache,
    _compat,
    _compat_backend,
    _compat_calls,
    _compat_devices,
    _complex,
    _extensions,
    _native,
)
from ferrule._errors import FALLBACK_REMEDY, OPERATOR_REMEDY, Cause, Error, refusal
from ferrule._graph_text import DTYPES
from ferrule._progress import Progress
from ferrule._target import CPU, Target


@functools.cache
def native_operators() -> frozenset[str]:
    with public_errors():
        return frozenset(_native.operators())


@functools.cache
def new_host(target: Target) -> _native.Host:
    def on_gpu(name: str) -> Any:
        return functools.partial(
            torch.empty_strided, dtype=DTYPES[name], device=target.torch_device()
        )

    allocators = {name: _compat_calls.allocator(dtype) for name, dtype in DTYPES.items()}
    return _native.Host(
        allocator=allocators.__getitem__,
        export=lambda tensor: _compat_devices.export(_complex.resolved(tensor.detach())),
        is_lazy=torch.Tensor.is_neg,
        is_conjugate=torch.Tensor.is_conj,
        thread_library=_compat.thread_library(),
        offset=torch.Tensor.storage_offset,
        gpu_allocator=on_gpu,
        stream=_compat_devices.stream_of(target.torch_device) if target.api == "cuda" else None,
        gpu_results=target.home.type != "cpu",
        adopt=_compat_backend.from_capsule,
    )


def new_store(target: Target = CPU) -> _native.Store:
    return _native.Store(new_host(target), target.number)


@contextlib.contextmanager
def public_errors() -> Iterator[None]:
    try:
        yield
    except _native.Error as error:
        raise Error(str(error)) from None


def build(
    text: str,
    code_at: Callable[[str], str],
    progress: Progress,
    dump_root: str | None = None,
    isa: str | None = None,
    choices: str = "",
) -> bytes:
    """`code_at` gives the user's code at a location that the text mentions, for refusals."""
    isa = isa or best_for(text)
    with public_errors():
        name = _cache.key(text, _native.compiler_id(), isa, choices)
        dump = _dump(dump_root or os.environ.get("FERRULE_DUMP"), name, text)
        if dump is None and (data := _cache.read(name)) is not None:
            with contextlib.suppress(_native.BadProgram):
                _native.requirements(data)  # checks it
                return data
        try:
            data = _native.compile(
                text,
                isa,
                threads=torch.get_num_threads(),
                dump_folder=dump,
                progress=progress.compiled,
                choices=choices,
            )
        except _native.Unsupported as error:
            causes = [_cause(line, code_at) for line in str(error).splitlines()]
            definable = all(cause.operator for cause in causes)
            raise refusal(causes, OPERATOR_REMEDY if definable else FALLBACK_REMEDY) from None
        if dump is None:
            _cache.write(name, data)
        return data


def _cause(line: str, code_at: Callable[[str], str]) -> Cause:
    if line.count("\t") < 2:
        return Cause(reason=line)
    operator, location, *reason = line.split("\t")
    return Cause(operator, location, code_at(location), "\n".join(reason))


def instruction_set() -> str:
    available = _native.instruction_sets()
    if not available:
        raise Error("this CPU has none of AVX2, AVX-512 and NEON, and Ferrule needs one")
    chosen = os.environ.get("FERRULE_ISA") or available[0]
    if chosen not in available:
        raise Error(f"FERRULE_ISA is {chosen!r}, but this CPU runs only {', '.join(available)}")
    return chosen


def best_for(text: str, target: Target = CPU) -> str:
    """FERRULE_ISA names an instruction set without its extensions."""
    if target.api != "cpu":
        return target.limits()
    isa = instruction_set()
    extension = None if os.environ.get("FERRULE_ISA") else _extensions.useful(text, isa)
    return extension if extension is not None and extension in _native.extensions() else isa


def _dump(root: str | None, name: str, text: str) -> str | None:
    """Writes the text to a folder of its own under `root`, if there is one."""
    if not root:
        return None
    folder = Path(root) / name[:12]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "graph.txt").write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"FERRULE_DUMP is {root!r}, which cannot be written: {error}") from None
    return str(folder)
