"""Torch's experimental hook for a device that is written in Python, and its private helpers."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ferrule import _native

_KEY = "PrivateUse1"
_C: Any = torch._C
_HOOK = "_setup_privateuseone_for_python_backend"

from_capsule: Callable[[object], torch.Tensor] = _C._from_dlpack


def obstacle() -> str | None:
    if not hasattr(torch.utils.backend_registration, _HOOK):
        return f"needs torch 2.10 or later, but this is torch {torch.__version__}"
    if (name := _C._get_privateuse1_backend_name()) != "privateuseone":
        return f"needs torch's one slot for outside devices, which '{name}' has taken"
    return None


def register(name: str, module: object) -> None:
    class Guard(_C._acc.DeviceGuard):  # type: ignore[misc]
        # Autograd asks for it on its way out of a hook that raised, and aborts if that fails.
        type_ = _native.ConstantMethod(_C._autograd.DeviceType.PrivateUse1)

    registration: Any = torch.utils.backend_registration
    getattr(registration, _HOOK)(name, module, device_guard=Guard())
    # Under its own name, the device would get the transformer modules' nested tensors.
    registration._privateuse1_backend_name = "privateuseone"


def is_ours(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == "ferrule"


def tensor_without_memory(dtype: torch.dtype) -> torch.Tensor:
    return _C._acc.create_empty_tensor((0,), dtype)  # type: ignore[no-any-return]


def with_flags(tensor: torch.Tensor, is_conjugate: bool, is_negative: bool) -> torch.Tensor:
    """Sets the lazy flags in place."""
    _C._set_conj(tensor, is_conjugate)
    _C._set_neg(tensor, is_negative)
    return tensor


CAN_EXCHANGE_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def exchange_memory(storage: Any, other: Any, new_storage: Callable[[int], Any]) -> None:
    if not CAN_EXCHANGE_MEMORY:
        raise NotImplementedError(
            f"resizing on this device needs a newer torch than {torch.__version__}"
        )
    storage._swap_data_ptr_(new_storage(0))  # one of the two must be empty
    storage._swap_data_ptr_(other)


def aten_operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@functools.cache
def on_metadata(name: str) -> Callable[..., Any]:
    """The CPU's kernel, for an operator that never touches a tensor's memory."""
    keys = _C.DispatchKeySet(_C.DispatchKey.CPU)
    return functools.partial(aten_operator(name)._handle.redispatch_boxed, keys)


def parameters(operator: Any) -> dict[str, str]:
    """The type of each, by name."""
    return {argument.name: str(argument.real_type) for argument in operator._schema.arguments}


def out_arguments(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments if argument.is_out]


def operators_to_implement(is_lowered: Callable[[str], bool]) -> list[str]:
    """Those of aten with a kernel of their own on the CPU, or a lowering. Autograd needs the ones
    that it sees through to stay composed."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    names = []
    for full in _C._dispatch_get_all_op_names():
        name = full.removeprefix("aten::")
        if name == full or has_kernel(full, "CompositeImplicitAutograd"):
            continue
        if has_kernel(full, "CPU") or (is_lowered(name) and _computes(aten_operator(name))):
            names.append(name)
    return names


def _computes(operator: Any) -> bool:
    is_factory = "device" in parameters(operator)
    returns_tensors = all("Tensor" in str(result.type) for result in operator._schema.returns)
    changes_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return returns_tensors and not (is_factory or changes_view)


def implement(
    kernels: Mapping[str, Callable[..., Any]], fallback: Callable[..., Any]
) -> list[torch.library.Library]:
    aten, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in kernels.items():
        aten.impl(name, kernel, _KEY)
    rest.fallback(fallback, _KEY)
    return [aten, rest]


def compose(kernels: Mapping[str, Callable[..., Any]]) -> torch.library.Library:
    """Autograd then follows what these kernels call."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, kernel, _KEY)
        library.impl(name, kernel, f"Autograd{_KEY}")
    return library


def pin_by_copying() -> torch.library.Library:
    """Torch would ask this device for pinned memory, which the hook cannot provide."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    return library


def repair_generators(name: str) -> None:
    """The hook cannot make a generator, so the device gets one of the CPU's. That takes a torch
    whose Generator has a metaclass; with an older one, torch raises."""
    metaclass: Any = type(torch.Generator)
    construct = metaclass.__call__

    def call(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if kind is torch.Generator and str(device) in (name, f"{name}:0"):
            return construct(kind)
        return construct(kind, *args, **kwargs)

    if metaclass is not type:
        metaclass.__call__ = call


def repair_accelerator(module: Any) -> None:
    """Hands the functions of `torch.accelerator` to the device's module."""

    def statistics(device: Any) -> dict[str, Any]:
        allocated, reserved = module.memory_allocated(), module.memory_reserved()
        return {"allocated_bytes.all.current": allocated, "reserved_bytes.all.current": reserved}

    _C._accelerator_synchronizeDevice = module.synchronize
    _C._accelerator_isAllocatorInitialized = module.is_initialized
    _C._accelerator_emptyCache = module.empty_cache
    _C._accelerator_getDeviceStats = statistics


def repair_autograd(probe: torch.Tensor) -> None:
    """The engine starts a thread for each device at the first backward pass. If that came before
    this device, its work has to run on the caller's thread."""

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach()

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return gradients

    # In a forked child, those threads would race to make torch's pool again, and abort.
    torch.set_num_threads(torch.get_num_threads())
    try:
        with torch.inference_mode(False), torch.enable_grad():
            leaf = probe.clone().requires_grad_()
            torch.autograd.grad(Identity.apply(leaf), leaf, probe)
    except RuntimeError:
        autograd: Any = torch.autograd
        run = autograd._engine_run_backward

        def run_here(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.set_multithreading_enabled(False):
                return run(*args, **kwargs)

        autograd._engine_run_backward = run_here


@contextlib.contextmanager
def outside_a_kernel() -> Iterator[None]:
    """A kernel runs below autograd, and under whatever modes its caller has. Capture does not."""
    python_dispatch: Any = torch.utils._python_dispatch
    functions = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    keys = _C.DispatchKey
    included = _C.DispatchKeySet(keys.BackendSelect).add(keys.ADInplaceOrView)
    excluded = (
        _C.DispatchKeySet(keys.AutocastCPU).add(keys.AutocastCUDA).add(keys.AutocastPrivateUse1)
    )
    try:
        with (
            python_dispatch._disable_current_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            _C._ForceDispatchKeyGuard(included, excluded),
            _C._EnableTorchFunction(),
            warnings.catch_warnings(),
        ):
            yield
    finally:
        for mode in reversed(functions):
            _C._push_on_torch_function_stack(mode)
