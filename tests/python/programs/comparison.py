"""Calls a model compiled and in eager, and compares all that a caller can see."""

import collections
import warnings
from typing import NamedTuple

import torch
import torch._dynamo
from support import assert_matches, assert_same_aliasing, via_backend

import ferrule
from programs.arguments import NAMES, Argument, Call, make_state


class Setting(NamedTuple):
    entry: str  # "optimize", "compile", or "gradients", which is `compile` with a backward pass
    dynamic: bool
    state: Argument
    calls: tuple[Call, ...]  # the first is the example


def compare(model_class, setting):
    """Returns counts of what happened. Raises if Ferrule differs from eager."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _Comparison(model_class, setting).run(_compile)
        except Exception:
            if setting.entry == "optimize" or not _dynamo_alone_fails(model_class, setting):
                raise
            tracer = "AOTAutograd" if setting.entry == "gradients" else "Dynamo"
            return collections.Counter([f"programs that {tracer} alone gets wrong"])


def _compile(model, setting):
    if setting.entry != "optimize":
        return via_backend(model, dynamic=setting.dynamic)
    example, _ = setting.calls[0].make()
    return ferrule.optimize(model, tuple(example.values()), dynamic_shapes=setting.dynamic)


def _dynamo_alone_fails(model_class, setting):
    def compile_for_eager(model, setting):
        torch.compiler.reset()
        backend = "aot_eager" if setting.entry == "gradients" else "eager"
        return torch.compile(model, backend=backend, dynamic=setting.dynamic)

    calls = tuple(call for call in setting.calls if not any(call.fault))
    try:
        _Comparison(model_class, setting._replace(calls=calls)).run(compile_for_eager)
    except Exception:
        return True
    return False


class _Comparison:
    def __init__(self, model_class, setting):
        self.setting = setting
        self.gradients = setting.entry == "gradients"
        self.reference = model_class(make_state(setting.state))
        self.fast = model_class(make_state(setting.state)).eval()

    def run(self, compile_model):
        torch._dynamo.utils.counters.clear()
        try:
            self.fast = compile_model(self.fast, self.setting)
        except ferrule.UnsupportedError as error:
            return collections.Counter(_refusal(error) * len(self.setting.calls))
        counts = collections.Counter()
        for number, call in enumerate(self.setting.calls):
            try:
                counts.update(self._check(call))
            except AssertionError as error:
                raise AssertionError(f"call {number}: {error}") from error
        return counts

    def _call(self, model, arguments):
        if hasattr(model, "state"):  # a ferrule.Module has only the buffers that it writes
            model.state.detach_().copy_(make_state(self.setting.state))
        torch.manual_seed(0)
        return model(*arguments.values())

    def _check(self, call):
        arguments, memory = call.make(self.gradients)
        try:
            results = self._call(self.fast, arguments)
        except ferrule.Error as error:
            return self._check_error(call, error, memory)
        if any(call.fault):
            assert not self._eager_raises(call), "eager raises, and Ferrule does not"
            return []
        expected_arguments, _ = call.make(self.gradients)
        expected = self._call(self.reference, expected_arguments)
        noise = results.pop("noise", None)
        expected.pop("noise", None)
        assert results.keys() == expected.keys()
        _assert_equal(results, expected, call.rounded)
        _assert_equal(arguments, expected_arguments, call.rounded)
        _assert_untouched_around(call, memory)
        if hasattr(self.fast, "state"):
            _assert_equal({"state": self.fast.state}, {"state": self.reference.state}, call.rounded)
        else:
            _assert_equal({"state": make_state(self.setting.state)}, self.reference._buffers, ())
        assert_same_aliasing((arguments, results), (expected_arguments, expected))
        facts = ["calls that matched", f"calls that matched through {self.setting.entry}"]
        facts += ["calls that matched with shared memory"] * call.shared
        if self.gradients:
            facts += self._check_gradients(
                call, (arguments, results), (expected_arguments, expected)
            )
        if noise is not None:  # last, since it resets the buffer, which a backward pass may read
            self._check_seeding(call, noise)
        return facts

    def _check_error(self, call, error, memory):
        _assert_untouched_around(call, memory)
        if not isinstance(error, ferrule.UnsupportedError):
            if any(call.fault) and self._eager_raises(call):
                return ["calls that raised as eager does"]
            if not (call.overlaps() and "clone" in str(error)):
                raise error
        # After a break, earlier graphs have run before a later one is seen.
        if not torch._dynamo.utils.counters["graph_break"]:
            _assert_equal(memory, call.make()[1], ())
        return _refusal(error)

    def _eager_raises(self, call):
        try:
            self._call(self.reference, call.make(self.gradients)[0])
        except (RuntimeError, IndexError):
            return True
        return False

    def _check_seeding(self, call, noise):
        again = self._call(self.fast, call.make(self.gradients)[0])["noise"]
        assert torch.equal(again, noise), "the same seed gives other numbers"
        later = self.fast(*call.make(self.gradients)[0].values())["noise"]
        assert not torch.equal(later, noise), "the next call repeats the numbers"

    def _check_gradients(self, call, actual, expected):
        """The oracle does not follow the backward pass, so a float64 run must vouch for it."""
        expected = _gradients(*expected)
        wide = type(self.reference)(make_state(self.setting.state).double())
        arguments, _ = call.make()
        arguments |= {name: arguments[name].double().requires_grad_() for name in NAMES}
        try:
            exact = _gradients(arguments, self._call(wide, arguments))
        except RuntimeError:  # the program names float32
            return ["gradients without a reference"]
        for name in NAMES:
            scale = exact[name].square().mean().sqrt()
            if not ((expected[name] - exact[name]).abs() <= 2e-6 * scale).all():
                return ["gradients without a reference"]
        assert_matches(_gradients(*actual), expected, where="gradient")
        return ["gradients that matched"]


def _gradients(arguments, results):
    """Each argument counts as a result too, so that no gradient is rounding noise alone."""
    leaves = [arguments[name] for name in NAMES]
    outputs = [x for x in (*leaves, *results.values()) if x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randint(1, 4, x.shape, generator=generator).to(x.dtype) for x in outputs]
    return dict(zip(NAMES, torch.autograd.grad(outputs, leaves, seeds), strict=True))


def _refusal(error):
    causes = getattr(error, "_causes", ())
    reason = f"{causes[0].operator} {causes[0].reason}" if causes else "overlapping arguments"
    return ["calls that were refused", f"refused: {reason.strip()[:120]}"]


def _assert_equal(actual, expected, rounded):
    for name, tensor in expected.items():
        assert_matches(actual[name], tensor, where=name)
        if name.partition(" ")[0] not in rounded:
            same = (actual[name] == tensor) | tensor.isnan()
            assert same.all(), f"{name}: {int((~same).sum())} elements are close but not exact"


def _assert_untouched_around(call, memory):
    """The margins and gaps of the arguments hold what they held before the call."""
    _, original = call.make()
    for name, argument in zip(NAMES, call.arguments, strict=True):
        pairs = zip(argument.shape, argument.strides(), strict=True)
        once = argument._replace(shape=tuple(n if step else min(n, 1) for n, step in pairs))
        once.within(original[name]).copy_(once.within(memory[name]))
    for name in NAMES:
        _assert_equal({f"around-{name}": memory[name]}, {f"around-{name}": original[name]}, ())
