"""Runs one sample in eager PyTorch and compiled, and judges the result."""

import functools
from typing import NamedTuple

import torch

import ferrule
from ferrule import _compat
from ferrule._errors import summary
from ferrule._tolerance import Reference
from tests.conformance import randomness
from tests.conformance.on_device import OnDevice
from tests.conformance.unspecified import specified

NATIVE, REFUSED, UNCAPTURABLE, WRONG = "native", "refused", "uncapturable", "wrong"
INVALID = "invalid"  # eager itself raises
FLOAT64_TOLERANCE = 1e-8  # below float32's rounding, so that computing in float32 is noticed
target = "cpu"  # for all trials of this process


class Outcome(NamedTuple):
    status: str
    reason: str = ""


def judge(name, dtype, sample, dynamic=False):
    """Any exception but a refusal, where eager succeeds, is wrong."""

    @functools.cache
    def eager(wide):
        return _Run(name, sample, sample.function(wide), sample.tensors(wide))

    try:
        eager(False)
    except Exception as error:
        return Outcome(INVALID, summary(error))
    try:
        return _compare(name, dtype, sample, eager, dynamic)
    except ferrule.UnsupportedError as error:
        cause = error._causes[0]
        parts = (cause.operator.removesuffix(".default"), cause.reason)
        return Outcome(REFUSED, ": ".join(filter(None, parts)))
    except Exception as error:
        return Outcome(WRONG, summary(error))


def is_capturable(sample):
    class Wrapper(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    function = sample.function()
    try:
        torch.export.export(Wrapper(), sample.tensors())
    except Exception:
        return False
    return True


class _Run:
    """One call, which may write to its arguments."""

    def __init__(self, name, sample, function, arguments, seed=0):
        self._name, self._sample, self.arguments = name, sample, arguments
        versions = list(map(_compat.version, arguments))
        before = torch.default_generator.manual_seed(seed).get_state()
        self.result = function(*self.arguments)
        self.is_random = not torch.equal(before, torch.default_generator.get_state())
        self.writes = versions != list(map(_compat.version, arguments))

    @functools.cached_property
    def observations(self):
        """The result and the arguments afterwards, leaf by leaf."""
        found = dict(_leaves("result", specified(self._name, self._sample, self.result)))
        for position, argument in enumerate(self.arguments):
            if argument is not self.result:
                found[f"tensor {position} afterwards"] = _dense(argument)
        return found

    def aliases(self):
        """For each tensor in the result, the first argument whose memory it shares."""
        owners = [_memory(argument) for argument in self.arguments]
        return [
            owners.index(memory) if (memory := _memory(tensor)) and memory in owners else None
            for tensor in self._tensors()
        ]

    def strides(self):
        return [
            [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
            for tensor in self._tensors()
            if tensor.numel() > 0
        ]

    def _tensors(self):
        return [x for _, x in _leaves("", self.result) if isinstance(x, torch.Tensor)]


def _compare(name, dtype, sample, eager, dynamic):
    if target == "device":
        compiled = OnDevice(sample.function(device="ferrule"))
        _Run(name, sample, compiled, sample.tensors())  # a repeated call takes a shorter way
    else:
        options = {"dynamic_shapes": dynamic or None, "target": target}
        compiled = ferrule.optimize(sample.function(), sample.tensors(), **options)
    actual, expected = _Run(name, sample, compiled, sample.tensors()), eager(False)
    if actual.observations.keys() != expected.observations.keys():
        return Outcome(WRONG, "the results are nested differently")
    if expected.is_random:
        problem = _random_difference(name, sample, compiled, actual, expected.writes)
    else:
        problem = _difference(dtype, actual, eager)
    if problem is None and actual.aliases() != expected.aliases():
        problem = f"results alias arguments {actual.aliases()}, and in eager {expected.aliases()}"
    if problem is not None:
        return Outcome(WRONG, problem)
    return Outcome(NATIVE, "" if actual.strides() == expected.strides() else "other strides")


def _difference(dtype, actual, eager):
    options = {"double_tolerance": FLOAT64_TOLERANCE} if dtype == "float64" else {}
    reference = Reference(lambda wide: eager(wide).observations, **options)
    for key, value in actual.observations.items():
        if (problem := reference.difference(key, value)) is not None:
            return f"{key}: {problem}"
    return None


def _random_difference(name, sample, compiled, first, writes):
    def draws(function, wide=False):
        shared = sample.tensors(wide)
        return [
            _Run(name, sample, function, sample.tensors(wide) if writes else shared, seed)
            for seed in range(randomness.DRAWS)
        ]

    ours, theirs = draws(compiled), draws(sample.function())
    exact = functools.cache(lambda: draws(sample.function(wide=True), wide=True))

    def drawn(runs, key):
        return [run.observations[key] for run in runs]

    def are_supported(runs):
        return all(randomness.is_supported(name, sample, run.result) for run in runs)

    # In some versions, the entry for `rand_like` calls `randn_like`.
    if not are_supported(ours) and are_supported(theirs):
        return "a result lies outside the distribution's support"
    repeated = Reference(lambda _: first.observations)
    eager = Reference(lambda _: theirs[0].observations)
    for key, actual in ours[0].observations.items():
        expected = eager.results[key]
        is_drawn = expected is not theirs[1].observations[key] and torch.is_tensor(expected)
        if repeated.difference(key, actual) is not None:
            problem = "the same seed gives another result"
        elif is_drawn and _kind(actual) == _kind(expected):
            sides = drawn(ours, key), drawn(theirs, key)
            problem = randomness.difference(*sides, lambda key=key: drawn(exact(), key))
        else:
            problem = eager.difference(key, actual)
        if problem is not None:
            return f"{key}: {problem}"
    return None


def _leaves(path, value):
    if isinstance(value, tuple | list):
        yield f"type of {path}", type(value)
        for position, item in enumerate(value):
            yield from _leaves(f"{path}[{position}]", item)
    else:
        yield path, _dense(value)


def _dense(value):
    is_sparse = isinstance(value, torch.Tensor) and value.layout != torch.strided
    return value.to_dense() if is_sparse else value


def _memory(tensor):
    has_memory = tensor.layout == torch.strided and tensor.numel() > 0
    return tensor.untyped_storage().data_ptr() if has_memory else None


def _kind(value):
    return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else value
