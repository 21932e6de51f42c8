"""`optimize` and the Module that it returns."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ferrule import (
    _checkpoint,
    _compat,
    _compat_observers,
    _eager,
    _model_pickle,
    _native,
    _no_gradients,
    _options,
    _save,
    _state_dict,
)
from ferrule._ahead import compile_ahead
from ferrule._compat_calls import PLAIN_CALL
from ferrule._coverage import Origin
from ferrule._errors import Error, UnsupportedError
from ferrule._example import Example, model_of
from ferrule._exposed import Exposing
from ferrule._native import is_plain_call
from ferrule._signature import Signature
from ferrule._snapshot import Snapshot
from ferrule._spawning import keep_for_child
from ferrule._specializer import Specializer
from ferrule._stored.calls import StoredSignature
from ferrule._stored.registration import restore
from ferrule._target import Target
from ferrule._tuning.tuner import Tuner, Tuning
from ferrule._variant import MISS

_Tensor = torch.Tensor
_thread_count = torch.get_num_threads
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_SUBJECT = "a ferrule.Module"
_OWN = ("_signature", "_specializer", "_origin", "_tensors")


class Module(Exposing):
    """A compiled model. Call it as you would call the model. `ferrule.optimize` makes one."""

    __module__ = "ferrule"

    def __init__(
        self,
        signature: Signature | StoredSignature,
        specializer: Specializer,
        origin: Origin | None,
    ) -> None:
        """A Module from a checkpoint has no origin."""
        super().__init__()
        self._signature = signature
        self._specializer = specializer
        self._origin = origin
        contract = specializer.contract
        self._tensors = [i for i in range(len(contract.names)) if contract.is_tensor(i)]
        for name, tensor in specializer.model.weights.state().items():
            self._expose(name, tensor)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Skips `nn.Module`'s wrappers and `forward` if all that they would do is run a program."""
        if (
            not (kwargs or _is_dynamo_compiling())
            and is_plain_call(own := self.__dict__, args, PLAIN_CALL)
            and len(args) == own["_signature"].flat_count > 0
            and type(self).forward is _FORWARD
            and (variants := (specializer := own["_specializer"]).variants)
            and (variant := variants[0]).is_pure
            and not specializer.lacks_weights
        ):
            try:
                outputs = variant.program.try_run(args, _thread_count())
            except _native.Error:
                outputs = None  # it has had no effect, and `forward` explains it
            if outputs is not None:
                return variant.build_results(outputs, args, args)
        return super().__call__(*args, **kwargs)

    @_compat.outside_dynamo
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        specializer = self._specializer
        if specializer.refused_whole:
            return self._guarded(None, args, kwargs)
        signature = self._signature
        is_flat = len(args) == signature.flat_count and not kwargs
        leaves = args if is_flat else signature.flatten(args, kwargs)
        _compat_observers.refuse(_SUBJECT, leaves)
        for index in self._tensors:
            leaf = leaves[index]
            if type(leaf) is not _Tensor or leaf.requires_grad:
                if isinstance(leaf, _compat.FakeTensor):
                    raise _compat_observers.untraceable(_SUBJECT)
                specializer.contract.check(leaves)
                return self._guarded(leaves, args, kwargs)
        result = specializer(leaves)
        return self._run(None, args, kwargs) if result is MISS else result

    def save(
        self, path: str | os.PathLike[str], *, instruction_sets: Sequence[str] | None = None
    ) -> None:
        """Writes a file for `ferrule.load` and the C runtime. It replaces an old one atomically.

        By default it has code for every instruction set of this machine's architecture.
        """
        _save.save(path, self._signature, self._specializer, self._origin, instruction_sets)

    def load_weights(self, path: str | os.PathLike[str], strict: bool = True) -> Any:
        """`load_state_dict` for a safetensors file, which may hold one name of a tied weight."""
        return self.load_state_dict(_state_dict.read(path, self._specializer), strict)

    def tuning_results(self) -> list[Tuning]:
        """What `tune` has gained, for each program in the order of their compiles."""
        tuner = self._specializer.model.tuner
        return [] if tuner is None else list(tuner.results)

    def _guarded(self, leaves: Sequence[Any] | None, args: Any, kwargs: Any) -> Any:
        call = functools.partial(self._run, leaves, args, kwargs)
        return _no_gradients.guarded(call, (args, kwargs), self._specializer.model.weights)

    def _run(self, leaves: Sequence[Any] | None, args: Any, kwargs: Any) -> Any:
        result = MISS if leaves is None else self._specializer(leaves)
        if result is not MISS:
            return result
        assert self._origin is not None
        return _eager.run(self._origin.model, self._specializer, args, kwargs)

    def _follow_assignments(self) -> None:
        if self._specializer.refused_whole and self._origin is not None:
            _eager.follow(self._origin.model, self._specializer)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._follow_assignments()
        own = _state_dict.values(self._specializer)
        destination.update((prefix + key, value) for key, value in own.items())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self._follow_assignments()
        unknown: list[str] = []
        super()._load_from_state_dict(  # first, since its hooks may change the state dict
            state_dict, prefix, local_metadata, strict, missing_keys, unknown, error_msgs
        )
        given = {k.removeprefix(prefix): x for k, x in state_dict.items() if k.startswith(prefix)}
        taken = _state_dict.load(self._specializer, given, prefix, error_msgs)
        missing_keys += [prefix + key for key in _state_dict.missing(self._specializer, given)]
        # The base class leaves keys below a child to that child, and an exposed one checks none.
        unknown += [prefix + key for key in given if key.partition(".")[0] in self._exposed]
        unexpected_keys += [
            key for key in dict.fromkeys(unknown) if key.removeprefix(prefix) not in taken
        ]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Module":
        """`to`, `half` and the like may only leave things as they are."""
        home = self._specializer.model.target.home
        for dtype in self._specializer.model.weights.dtypes() or {torch.float32}:
            probe = fn(torch.empty(0, dtype=dtype, device=home))
            if probe.dtype != dtype or probe.device != home:
                raise Error(
                    "a ferrule.Module cannot be converted; convert the model, then optimize"
                )
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        signature, specializer, origin = self._signature, self._specializer, self._origin
        if specializer.fallbacks:
            assert isinstance(signature, Signature) and origin is not None
            self._follow_assignments()
            pickled = _model_pickle.describe(signature, specializer, origin)
            keep_for_child(pickled)
            return _restore_with_model, (pickled, self._additions(_OWN))
        description, tensors = _checkpoint.describe(signature, specializer, origin)
        keep_for_child(tensors)
        return restore, (description, tensors, self._additions(_OWN))

    def __copy__(self) -> "Module":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Module":
        specializer, origin = self._specializer, self._origin
        self._follow_assignments()
        with specializer.lock, _compat.real_tensors():
            weights = specializer.model.weights.duplicate()
            model = dataclasses.replace(specializer.model, weights=weights)
            if origin is not None:
                assert isinstance(self._signature, Signature)
                snapshot = Snapshot(origin.model, weights.snapshot)
                model = model_of(snapshot, self._signature, weights)
                model.lowerings = specializer.model.lowerings
                model.precision, model.target = (
                    specializer.model.precision,
                    specializer.model.target,
                )
                model.tuner = copy.deepcopy(specializer.model.tuner)
                origin = dataclasses.replace(origin, model=snapshot.model)
            other = memo[id(self)] = Module(self._signature, specializer.duplicate(model), origin)
        other._add(copy.deepcopy(self._additions(_OWN), memo))
        return other


_FORWARD = Module.forward


def _restore_with_model(pickled: _model_pickle.Pickled, additions: dict[str, Any]) -> Module:
    """Pickles name this function."""
    module = Module(*_model_pickle.restore(pickled))
    module._add(additions)
    return module


def optimize(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    fallback: bool = False,
    target: str = "cpu",
    precision: str | None = None,
    tune: bool | float = False,
) -> Module:
    """Compiles a module, function or ExportedProgram for inference.

    `args` and `kwargs` are an example call. Later calls must match it, except for the sizes that
    `dynamic_shapes` lets vary: it takes what `torch.export.export` takes, or True for every size.
    The weights are copied, so later changes to the model have no effect. Those of a model on the
    meta device, or of fake tensors, are supplied later. `precision` may be "bf16" or "int8", which
    trades accuracy for speed and size in the products with weights. `tune` is True, or a budget in
    seconds, to measure other schedules on the example and keep the fastest. `target` is "cpu",
    "opencl" or "cuda", or one device such as "opencl:1".

    Raises UnsupportedError if the model cannot be compiled exactly, unless `fallback` is true.
    """
    _options.check(fallback=fallback, target=target, precision=precision, tune=tune)
    with _compat.real_tensors():
        example = Example(model, args, kwargs, dynamic_shapes)
        example.model.precision = precision
        example.model.target = Target.of(target, example.leaves, precision)
        example.model.tuner = Tuner.of(tune)
        specializer = Specializer(example.model, example.contract, fallback)
        try:
            calls = [variant.call for variant in compile_ahead(specializer, example.on_cpu())]
        except UnsupportedError as error:
            specializer.variants, calls = (), []
            specializer.give_up(error)
        _state_dict.name_weights(example.function, example.model.weights)
        specializer.packings.drops_originals = True
        specializer.packings.drop_originals(specializer.variants)
        return Module(example.signature, specializer, Origin(example.snapshot.model, calls))
