"""torch.cond and while_loop, against Python's own: eager would compile each with Dynamo."""

import signal
import types

import pytest
import torch
from support import assert_matches, via_backend
from torch._higher_order_ops.while_loop import while_loop

import ferrule

WEIGHT = torch.linspace(-1, 1, 36).reshape(6, 6).sin()
OUT_OF_RANGE = torch.tensor([0, 1, 2, 7])


def python_cond(pred, true_fn, false_fn, operands):
    return (true_fn if pred else false_fn)(*operands)


def python_loop(cond_fn, body_fn, carried):
    while cond_fn(*carried):
        carried = body_fn(*carried)
    return carried


TORCH = types.SimpleNamespace(cond=torch.cond, loop=while_loop)
PYTHON = types.SimpleNamespace(cond=python_cond, loop=python_loop)


def branches(flow, x, n):
    shared = x @ WEIGHT
    chosen = flow.cond(n > 1, lambda y: (y @ WEIGHT).relu() + shared, lambda y: y.sin(), (x,))
    return chosen + x.sin(), (x @ WEIGHT).relu()


def nested(flow, x, n):
    def inner(y):
        return flow.cond(n > 3, lambda z: (z * 2, z.sum()), lambda z: (z - 1, z.amax()), (y,))

    return flow.cond(n > 0, inner, lambda y: (y.cos(), y.mean()), (x,))


def other_sizes(flow, x, n):
    return flow.cond(n > 1, lambda y: y[:2] * 2, lambda y: y[y[:, 0] > 0] + 1, (x,)) @ WEIGHT


def guarded_index(flow, x, n):
    """The branch that is not taken would raise."""
    return flow.cond(n < 4, lambda y: y[n[None]] * 1, lambda y: y[:1] * 0, (x,))


def guarded_constant(flow, x, n):
    return flow.cond(n > 50, lambda y: y + WEIGHT[OUT_OF_RANGE], torch.neg, (x,))


def guarded_maximum(flow, x, n):
    chosen = x[x[:, 0] > 2 - n]
    most = flow.cond(chosen.shape[0] > 0, lambda y: y.amax(), lambda y: y.sum(), (chosen,))
    return most, chosen[:1] * 2


def writes(flow, x, n):
    x[0] += 1
    row = x[1]

    def scale(y):
        y = y.clone()
        y[2] = row
        return y.mul_(2)

    result = flow.cond(n > 1, scale, lambda y: y + 1, (x * 1,))
    x.mul_(3)
    return result + row


def iterate(flow, x, n):
    offset = (x * 2).softmax(1)

    def body(i, a, b):
        return i + 1, ((b @ WEIGHT).tanh() @ WEIGHT) + offset, a.clone()

    return flow.loop(lambda i, a, b: i < n, body, (torch.zeros_like(n), x * 1, x + 1))


def fill_rows(flow, x, n):
    base = x * 2

    def body(i, table):
        return i + 1, table + base.index_put((i[None] % 4,), x[0])

    return flow.loop(lambda i, table: i < n, body, (torch.zeros_like(n), torch.zeros_like(x)))


def loops_in_loops(flow, x, n):
    def outer(i, total):
        def inner(j, y):
            return j + 1, flow.cond(j % 2 == 0, lambda z: z + z[z > 0].sum() / 99, torch.neg, (y,))

        return i + 1, flow.loop(lambda j, y: j < i, inner, (torch.zeros_like(i), total))[1] + 1

    return flow.loop(lambda i, total: i < n, outer, (torch.zeros_like(n), x * 1))


def python_counter(flow, x, n):
    return flow.loop(lambda i, y: i < n.item(), lambda i, y: (i + 1, y + x[i % 4]), (0, x * 1))


SIMPLE = [branches, nested, iterate]
ALL = [*SIMPLE, other_sizes, guarded_index, guarded_maximum, writes, fill_rows]
ALL += [guarded_constant, loops_in_loops, python_counter]


def carries_integers():
    try:
        while_loop(lambda i, x: i < 0, lambda i, x: (i + 1, x + 1), (0, torch.ones(1)))
    except RuntimeError as error:
        return "consists of tensor leaves" not in str(error)
    return True


def check(function, compile):
    fast = compile(lambda x, n: function(TORCH, x, n), (torch.randn(4, 6), torch.tensor(2)))
    for n in map(torch.tensor, (2, 0, 5, 1)):
        ours = torch.randn(4, 6).clamp(-1.5, 1.5)
        theirs = ours.clone()
        assert_matches((fast(ours, n), ours), (function(PYTHON, theirs, n), theirs))


@pytest.mark.parametrize("function", ALL)
def test_through_optimize(function, captures):
    if function is python_counter and not carries_integers():
        pytest.skip("this torch's while_loop carries only tensors")
    check(function, ferrule.optimize)
    assert len(captures) == 1


@pytest.mark.parametrize("function", SIMPLE)
def test_through_torch_compile(function):
    check(function, via_backend)


def test_an_exported_program():
    def compile(function, args):
        module = type("Model", (torch.nn.Module,), {"forward": lambda _, x, n: function(x, n)})()
        return ferrule.optimize(torch.export.export(module, args), args)

    check(nested, compile)


def test_with_dynamic_shapes():
    def function(flow, x, n):
        return flow.cond(x.shape[0] > 5, torch.sin, torch.cos, (iterate(flow, x, n)[1],))

    n = torch.tensor(3)
    shapes = ({0: torch.export.Dim.DYNAMIC}, None)
    fast = ferrule.optimize(
        lambda x, n: function(TORCH, x, n), (torch.randn(4, 6), n), dynamic_shapes=shapes
    )
    for x in (torch.randn(3, 6), torch.randn(50, 6)):
        assert_matches(fast(x, n), function(PYTHON, x, n))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.cond(x[0] > 0, lambda y: y.add_(1) * 1, torch.neg, (x,)), "from outside"),
        (lambda x: torch.cond(x[0] > 0, torch.sum, torch.neg, (x,)), "dtypes or ranks"),
        (lambda x: while_loop(lambda y: y[0] > 0, lambda y: (y[1:] * 1,), (x,)), "shapes"),
    ],
)
def test_what_torch_forbids_is_refused(function, reason):
    with pytest.raises(ferrule.UnsupportedError, match=reason):
        ferrule.optimize(function, (torch.ones(3),))


def test_a_signal_ends_an_endless_loop():
    def function(x):
        return while_loop(lambda y: y > 0, lambda y: (y * 1,), (x,))

    fast = ferrule.optimize(function, (torch.tensor(0.0),))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            fast(torch.tensor(1.0))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert fast(torch.tensor(-1.0)) == (-1,)


def test_verify_and_explain_follow_the_path_that_is_taken(capsys):
    def function(x):
        def body(i, y):
            return i + 1, torch.cond(i == 2, torch.atan, torch.neg, (y,))

        chosen = x[x > 0][1:].reshape(-1, 1)
        return while_loop(lambda i, y: i < 4, body, (torch.tensor(0), chosen))

    x = torch.arange(-2.0, 5)
    ferrule.verify(function, (x,))
    ferrule.explain(function, (x,))
    assert "atan" in capsys.readouterr().out
    ferrule.register_lowering(torch.ops.aten.atan)(lambda x: x * 1)
    with pytest.raises(ferrule.Error, match=r"diverges is\n  aten.atan"):
        ferrule.verify(function, (x,))
