"""The operators of the torch that is installed."""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Iterable, Iterator

from ferrule._errors import summary
from ferrule._ops import catalog, forms, schemas
from ferrule._ops.catalog import LIBRARY, NATIVE, SCRIPT, Operator
from ferrule._ops.schemas import BadInput


def record(modules: Iterable[str] = ()) -> tuple[str, dict[str, Operator]]:
    """Torch's version and its operators, with those that importing `modules` registers."""
    for module in ["torch", *modules]:
        try:
            with _stdout_to_stderr():
                importlib.import_module(module)
        except SystemExit:
            raise BadInput(f"cannot import {module}: it exits when it is imported") from None
        except Exception as error:
            raise BadInput(f"cannot import {module}: {summary(error)}") from None
    import torch

    from ferrule import _compat_schemas

    registered = sorted(_compat_schemas.registered_schemas())
    dispatched = _compat_schemas.dispatched_operators()
    path = _compat_schemas.native_declarations()
    native = forms.read_file(str(path)).operators if path else {}
    operators: dict[str, Operator] = {}
    for text in registered:
        try:
            schema, derived = schemas.read(text)
        except BadInput as error:
            raise BadInput(f"cannot read the schema {text}: {error}") from None
        name = schemas.name_of(schema)
        if name in native:
            declared = native[name].declared or derived
            follows = schemas.same_cpp_types(declared, derived)
            operator = Operator(schema, NATIVE, None if follows else declared)
        elif name not in dispatched:
            operator = Operator(schema, SCRIPT)
        else:
            guess = not native and catalog.namespace_of(name) == "aten"
            operator = Operator(schema, NATIVE if guess else LIBRARY)
        operators.setdefault(name, operator)  # TorchScript lets overloads share a name
    return str(torch.__version__), operators


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps a module's greeting, from Python or from C, out of a snapshot or a report."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
