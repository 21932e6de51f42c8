"""Comparisons with eager PyTorch, shared by all the Python tests."""

import copy
import os
import warnings
from collections.abc import Mapping

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ferrule

RTOL = 1e-4
ATOL_PER_RMS = 1e-4

# Marks the tests of full-size models that take minutes, and gigabytes of downloads.
checkpoints = pytest.mark.skipif(
    not os.environ.get("FERRULE_TEST_CHECKPOINTS"), reason="set FERRULE_TEST_CHECKPOINTS=1"
)


def eager_can(function, *args):
    """Whether the installed torch runs this without Ferrule. Old ones lack some features."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            function(*args)
    except Exception:
        return False
    return True


def graphs_without_ferrule(run, dynamic=None):
    """How many graphs torch.compile makes in `run`, which takes a function that compiles."""
    torch.compiler.reset()
    graphs = []

    def backend(module, examples):
        graphs.append(module)
        return module.forward

    run(lambda model: torch.compile(model, backend=backend, dynamic=dynamic))
    return len(graphs)


def assert_matches(actual, expected, exact=None, *, where="result"):
    """Checks a result, or a nest of results, against eager's.

    Floats must agree within rtol 1e-4 and an atol of 1e-4 times the tensor's root mean square.
    `exact` is the same result computed in float64, or a function that returns it: where eager
    itself is further than the tolerance from that, `actual` may be as far, but no further.
    Everything else must be equal, and NaN equals NaN.
    """
    if isinstance(expected, torch.Tensor):
        _assert_tensor_matches(actual, expected, exact, where)
    elif isinstance(expected, Mapping | tuple | list):
        assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
        assert _keys(actual) == _keys(expected), f"{where}: {_keys(actual)} != {_keys(expected)}"
        for key in _keys(expected):
            part = None if exact is None else lambda key=key: _force(exact)[key]
            assert_matches(actual[key], expected[key], part, where=f"{where}[{key!r}]")
    else:
        assert type(actual) is type(expected), f"{where}: {actual!r} is not {expected!r}"
        assert actual == expected, f"{where}: {actual!r} != {expected!r}"


def assert_same_aliasing(actual, expected):
    """Checks strides, and which tensors of a nest share memory. Put the arguments in the nest."""
    assert _aliasing(actual) == _aliasing(expected), f"{_aliasing(actual)} != {_aliasing(expected)}"


def _aliasing(nest):
    tensors = [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor) and x.numel() > 0]
    description = []
    for tensor in tensors:
        memory = tensor.untyped_storage().data_ptr()
        first = next(i for i, x in enumerate(tensors) if x.untyped_storage().data_ptr() == memory)
        offset = tensor.storage_offset() - tensors[first].storage_offset()
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        description.append((first, offset, [stride for size, stride in pairs if size > 1]))
    return description


def in_float64(model, *args, **kwargs):
    """The `exact` of `assert_matches`: runs a float64 copy of the model, once and only if asked."""
    results = []

    def widen(tensor):
        return tensor.double() if tensor.is_floating_point() else tensor.clone()

    def run():
        if not results:
            wide = copy.deepcopy(model).double() if isinstance(model, torch.nn.Module) else model
            wide_args, wide_kwargs = tree_map_only(torch.Tensor, widen, (args, kwargs))
            with torch.no_grad():
                results.append(wide(*wide_args, **wide_kwargs))
        return results[0]

    return run


def via_optimize(model, args, kwargs=None):
    return ferrule.optimize(model, args, kwargs)


def via_backend(model, args=None, kwargs=None, *, dynamic=None, **options):
    from ferrule._backend import backend

    torch.compiler.reset()
    options = {"fallback": False, **options}
    return torch.compile(model, backend=backend, dynamic=dynamic, options=options)


ENTRY_POINTS = [via_optimize, via_backend]


def _keys(container):
    return list(container) if isinstance(container, Mapping) else list(range(len(container)))


def _force(exact):
    return exact() if callable(exact) else exact


def _assert_tensor_matches(actual, expected, exact, where):
    assert isinstance(actual, torch.Tensor), f"{where}: {type(actual)} is not a tensor"
    assert actual.dtype == expected.dtype, f"{where}: {actual.dtype} != {expected.dtype}"
    assert actual.shape == expected.shape, f"{where}: {actual.shape} != {expected.shape}"
    actual, expected = actual.detach(), expected.detach()
    if expected.is_complex():
        _assert_tensor_matches(
            _parts(actual),
            _parts(expected),
            None if exact is None else lambda: _parts(_force(exact)),
            where,
        )
        return
    if not expected.is_floating_point():
        good = actual == expected
    else:
        actual, expected = actual.double(), expected.double()
        finite = expected[expected.isfinite()]
        atol = ATOL_PER_RMS * _root_mean_square(finite)
        good = torch.isclose(actual, expected, rtol=RTOL, atol=atol, equal_nan=True)
        if exact is not None and not good.all():
            good |= _no_further_than_eager(actual, expected, _force(exact).double(), atol)
    if not good.all():
        first = tuple((~good).nonzero()[0].tolist())
        raise AssertionError(
            f"{where}: {int((~good).sum())} of {good.numel()} elements differ; at {first}, "
            f"got {actual[first].item()!r} and expected {expected[first].item()!r}"
        )


def _parts(tensor):
    return torch.view_as_real(tensor.resolve_conj())


def _root_mean_square(values):
    largest = values.abs().max().item() if values.numel() else 0.0
    # Scaled, since the squares of float64's largest values overflow.
    return largest * (values / largest).square().mean().sqrt().item() if largest else 0.0


def _no_further_than_eager(actual, expected, exact, atol):
    eager_error = (expected - exact).abs()
    beyond = eager_error.isfinite() & (eager_error > atol + RTOL * exact.abs())
    if not beyond.any():
        return beyond
    return (actual - exact).abs() <= eager_error[beyond].max()
