"""`ferrule.kernel`, called directly and as a torch.library operator."""

import itertools
import math
import os

import pytest
import torch
from support import assert_matches, via_backend
from torch.utils._pytree import tree_map_only

import ferrule

NUMBERS = itertools.count()
TABLE = torch.arange(4.0)


def register(function, *args, **kwargs):
    return ferrule.kernel(function, args, kwargs).register(f"tests::kernel{next(NUMBERS)}")


def check(compiled, function, *args, **kwargs):
    """Compares the results, and the arguments afterwards."""
    ours, theirs = (tree_map_only(torch.Tensor, torch.clone, (args, kwargs)) for _ in range(2))
    actual, expected = compiled(*ours[0], **ours[1]), function(*theirs[0], **theirs[1])
    assert_matches((actual, ours), (expected, theirs))


def matrices(count, *sizes, **options):
    return [torch.randn(sizes or (3, 4), **options) for _ in range(count)]


def scaled_sum(x, y, out, scale=2.0):
    out.copy_((x + y).relu() * scale)


def step(weight, mean, gradient, rate):
    mean.mul_(0.9).add_(gradient, alpha=1 - rate)
    weight -= rate * mean
    return (weight * TABLE).t(), mean.sum()


def test_one_program_serves_other_sizes_and_floats(captures):
    example = matrices(4)
    before = [tensor.clone() for tensor in example]
    fast = ferrule.kernel(step, (*example[:3], 0.1))
    assert all(map(torch.equal, example, before))
    assert fast.writes == ("weight", "mean")
    for rows, rate in [(3, 0.1), (9, 0.25), (2, -1.5)]:
        check(fast, step, *matrices(3, rows, 4), rate)
    assert len(captures) == 1


def test_floats_vary_in_a_step_of_adam(captures):
    def adam(weight, mean, square, gradient, rate, decay):
        mean.lerp_(gradient, 1 - decay)
        square.mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
        weight.sub_(weight, alpha=rate * 0.1).addcdiv_(mean, square.abs() + 1, value=-rate)

    fast = ferrule.kernel(adam, (*matrices(4), 0.1, 0.9))
    for rate, decay in [(0.1, 0.9), (0.7, 0.2)]:
        check(fast, adam, *matrices(4), rate, decay)
    assert len(captures) == 1


def test_writes_in_place_whatever_the_dtype_rank_strides_and_overlap():
    fast = ferrule.kernel(scaled_sum, matrices(3))
    check(fast, scaled_sum, *matrices(3, 5, dtype=torch.float64))
    x, y, memory = *matrices(2), torch.zeros(8, 3)
    fast(y=y, x=x, out=memory[::2].t())
    assert_matches(memory[::2].t(), (x + y).relu() * 2)
    assert not memory[1::2].any() and memory._version == 1
    expected = (x + y).relu() * 2
    fast(x, y, x)
    assert_matches(x, expected)


def test_numbers_that_python_needs_are_compiled_in():
    def function(out, factor, row):
        out[row] *= math.exp(factor) if factor > 0 else -1

    fast = ferrule.kernel(function, (torch.ones(4, 2), 1.0, 2))
    for factor, row in [(1.0, 3), (1.0, -1), (-2.0, 0)]:
        check(fast, function, torch.randn(4, 2), factor, row)


def test_a_call_may_not_write_more_than_the_example():
    def function(a, b, both):
        a.add_(1)
        if both:
            b.data.add_(1)

    a, b = torch.zeros(2), torch.zeros(2)
    assert ferrule.kernel(function, (a, b, True)).writes == ("a", "b")
    with pytest.raises(ferrule.UnsupportedError, match="writes to 'b' and the example did not"):
        register(function, a, b, False)(a, b, True)
    assert not a.any() and not b.any()


def rebinds(out):
    out = out + 1


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (rebinds, torch.ones(4), "writes to no argument and returns nothing"),
        (lambda x: TABLE.add_(x) + 1, torch.ones(4), "a tensor that is not an argument"),
        (lambda x: x.copy_(torch.poisson(x)), torch.ones(4), r"poisson.*\n.*x \[4\].\nDefine"),
        (lambda x: x.mul_(1.5), torch.arange(4), "can't be cast to the output type torch.int64"),
        (lambda x: x.mul_(2), torch.eye(2).to_sparse(), "'x' is sparse"),
        (torch.nn.ReLU(inplace=True), torch.ones(4), "takes a function"),
    ],
)
def test_refusals(function, argument, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.kernel(function, (argument,))
    assert TABLE.tolist() == [0, 1, 2, 3]


def test_the_schema_follows_the_example():
    def function(x, parts, sizes, dtype, mode, count=2, *, bias=None, scale=1e-5):
        for part, size in zip(parts, sizes, strict=True):
            part.copy_(x.to(dtype) * count * scale + size + len(mode))
        if bias is not None:
            parts[0].add_(bias)

    args = (torch.randn(3), matrices(2, 3), [4, 5], torch.float64, "ab")
    operator = register(function, *args, 3, bias=torch.ones(3), scale=0.5)
    assert str(operator._schema).partition("(")[2] == (
        "Tensor x, Tensor(a1!)[] parts, SymInt[] sizes, ScalarType dtype, str mode, "
        "SymInt count=2, Tensor? bias=None, float scale=1.0000000000000001e-05) -> ()"
    )
    check(operator, function, *args)
    check(operator, function, *args, bias=torch.randn(3), scale=3.0)
    with pytest.raises(ferrule.Error, match="'parts' must have 2 items"):
        operator(args[0], matrices(1, 3), *args[2:])


@pytest.mark.parametrize(
    ("function", "other", "message"),
    [
        (lambda x, y: x.add_(y), 1, "a result shares memory with 'x'; return None or a clone"),
        (lambda x, y: (z := x + y, z[1:]), 1, "two results share memory"),
        (lambda x, y: [x + y], 1, "it returns a list"),
        (lambda x, y: x.nonzero(), 1, "cannot be found without data"),
        (lambda x, y: x + y["a"], {"a": 1}, "'y' is a dict with keys"),
        (lambda x, y: x + y[0], [1, 2.0], "only flat lists"),
        (lambda x, y: x[y] + 1, slice(1), "'y' is a slice, which a schema has no type for"),
    ],
)
def test_what_a_schema_cannot_express(function, other, message):
    fast = ferrule.kernel(function, (torch.ones(3), other))
    check(fast, function, torch.randn(3), other)
    with pytest.raises(ferrule.Error, match=message):
        fast.register("tests::inexpressible")
    assert not hasattr(torch.ops.tests, "inexpressible")


def test_bad_names():
    fast = ferrule.kernel(scaled_sum, matrices(3))
    assert fast.register("tests::taken") is torch.ops.tests.taken.default
    for name, message in [("plain", "look like"), ("aten::f", "reserved"), ("tests::taken", "alr")]:
        with pytest.raises(ferrule.Error, match=message):
            fast.register(name)


def caller(update):
    def function(weight, state, gradient):
        before = weight * 1
        turned, total = update(weight, state[1], gradient.sin(), 0.5)
        return turned.t() + total + before + state[1]

    return function


def example(rows=3):
    return torch.randn(rows, 4), torch.randn(2, rows, 4), torch.randn(rows, 4)


def test_the_operator_passes_torchs_own_checks():
    torch.library.opcheck(register(step, *matrices(3), 0.1), (*matrices(3), 0.5))


@pytest.mark.parametrize(
    "backend",
    [
        "aot_eager",
        pytest.param(
            "inductor",
            marks=pytest.mark.skipif(
                not os.environ.get("FERRULE_TEST_INDUCTOR"), reason="set FERRULE_TEST_INDUCTOR=1"
            ),
        ),
    ],
)
def test_inside_torch_compile(backend):
    torch.compiler.reset()
    function = caller(register(step, *matrices(3), 0.1))
    # Inductor fails on every custom operator that writes to a view of varying size.
    dynamic = False if backend == "inductor" else None
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    for rows in (3, 5):
        check(compiled, caller(step), *example(rows))


def test_ferrule_compiles_it_in_line(captures):
    fast = ferrule.kernel(step, (*matrices(3), 0.1))
    function = caller(fast.register("tests::in_line"))
    check(via_backend(function), caller(step), *example())
    check(ferrule.optimize(function, example()), caller(step), *example())
    check(ferrule.optimize(caller(fast), example()), caller(step), *example())
    assert len(captures) == 4 and not any("in_line" in text for text in captures)


def test_inside_torch_export():
    class Model(torch.nn.Module):
        forward = staticmethod(caller(register(step, *matrices(3), 0.1)))

    rows = torch.export.Dim("rows")
    shapes = ({0: rows}, {1: rows}, {0: rows})
    program = torch.export.export(Model(), example(), dynamic_shapes=shapes)
    assert "torch.ops.tests.kernel" in program.graph_module.code
    for form in (program, program.run_decompositions()):
        check(form.module(), caller(step), *example(6))
        check(ferrule.optimize(form, example()), caller(step), *example(6))


@pytest.mark.parametrize("way", ["kernel", "operator", "aot_eager", "ferrule"])
def test_a_backward_pass_through_it_fails_and_one_beside_it_works(way):
    fast = ferrule.kernel(scaled_sum, matrices(3))
    call = fast if way == "kernel" else fast.register(f"tests::gradients_{way}")

    def function(x, detach):
        out = torch.empty_like(x)
        call(x, x, out)
        return ((out.detach() if detach else out) * x).sum()

    if way == "aot_eager":
        torch.compiler.reset()
        function = torch.compile(function, backend=way, fullgraph=True)
    elif way == "ferrule":
        function = via_backend(function)
    x = torch.randn(3, 4, requires_grad=True)
    function(x, True).backward()
    assert_matches(x.grad, x.detach().relu() * 4)
    loss = function(x, False)
    with pytest.raises(ferrule.Error, match=r"has no gradients|missing_gradient"):
        loss.backward()


def test_parameters_are_written_only_without_gradients():
    operator = register(scaled_sum, *matrices(3))
    x, parameter = torch.ones(3, 4), torch.nn.Parameter(torch.zeros(3, 4))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        operator(x, x, parameter)
    assert not parameter.any()
    with torch.no_grad():
        operator(x, x, parameter)
    assert parameter.eq(4).all() and parameter.is_leaf
