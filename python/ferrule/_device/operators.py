"""The kernel of every operator: it finds the program for a call, compiles one, or uses the CPU."""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _compat_backend, _compile, _locks, _native
from ferrule._device import copies, memory, numbers, on_cpu
from ferrule._device.calls import Call
from ferrule._device.programs import Family, Program
from ferrule._errors import Error, UnsupportedError
from ferrule._trace import find, substitute, written_arguments
from ferrule._variant import MISS

_TENSOR = torch.Tensor
_MOST_ROUTES = 4096
_LOCK = _locks.RLock()
# Torch's own kernels for these allocate and copy, which needs no program.
_COPIES = {"clone", "copy", "_to_copy", "lift_fresh_copy", "_unsafe_view", "lift", "alias"}
_COPIES |= {"as_strided_copy", "as_strided_scatter"}  # which count from the start of the storage
_SINGLETONS = (type(None), bool, torch.dtype, torch.layout, torch.memory_format)
_default_dtype = torch.get_default_dtype


class _Route(NamedTuple):
    """How calls with exactly these sizes, strides and values are run."""

    program: Program | None  # None: on the CPU
    sizes: Sequence[int] = ()  # the arguments that are the program's last leaves
    reason: str = ""


class Kernel:
    def __init__(self, operator: Any, shortcuts: _native.Shortcuts) -> None:
        self._operator = operator
        self._shortcuts = shortcuts
        self._with_tensors = numbers.with_tensors(operator)
        self._outs = _compat_backend.out_arguments(operator)
        self._routes: dict[Hashable, _Route] = {}
        self._families: dict[str, Family] = {}
        self._lacks_lowering = False
        self._has_warned = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._outs and not self._resize_outs(args, kwargs):
            return self._on_cpu(args, kwargs, "the size of its out= argument is not known ahead")
        try:
            return self._run(args, kwargs)
        except (_native.Error, MemoryError) as error:
            return self.recover(error, args, kwargs)

    def recover(self, error: BaseException, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """For a call whose program raised."""
        if isinstance(error, _native.Overlap):
            return self._run_overlapping(args, kwargs)
        if isinstance(error, _native.KernelError):
            on_cpu.run(self._operator, args, kwargs)  # raises what eager does
            raise Error(str(error)) from None
        if isinstance(error, _native.Error):
            raise Error(f"{self._operator}: {error}") from None
        if isinstance(error, MemoryError):
            raise torch.OutOfMemoryError(str(error)) from None
        raise error

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        generator = kwargs.get("generator")
        named = kwargs if generator is None else {**kwargs, "generator": None}
        values: Sequence[Any] = (*args, *named.values()) if named else args
        words: Sequence[int] = ()
        if self._with_tensors is not None:
            values, words = numbers.carry(values)
        parts: list[Any] = [_default_dtype(), *named]
        leaves: list[Any] = []
        _describe(values, parts, leaves)
        leaves += words
        route, result = self._routes.get(key := tuple(parts)), MISS
        if route is not None and route.program is not None:
            result = route.program.run([*leaves, *route.sizes], generator)
        if route is None or (route.program is not None and result is MISS):
            with _LOCK:
                on_cpu.check(self._operator, args, kwargs)
                function = self._with_tensors if words else self._operator
                call = Call(self._operator, function, values, list(named))
                route, result = self._find_route(call, [*leaves, *call.sizes], generator)
                if len(self._routes) >= _MOST_ROUTES:
                    self._routes.clear()
                self._routes[key] = route
        if route.program is None or result is MISS:
            return self._on_cpu(args, kwargs, route.reason)
        route.program.teach(self._shortcuts, args, kwargs, bool(words), route.sizes)
        return result

    def _find_route(self, call: Call, leaves: list[Any], generator: Any) -> tuple[_Route, Any]:
        """Also runs the program that it finds."""
        call.check_devices()
        if self._lacks_lowering:
            return _Route(None, reason="it has no lowering"), MISS
        if (family := self._families.get(description := call.description())) is None:
            family = self._families[description] = Family(description)
        for program in reversed(family.programs):
            if (result := program.run(leaves, generator)) is not MISS:
                return _Route(program, call.sizes), result
        try:
            program = family.add(call.function, leaves)
        except UnsupportedError as error:
            cause = error._causes[0]
            self._lacks_lowering = (cause.operator, cause.reason) == (
                str(self._operator),
                "no lowering",
            )
            return _Route(
                None, reason="it has no lowering" if self._lacks_lowering else cause.reason
            ), MISS
        return _Route(program, call.sizes), program.run(leaves, generator)

    def _on_cpu(self, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
        result = on_cpu.run(self._operator, args, kwargs)  # first, since the call may be at fault
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"ferrule: {self._operator} runs on the CPU: {reason}", stacklevel=2)
        return result

    def _run_overlapping(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """As in `x += x`. What is only read is read from a copy."""
        outs = {name: kwargs[name] for name in self._outs}
        written = find(_TENSOR, written_arguments(self._operator, args, kwargs))
        memories = {tensor.untyped_storage().data_ptr() for tensor in written}

        def separate(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if tensor.untyped_storage().data_ptr() in memories else tensor

        kept = 0 if outs else 1
        rest = {name: value for name, value in kwargs.items() if name not in outs}
        own_args, own_kwargs = substitute(_TENSOR, separate, args[kept:], rest)
        if len(written) == (len(outs) or 1) and (outs or written[0] is args[0]):
            try:
                return self._run([*args[:kept], *own_args], own_kwargs | outs)
            except _native.Overlap:
                pass
        return on_cpu.run(self._operator, args, kwargs)

    def _resize_outs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """A program cannot. False if the sizes depend on data, or the call is at fault."""

        def on_meta(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )

        meta_args, meta_kwargs = substitute(_TENSOR, on_meta, args, kwargs)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._operator(*meta_args, **meta_kwargs)
        except Exception:
            return False
        outs, layouts = (
            find(_TENSOR, [x[name] for name in self._outs]) for x in (kwargs, meta_kwargs)
        )
        for out, layout in zip(outs, layouts, strict=True):
            if out.shape != layout.shape and _compat_backend.is_ours(out):
                memory.lay_out(out, layout.shape, layout.stride())
        return True


def _describe(values: Sequence[Any], parts: list[Any], tensors: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if isinstance(value, _TENSOR):
            parts += (value.dtype, value.shape, value.stride(), value.is_cpu)
            tensors.append(value)
        elif kind is list or kind is tuple:
            parts.append(len(value))
            _describe(value, parts, tensors)
        else:
            parts += (kind, repr(value) if kind is float or kind is complex else value)


def register(special: Mapping[str, Callable[..., Any]]) -> list[torch.library.Library]:
    """An operator that torch composes of others is left to torch, unless it has a lowering."""

    def kernel(find_operator: Callable[[], Any]) -> _native.Shortcuts:
        return _native.Shortcuts(
            lambda shortcuts: Kernel(find_operator(), shortcuts), _default_dtype, _SINGLETONS
        )

    @functools.cache
    def lazily(name: str) -> Callable[..., Any]:
        return kernel(lambda: _compat_backend.aten_operator(name))

    @functools.cache
    def kernel_of(operator: Any) -> Callable[..., Any]:
        return kernel(lambda: operator)

    lowered = {
        x.removeprefix("aten.").removesuffix(".default") for x in _compile.native_operators()
    }
    names = _compat_backend.operators_to_implement(lambda x: x in lowered and x not in _COPIES)
    copy, put = lazily("copy_"), lazily("index_put_")
    kernels = {name: lazily(name) for name in names} | dict(special)
    kernels["copy_"] = lambda to, source, non_blocking=False: _copy(to, source, copy)
    kernels["_index_put_impl_"] = lambda *args: put(*args[:4])  # the fifth only skips a check
    return _compat_backend.implement(
        kernels, lambda operator, *args, **kwargs: kernel_of(operator)(*args, **kwargs)
    )


def _copy(to: torch.Tensor, source: Any, compiled: Callable[..., Any]) -> torch.Tensor:
    return copies.copy(to, source, compiled) if isinstance(source, _TENSOR) else to.fill_(source)
