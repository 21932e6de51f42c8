"""Refusals at compile time, errors at a call, and falling back to PyTorch."""

import warnings

import pytest
import torch
from support import ENTRY_POINTS, assert_matches, via_backend
from torch import nn

import ferrule


@torch.library.custom_op("ferrule_tests::foreign", mutates_args=())
def foreign(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0) + 1


foreign.register_fake(torch.empty_like)


def with_two_foreign_operators(x):
    y = foreign(x * 2)
    return torch.linalg.eigvalsh(y @ y.t()).relu()


@pytest.mark.parametrize("via", ENTRY_POINTS)
def test_refusal_lists_every_operator_with_its_source_line(via):
    x = torch.randn(3, 3)
    with pytest.raises(ferrule.UnsupportedError) as caught:
        via(with_two_foreign_operators, (x,))(x)
    heading, first, second, remedy = str(caught.value).splitlines()
    line = with_two_foreign_operators.__code__.co_firstlineno
    assert heading == "2 operators cannot be compiled"
    assert first.split()[:2] == ["ferrule_tests.foreign", f"test_errors.py:{line + 1}"]
    assert "y = foreign(x * 2)" in first
    assert "linalg_eigh" in second and f"test_errors.py:{line + 2}" in second
    assert "fallback=True" in remedy and "ferrule.register_lowering" in remedy


def branches_on_data(x):
    return x + 1 if x.sum() > 0 else x - 1


def swallows_the_error(x):
    try:
        return x * x.numpy().sum()
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches_on_data, r"test_errors.py:\d+  return x \+ 1 if.*depends on a tensor's values"),
        (swallows_the_error, "reads a tensor's memory"),
        (lambda x: x * max(x.tolist()), "depends on a tensor's values"),
        (lambda x: torch.from_numpy(x.numpy()), "reads a tensor's memory"),
        (lambda x: x @ torch.ones(4), r"test_errors.py:\d+.*RuntimeError"),
        (lambda x: x + torch.ones(3, device="meta").sum(), "on meta"),
        (lambda x: x.unsqueeze_(0), "changes the shape of an argument"),
        (lambda x: x.as_strided([4], [1]), "outside|out of bounds"),
        (lambda x: x.long()[x > 1].softmax(0), "floating-point"),
        (lambda x: x.long().log_softmax(0), "floating-point"),
        (lambda x: (y for y in x), "returns a generator"),
        (lambda x: torch.linalg.svdvals(x[None]), "linalg_svd"),
    ],
)
def test_refused_at_compile_time(function, message):
    with pytest.raises(ferrule.UnsupportedError, match=message):
        ferrule.optimize(function, (torch.ones(3),))


def test_tensors_off_the_cpu_are_refused():
    with pytest.raises(ferrule.UnsupportedError, match="argument 'input' is on device meta"):
        ferrule.optimize(nn.ReLU(), (torch.ones(3, device="meta"),))


def test_dropout_in_training_mode_says_to_call_eval():
    with pytest.raises(ferrule.UnsupportedError, match=r"eval\(\)"):
        ferrule.optimize(nn.Dropout(), (torch.ones(3),))


@pytest.fixture(scope="module")
def fast():
    def function(x, extras, scale=1.0, unused=None):
        return (x + extras["bias"]) * scale

    return ferrule.optimize(function, (torch.ones(2, 3), {"bias": torch.ones(3)}, 0.0))


X, EXTRAS = torch.ones(2, 3), {"bias": torch.ones(3)}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(4, 3), EXTRAS, 0.0), r"'x' must have shape \[2, 3\], but got \[4, 3\]"),
        ((torch.ones(6), EXTRAS, 0.0), r"'x' must have shape \[2, 3\], but got \[6\]"),
        ((X.double(), EXTRAS, 0.0), "'x' must have dtype torch.float32, but got torch.float64"),
        ((X.to("meta"), EXTRAS, 0.0), "'x' is on device meta, and only cpu"),
        ((X.to_sparse(), EXTRAS, 0.0), "'x' has layout torch.sparse_coo"),
        ((None, EXTRAS, 0.0), "'x' must be a tensor, but got None"),
        ((X, {"bias": X}, 0.0), r"'extras\['bias'\]' must have shape \[3\], but got \[2, 3\]"),
        ((X, {"b": X}, 0.0), r"'extras' must be a dict with keys \['bias'\], but got .*\['b'\]"),
        ((X, EXTRAS, 2.0), "'scale' must be 0.0, as in the example, but got 2.0"),
        ((X, EXTRAS, -0.0), "but got -0.0"),
        ((X, EXTRAS, 0), "but got 0;"),
        ((X, EXTRAS), "but got 1.0"),
        ((X, EXTRAS, X), "'scale' must be 0.0, as in the example, but got a tensor"),
        ((X,), "'extras' is missing"),
        ((X, EXTRAS, 0.0, X), "'unused' was not in the example"),
    ],
)
def test_wrong_call_names_the_argument(fast, args, message):
    with pytest.raises(ferrule.Error, match=message):
        fast(*args)


def test_index_out_of_range_raises():
    fast = ferrule.optimize(nn.Embedding(4, 2), (torch.tensor([0, 3]),))
    with pytest.raises(ferrule.Error, match="range"):
        fast(torch.tensor([0, 4]))


@pytest.mark.parametrize("option", [{"target": "metal"}, {"precision": "int4"}])
def test_options_that_do_not_exist_yet_are_refused(option):
    message = f"{next(iter(option))}=.* is not available"
    with pytest.raises(ferrule.Error, match=message):
        ferrule.optimize(torch.relu, (X,), **option)
    with pytest.raises(ferrule.Error, match=message):
        via_backend(nn.ReLU(), **option)(X)


def test_bad_use_of_the_entry_points():
    with pytest.raises(ferrule.Error, match="args must be a tuple"):
        ferrule.optimize(torch.relu, X)
    with pytest.raises(ferrule.Error, match="must be a module or a function"):
        ferrule.optimize("model.pt", (X,))
    with pytest.raises(ferrule.Error, match="unknown option 'frozen'"):
        via_backend(nn.ReLU(), frozen=True)(X)


@pytest.mark.parametrize(
    "via",
    [
        lambda model, args: ferrule.optimize(model, args, fallback=True),
        lambda model, args: via_backend(model, fallback=True),
    ],
)
def test_fallback_warns_once_and_is_right(via):
    x = torch.randn(3, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = via(with_two_foreign_operators, (x,))
        for _ in range(2):
            assert_matches(fast(x), with_two_foreign_operators(x))
    (message,) = [str(item.message) for item in caught if "ferrule" in str(item.message)]
    assert "ferrule_tests.foreign" in message and "linalg_eigh" in message


def test_fallback_compiles_around_an_operator():
    def function(x, total):
        y = foreign(x.t() * 2)
        total += torch.fft.fft(y, x.shape[0] + 1).acos().abs().sum()
        return (y + x.t()).sin(), y

    with pytest.warns(UserWarning, match="part of the graph"):
        args = (torch.randn(3, 4), torch.zeros(()))
        fast = ferrule.optimize(function, args, dynamic_shapes=True, fallback=True)
    x, total, expected_total = torch.randn(6, 5), torch.ones(()), torch.ones(())
    expected = function(x, expected_total)
    with torch.profiler.profile() as profile:
        actual = fast(x, total)
    assert_matches((actual, total), (expected, expected_total))
    in_torch = {event.name for event in profile.events()}
    assert "aten::flip" in in_torch and "aten::sin" not in in_torch


@pytest.mark.filterwarnings("ignore:ferrule")
def test_fallback_draws_the_random_numbers_that_eager_does():
    def function(x):
        return torch.poisson(x * 9) + torch.binomial(x * 9, x / 2)

    fast = ferrule.optimize(function, (X,), fallback=True)
    torch.manual_seed(1)
    actual = fast(X)
    torch.manual_seed(1)
    assert_matches(actual, function(X))


def test_fallback_runs_data_dependent_code():
    with pytest.warns(UserWarning, match="depends on a tensor's values"):
        fast = ferrule.optimize(branches_on_data, (X,), fallback=True)
    assert_matches([fast(X), fast(-X)], [X + 1, -X - 1])
