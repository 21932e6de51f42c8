"""Every private torch API that Ferrule uses, and every difference between torch's versions.

Alternatives are chosen by testing for the feature, never by comparing version numbers.
"""

import contextlib
import ctypes
import functools
import logging
import math
import os
import re
import threading
import traceback
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import sympy
import torch
import torch._decomp
import torch.utils._pytree as pytree
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_impls, fake_tensor
from torch.fx.experimental import symbolic_shapes
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils._sympy import functions as size_functions

from ferrule import _compat_measured, _compat_shape_env
from ferrule._compat_operators import aten, named

__all__ = ["TorchDispatchMode", "size_functions", "tree_map_only"]

Operator = torch._ops.OpOverload
FakeTensor = fake_tensor.FakeTensor
Size = int | torch.SymInt
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DATA_DEPENDENT_VALUE = (
    fake_tensor.DataDependentOutputException,
    symbolic_shapes.GuardOnDataDependentSymNode,
)
DATA_DEPENDENT_SIZE = fake_tensor.DynamicOutputShapeException

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

_Key = torch._C.DispatchKey
_CPU = torch.device("cpu")


def _repair_true_division() -> None:
    """At symbolic sizes, old versions take a shortcut that gives `int / int` an integer dtype.

    It is removed for the whole process, since Dynamo traces with it before it calls a backend.
    """
    shortcuts: dict[Operator, Any] = getattr(fake_impls, "get_fast_op_impls", dict)()
    if aten.div.Tensor not in shortcuts:
        return
    with without_modes():
        mode = fake_tensor.FakeTensorMode()
        whole = FakeTensor(mode, torch.empty(2, dtype=torch.int64, device="meta"), _CPU)
        if not shortcuts[aten.div.Tensor](mode, whole, whole).is_floating_point():
            del shortcuts[aten.div.Tensor]


# Operators


class Parameter(NamedTuple):
    name: str
    has_default: bool
    default: Any
    written: bool
    keyword_only: bool


# Schemas give the defaults of these types as the integers of C++ enumerations.
_ENUMERATED_DEFAULTS = {
    ("ScalarType", 4): torch.int64,
    ("Layout", 0): torch.strided,
    ("MemoryFormat", 0): torch.contiguous_format,
}


@functools.cache
def parameters(operator: Operator) -> tuple[Parameter, ...]:
    def convert(argument: Any) -> Parameter:
        default = argument.default_value
        if type(default) is int:
            kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
            default = _ENUMERATED_DEFAULTS.get((kind, default), default)
        written = argument.alias_info is not None and argument.alias_info.is_write
        has_default = argument.has_default_value()
        return Parameter(argument.name, has_default, default, written, argument.kwarg_only)

    return tuple(map(convert, operator._schema.arguments))


def overloads(operator: object) -> list[Operator]:
    """What an overload, a packet or a `torch.library.custom_op` stands for. Empty for others."""
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    operator = getattr(operator, "_opoverload", operator)
    return [operator] if isinstance(operator, Operator) else []


def aten_name(operator: object) -> str:
    """Such as "add_", for any overload. Empty for all but ATen's operators."""
    is_aten = isinstance(operator, Operator) and operator.namespace == "aten"
    return str(operator).split(".")[1] if is_aten else ""


def schema_text(operator: Operator) -> str:
    return str(operator._schema)


def is_mutating(operator: Operator) -> bool:
    return bool(operator._schema.is_mutable)


def returns_nothing(operator: Operator) -> bool:
    return not operator._schema.returns


def may_alias(operator: Operator) -> bool:
    """Whether the operator returns or writes its operand for some arguments and not for others."""
    tag = getattr(torch.Tag, "maybe_aliasing_or_mutating", None)
    return operator.is_view or tag in operator.tags or "dropout" in operator.name()


def is_composite(operator: Operator) -> bool:
    """Whether eager PyTorch itself runs the operator by calling others."""
    name = operator.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    own = (_Key.CPU, _Key.CompositeExplicitAutograd)
    return has_kernel(_Key.CompositeImplicitAutograd) and not any(map(has_kernel, own))


def run_composite(operator: Operator, symbolic: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Runs eager's own definition or, for symbolic sizes, its Python twin, which fixes fewer."""
    if symbolic:
        return operator.decompose(*args, **kwargs)
    return operator._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def _core_decompositions() -> dict[Any, Callable[..., Any]]:
    table = getattr(torch._decomp, "_core_aten_decompositions_post_autograd", None)
    return dict((table or torch._decomp.core_aten_decompositions)())


# Eager resamples uint8 in fixed point, and this decomposition rounds floats.
_UNFAITHFUL = {aten.upsample_bilinear2d.default, aten.upsample_bilinear2d.vec}


def decomposition(operator: Operator) -> Callable[..., Any] | None:
    """From the Core ATen table, else the general one. A `prims` operator leads back to ATen."""
    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    if operator in _UNFAITHFUL:
        return None
    return _core_decompositions().get(operator) or torch._decomp.decomposition_table.get(operator)


def without_out(operator: Operator) -> Operator | None:
    """The overload that returns what this one writes to `out`."""

    def inputs(overload: Operator) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        return [(item.name, str(item.type)) for item in arguments if not item.is_out]

    others = (other for other in overloads(operator.overloadpacket) if not is_mutating(other))
    return next((other for other in others if inputs(other) == inputs(operator)), None)


def has_decomposition(name: str) -> bool:
    operator = named(name)
    return is_composite(operator) or decomposition(operator) is not None


# Symbolic sizes


def expression(value: Any) -> Any:
    """A symbolic number's sympy expression, after all that is known so far. Others pass through."""
    return value.node.expr if isinstance(value, SYMBOLIC) else value


def hint(value: Size) -> int:
    """The value in the example, read without adding a guard."""
    if not isinstance(value, torch.SymInt):
        return value
    known = value.node.hint
    return _compat_measured.typical(value) if known is None else cast(int, known)


def python_type(number: Any) -> type:
    return number.node.pytype  # type: ignore[no-any-return]


def node_of(number: Any) -> Any:
    """What the constructor of a symbolic number takes."""
    return number.node


def sealed(number: Any, like: Any) -> Any:
    """The number as a symbolic float, `like` another, that sympy combines with no other."""
    real = torch.sym_float(number)
    example = real.node.hint if isinstance(real, torch.SymFloat) else real
    expr = size_functions.Identity(sympy.sympify(expression(real)), evaluate=False)
    return like.node.shape_env.create_symfloatnode(expr, hint=example)


def unsealed(constant: sympy.Expr) -> float:
    return float(constant.replace(size_functions.Identity, lambda inner: inner))


def python_source(expr: Any) -> str:
    try:
        from torch.utils._sympy.printers import PythonPrinter
    except ImportError:
        return str(expr)
    return str(PythonPrinter().doprint(sympy.sympify(expr)))


def python_namespace() -> dict[str, Any]:
    """The names that `python_source` may mention."""
    return {"math": math, "torch": torch, **symbolic_shapes.SYMPY_INTERP}


class Fakes:
    """Makes tensors without data, runs operators on them, and keeps the guards that this adds."""

    def __init__(self) -> None:
        self._shapes = _compat_shape_env.new()
        self._mode = fake_tensor.FakeTensorMode(shape_env=self._shapes, static_shapes=True)
        self._symbol_count = 0
        self.measured = _compat_measured.Measured(self._shapes, self._mode)

    @property
    def symbolic(self) -> bool:
        return self._symbol_count > 0 or bool(self.measured)

    def run(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._mode, torch._C._SetExcludeDispatchKeyGuard(_Key.AutocastCPU, True):
            if self.measured and _compat_shape_env.asks_needlessly(aten_name(operator)):
                with replaced(self._shapes, "in_general_case", True):
                    return operator(*args, **kwargs)
            return operator(*args, **kwargs)

    def tensor(
        self, dtype: torch.dtype, sizes: Sequence[Size], strides: Sequence[Size], offset: int = 0
    ) -> torch.Tensor:
        with without_torch_function():
            meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
            if offset:
                span = offset + meta.untyped_storage().size() // dtype.itemsize
                meta = meta.new_empty(span).as_strided(sizes, strides, offset)
            return FakeTensor(self._mode, meta, _CPU)

    def integer(self, example: int) -> torch.SymInt:
        """A new symbol, at least 2, that is not assumed to equal any other."""
        symbol = self._shapes.create_symbol(
            example, self._source(), symbolic_shapes.DimDynamic.DYNAMIC
        )
        return self._shapes.create_symintnode(symbol, hint=example)  # type: ignore[return-value]

    def real(self, example: float) -> torch.SymFloat:
        symbol = self._shapes.create_unspecified_symbol(
            example, self._source(), symbolic_shapes.DimDynamic.DYNAMIC
        )
        return self._shapes.create_symfloatnode(symbol, hint=example)  # type: ignore[return-value]

    def size(self, expr: sympy.Expr) -> Size:
        return self._shapes.create_symintnode(expr, hint=None)

    def guards(self) -> list[Any]:
        """Those on the arguments. Conditions on measured symbols are part of the trace."""
        asserted = [check.expr for check in self._shapes.deferred_runtime_asserts.get(None, ())]
        guards = [guard.expr for guard in self._shapes.guards] + asserted
        return [guard for guard in guards if not _compat_shape_env.follows_from_int64(guard)]

    def unify(self) -> None:
        """Turns each pair of guards `a <= b` and `b <= a` into one symbol fewer."""
        conditions = map(self.substitute, self.guards())
        margins = [c.gts - c.lts for c in conditions if isinstance(c, sympy.Le | sympy.Ge)]
        for margin in margins:
            if -margin in margins and (rest := self.substitute(margin)).free_symbols:
                with contextlib.suppress(AttributeError):
                    self._shapes._maybe_guard_rel(sympy.Eq(rest, 0))

    def substitute(self, expr: Any) -> Any:
        """Replaces each symbol that has turned out to equal something else."""
        return self._shapes.replace(expr)

    def fixed_at(self, symbol: sympy.Symbol) -> tuple[str, int]:
        """The file and line at which a symbol became a constant, if torch noted them."""
        place = getattr(self._shapes, "replacements_slocs", {}).get(symbol)
        frame = getattr(place, "framework_loc", None)
        known = isinstance(frame, traceback.FrameSummary)
        return (frame.filename, frame.lineno) if known else ("", 0)  # type: ignore[union-attr]

    def bounds(self, symbol: sympy.Symbol) -> tuple[int, int | None]:
        known = self._shapes.var_to_range[symbol]
        finite = isinstance(known.upper, sympy.Integer) and known.upper < 2**62
        return int(known.lower), int(known.upper) if finite else None

    def _source(self) -> Any:
        self._symbol_count += 1
        return ConstantSource(f"symbol{self._symbol_count}")


# Tracing


def _compiling_flag() -> contextlib.AbstractContextManager[Any]:
    session = getattr(torch.compiler, "_compile_session_context", None)
    if session is not None:
        return session()  # type: ignore[no-any-return]
    return replaced(torch.compiler, "_is_compiling_flag", True)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _without_compile() -> contextlib.AbstractContextManager[None]:
    """`torch.cond` and `while_loop` hand themselves to Dynamo, which would trace the tracer."""
    plain, thread = torch.compile, threading.get_ident()

    def compile_elsewhere(model: Any = None, **options: Any) -> Any:
        unchanged = model is not None and threading.get_ident() == thread
        return model if unchanged else plain(model, **options)

    return replaced(torch, "compile", compile_elsewhere)


def _exact_floor_division() -> contextlib.AbstractContextManager[None]:
    """torch folds `a // b // c` into `a // (b * c)`, which is wrong where `c` is negative."""
    plain = torch.SymInt.__floordiv__

    def divide(a: Any, b: Any) -> Any:
        is_nested = isinstance(expression(a), size_functions.FloorDiv)
        if is_nested and isinstance(b, Size) and hint(b) < 0:
            return -a // -b
        if is_nested and isinstance(b, torch.SymInt) and b.node.hint is not None:
            bool(b >= 0)  # which adds the guard
        return plain(a, b)

    return replaced(torch.SymInt, "__floordiv__", divide)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Lets composite operators reach a dispatch mode whole, and keeps autograd off real tensors."""
    with (
        torch.inference_mode(),
        torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_Key.ADInplaceOrView)),
        torch._C._EnablePythonDispatcher(),
        _compiling_flag(),
        _without_compile(),
        _exact_floor_division(),
        # It logs each exception that it raises, and the refusal already reports those.
        replaced(logging.getLogger(fake_tensor.__name__), "disabled", True),
        _compat_shape_env.without_warnings(),
    ):
        yield


def without_torch_function() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with without_torch_function(), torch.utils._python_dispatch._disable_current_modes():
        yield


def current_dispatch_mode() -> TorchDispatchMode | None:
    return torch.utils._python_dispatch._get_current_dispatch_mode()


def without_onednn() -> contextlib.AbstractContextManager[None]:
    return replaced(torch.backends.mkldnn, "enabled", False)


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def tensor_of_symbols(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`torch.tensor`, for data that holds symbolic numbers."""
    return torch._refs.tensor(*args, **kwargs)  # type: ignore[no-any-return]


def tensor_without_storage(kind: Any, sizes: Sequence[Size], dtype: torch.dtype) -> Any:
    """An instance of a subclass, for the CPU, whose strides are all 0."""
    strides = [0] * len(sizes)
    return torch.Tensor._make_wrapper_subclass(
        kind, sizes, strides=strides, dtype=dtype, device=_CPU
    )


def storage_identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that share a storage. It does not keep the data alive."""
    return (StorageWeakRef(tensor.untyped_storage()),)  # alone, it compares only with its own kind


def has_own_semantics(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that changes what operators do."""
    kind = type(tensor)
    return kind is not torch.Tensor and (
        kind.__torch_function__ is not NO_TORCH_FUNCTION
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    """The data of a contiguous tensor, without NumPy."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def thread_library() -> str:
    return os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.so")


def skips_data() -> bool:
    """Whether this thread is inside `torch.serialization.skip_data`."""
    state = getattr(torch.serialization, "_serialization_tls", None)
    return bool(getattr(state, "skip_data", False))


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Undoes a FakeTensorMode or a `with torch.device("meta")` of the caller's."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(fake_tensor.unset_fake_temporarily())
        if torch.get_default_device().type == "meta":
            stack.enter_context(_CPU)
        yield


def autocast_now() -> Callable[[], torch.autocast]:
    """Makes contexts that restore the CPU's autocast state of this moment."""
    enabled, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return lambda: torch.autocast("cpu", dtype if enabled else None, enabled, cache_enabled=False)


def autocast_within(operator: Operator) -> contextlib.AbstractContextManager[Any]:
    """A dispatch mode runs with autocast off, but in eager it reaches what a composite calls."""
    if _passes_autocast_on(operator):
        with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
            enabled = torch.is_autocast_enabled("cpu")
        if enabled:
            return torch._C._SetExcludeDispatchKeyGuard(_Key.AutocastCPU, False)
    return contextlib.nullcontext()


@functools.cache
def _passes_autocast_on(operator: Operator) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return is_composite(operator) and not has_kernel(operator.name(), _Key.AutocastCPU)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def functionalization() -> Iterator[None]:
    """Turns views of wrapped tensors into `_copy` operators, and writes into their pure forms."""
    with torch._C._SetExcludeDispatchKeyGuard(_Key.Functionalize, False):
        torch._enable_functionalization(reapply_views=False)
        try:
            yield
        finally:
            torch._disable_functionalization()


def wrap_functional(tensor: torch.Tensor) -> torch.Tensor:
    return torch._to_functional_tensor(tensor)


def unwrap_functional(wrapper: torch.Tensor) -> torch.Tensor:
    """The current contents, after every write to the wrapper's memory."""
    torch._functionalize_sync(wrapper)
    return torch._from_functional_tensor(wrapper)


# Graphs from Dynamo and torch.export


def node_at(frame: types.FrameType, line: int) -> torch.fx.Node | None:
    """The node that a line of a GraphModule's generated `forward` stands for."""
    module: Any = frame.f_locals.get("self")
    lines = getattr(module, "_lineno_map", None)
    if not lines:
        return None
    index = lines.get(line - frame.f_code.co_firstlineno)
    # Kept on the graph, since a new attribute of the module would look like the model's doing.
    graph = module.graph
    if not hasattr(graph, "_ferrule_nodes"):
        graph._ferrule_nodes = tuple(graph.nodes)
    return None if index is None else graph._ferrule_nodes[index]


def set_fake_device(tensor: FakeTensor, device: torch.device) -> None:
    """Its `device` is then this very object."""
    tensor.fake_device = device


def example_value(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def is_module_state(node: torch.fx.Node, example: object) -> bool:
    """Whether a placeholder of Dynamo's stands for a parameter or buffer."""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, torch.nn.Parameter) or bool(marked)


def placeholder_name(node: torch.fx.Node) -> str:
    """Dynamo's "L_self_modules_fc_parameters_bias_" as "self_fc_bias"."""
    return re.sub(r"^[LG]_|(?<=_)(modules|parameters|buffers)_|_$", "", str(node.target))


def grad_modes(graph: torch.fx.Graph) -> list[bool]:
    """The grad modes that the graph sets, in order."""
    return [bool(node.args[0]) for node in graph.nodes if node.target is torch._C._set_grad_enabled]


def is_view(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value._is_view()


# Containers


def container_functions(kind: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The flatten and unflatten functions of a class that is registered as a pytree node."""
    node = pytree.SUPPORTED_NODES.get(kind)
    return None if node is None else (node.flatten_fn, node.unflatten_fn)


# The dictionaries in which a module keeps what is assigned to it.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
NON_PERSISTENT = "_non_persistent_buffers_set"
COMPILED_CALL = "_compiled_call_impl"


def dim_hint(dim: object) -> str | None:
    """ "AUTO", "DYNAMIC" or "STATIC" for those members of `torch.export.Dim`, else None."""
    if "DimHint" not in type(dim).__name__:
        return None
    return str(getattr(dim, "type", dim).name)  # type: ignore[attr-defined]


def is_named_dim(dim: object) -> bool:
    return isinstance(dim, getattr(torch.export.dynamic_shapes, "_Dim", None) or torch.export.Dim)


_repair_true_division()
