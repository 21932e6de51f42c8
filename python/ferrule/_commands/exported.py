"""Reads a .pt2 file, and makes up an example call if it has none."""

import contextlib
import logging
import re
import warnings
import zipfile
from typing import Any, BinaryIO

import torch

from ferrule import _compat
from ferrule._errors import Error, summary

_GRAPH = re.compile(r"(^serialized_exported_program|/models/[^/]+)\.json$")
_WRITER = re.compile(rb'"torch_version":\s*"(\d+\.\d+)')
_MOST_GRAPH_BYTES = 1 << 28


def load(path: str, *, runs_example: bool = False) -> torch.export.ExportedProgram:
    program = _read(path)
    if not program.example_inputs:
        if runs_example:
            raise Error(f"tuning runs the example inputs, but {path} has none; export it with them")
        # Also, torch checks a program's guards only if it has an example.
        program.example_inputs = _example(program)
    return program


def _read(path: str) -> torch.export.ExportedProgram:
    advice = "write it with torch.export.save"
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise Error(f"{path} is not a .pt2 file, or is cut short; {advice}")
        file.seek(0)
        # torch logs the cause of a failure, with a traceback, and raises a vaguer error.
        causes: list[Any] = []

        def keep(record: logging.LogRecord) -> bool:
            causes.extend(filter(None, (record.exc_info or ())[1:2]))
            return False

        logger = logging.getLogger(torch.export.__name__)
        logger.addFilter(keep)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given buffer is not writable")
                return torch.export.load(file)
        except MemoryError:
            raise
        except Exception as error:
            cause: Any = causes[0] if causes else error
            reason = summary(cause.__cause__ or cause)
            raise Error(
                f"torch {torch.__version__} cannot load {path} ({reason})\n{_version_advice(file)}"
                f"If it is a checkpoint or a compiled package, export the model and {advice}. "
                "If it uses custom operators or classes, import them and call ferrule.optimize."
            ) from None
        finally:
            logger.removeFilter(keep)


def _version_advice(file: BinaryIO) -> str:
    """The layout of these files changes between versions. The graph names its writer."""
    writer = None
    with contextlib.suppress(Exception), zipfile.ZipFile(file) as archive:  # it may be damaged
        for member in archive.infolist():
            if _GRAPH.search(member.filename) and member.file_size <= _MOST_GRAPH_BYTES:
                writer = _WRITER.search(archive.read(member))
                break
    if writer is None or str(torch.__version__).startswith(f"{writer[1].decode()}."):
        return ""
    return (
        f"It was exported with torch {writer[1].decode()}, and may need that version. "
        "What Ferrule compiles from it runs under any.\n"
    )


def _example(program: torch.export.ExportedProgram) -> Any:
    """Tensors of the sizes and strides that were exported. Capture does not read their values."""
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    leaves = [
        _stand_in(node.name, _compat.example_value(node))
        for node, spec in pairs
        if spec.kind.name == "USER_INPUT"
    ]
    return program.call_spec.in_spec.unflatten(leaves)


def _stand_in(name: str, value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return _compat.hint(value)
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        raise Error(f"input '{name}' is sparse, so the program must be saved with example inputs")
    sizes, strides = (list(map(_compat.hint, numbers)) for numbers in (value.shape, value.stride()))
    return torch.empty_strided(sizes, strides, dtype=value.dtype, device="cpu")
