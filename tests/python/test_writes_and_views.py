"""Writes, aliasing, strides and state behave as in eager."""

import pytest
import torch
from support import ENTRY_POINTS, assert_matches, assert_same_aliasing, via_backend
from torch import nn

import ferrule


def write_through_views(x):
    x.t()[1:3].mul_(2)
    first, second = x.chunk(2)
    first += second
    x.diagonal().zero_()
    return x.sum(0)


def write_after_contiguous(x):
    y = x.contiguous()
    y.add_(1)
    return y * 2


def change_layout_in_place(x):
    y = x + 1
    row = y[0]
    y.t_().unsqueeze_(0)
    y[0, 1] = 5
    return y, row * 2


def write_to_out(x):
    fresh = torch.empty(0)
    torch.add(x, 1, out=fresh)
    torch.mul(fresh[0], 2, out=x[1])
    return fresh


def write_with_another_dtype(x):
    y = x.clone()
    y += x.double() / 3
    y[0] = x[1].long()
    return y


def strided_views_of_a_temporary(x):
    y = x * 2
    return y[1:].as_strided([2, 3], [1, 2]) + 1, y.as_strided([3], [5], 1) * 2


def write_through_as_strided(x):
    y = x.clone(memory_format=torch.contiguous_format)
    y[1:].as_strided([3], [5]).neg_()
    return y


def as_strided_after_a_write_in_another_layout(x):
    y = x * 2
    torch.add(x.t(), 1, out=y)
    corner = y.as_strided([2, 3], [1, 2]) * 1
    y.fill_diagonal_(3)
    return y, corner


def return_aliases(x):
    y = x + 1
    return x, x[1:, ::2], y, y, y.t(), y[0], x.detach()


def return_gaps_and_repeats(x):
    return (x + 1)[:, 1], x.sum(0).expand(2, -1), (x * 2).t(), x.new_zeros(0, 3)


def return_written_argument(x):
    return x.relu_(), x[2], x + 1


def write_through_expand(x):
    y = x * 2
    y[0].expand(3, 4)[1].mul_(3)
    y[:, 1:2].expand(4, 5)[2:].fill_(7)
    return y


def write_through_unfold(x):
    y = x * 2
    windows = y.unfold(1, 2, 1)
    windows[:, 1].add_(1)
    y.unfold(0, 2, 2)[..., 0].neg_()
    return y, windows.sum(-1)


def resize_temporaries(x):
    y, longer = x + 1, x * 2
    shorter = y[1:].resize_(2, 3)
    shorter += 1
    longer.resize_(5, 4)[4] = 3
    return y, shorter, longer, x.clone().resize_as_(x[:3, :2])


def set_a_temporary(x):
    y = torch.empty(0).set_(x[1:])
    y.mul_(2)
    return y + 1, x.clone().set_()


def new_tensors_with_gaps_and_overlaps(x):
    overlapping = torch.empty_strided((2, 4), (0, 1))
    overlapping[0] = x[0]
    return overlapping, overlapping[1] * 2, x.new_empty_strided((4,), (3,)).copy_(x[1])


def for_each(x):
    rows = list(x.unbind())
    torch._foreach_mul_(rows[:2], [2.0, 3.0])
    torch._foreach_addcdiv_(rows[:2], rows[2:], torch._foreach_exp(rows[2:]), value=0.5)
    return torch._foreach_norm(rows)


LAYOUTS = {
    "contiguous": lambda: torch.randn(4, 4),
    "transposed": lambda: torch.randn(4, 4).t(),
    "stepped": lambda: torch.randn(6, 9)[1:5, 1::2],
}
FUNCTIONS = [
    write_through_views,
    write_after_contiguous,
    change_layout_in_place,
    write_to_out,
    write_with_another_dtype,
    strided_views_of_a_temporary,
    write_through_as_strided,
    as_strided_after_a_write_in_another_layout,
    return_aliases,
    return_gaps_and_repeats,
    return_written_argument,
    write_through_expand,
    write_through_unfold,
    resize_temporaries,
    set_a_temporary,
    new_tensors_with_gaps_and_overlaps,
    for_each,
]


def check(fast, function, make):
    torch.manual_seed(1)
    args = make()
    torch.manual_seed(1)
    reference_args = make()
    actual, expected = (args, fast(*args)), (reference_args, function(*reference_args))
    assert_matches(actual, expected)
    assert_same_aliasing(actual, expected)


@pytest.mark.parametrize("via", ENTRY_POINTS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_layout_through_one_module(function, via):
    fast = via(function, (torch.randn(4, 4),))
    for make in LAYOUTS.values():
        check(fast, function, lambda make=make: (make(),))


def views_as_other_dtypes(x):
    dtypes = (torch.uint8, torch.bfloat16, torch.float16, torch.int32, torch.float64)
    bits = [x.view(dtype).clone().view(torch.int16) for dtype in dtypes]
    x.view(torch.int16)[1:, 1::2] &= 0x3FFF
    y = x * 2
    y.view(torch.int64)[0] ^= 1 << 31
    return bits, y, y[1:].view(torch.int8), x[1].view(torch.int64), (x > 0).view(torch.int32) + 1


@pytest.mark.parametrize("via", ENTRY_POINTS)
def test_views_as_other_dtypes(via):
    fast = via(views_as_other_dtypes, (torch.randn(3, 4),))
    for make in (lambda: torch.randn(3, 4), lambda: torch.randn(4, 6)[1:, 2:]):
        check(fast, views_as_other_dtypes, lambda make=make: (make(),))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.view(torch.bool).view(torch.uint8) + 1, "view as bool"),
        (lambda x: x.view(torch.bool)[0].fill_(True), "from or to bool"),
        (lambda x: x.unfold(0, 2, 1).add_(1), "overlap"),
        (lambda x: x.resize_(2), "shape of an argument"),
        (lambda x: (x + 1)[1:].resize_(9), "other tensors share"),
    ],
)
def test_writes_and_views_without_an_exact_form_are_refused(function, message):
    with pytest.raises(ferrule.UnsupportedError, match=message):
        ferrule.optimize(function, (torch.ones(4),))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_optimizer_step(kind):
    def train(wrap):
        torch.manual_seed(1)
        parameters = list(nn.Linear(3, 2).parameters())
        step = wrap(kind(parameters, lr=0.1, weight_decay=0.1, foreach=True).step)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        return parameters

    assert_matches(train(via_backend), train(lambda step: step))


def test_optimize_leaves_the_example_alone_and_a_call_bumps_its_version():
    x = torch.ones(3)
    fast = ferrule.optimize(lambda x: x.add_(1), (x,))
    assert x.tolist() == [1, 1, 1]
    loss = (x * torch.ones(3, requires_grad=True)).sum()
    assert fast(x) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_as_strided_follows_the_offset_of_each_call():
    def function(x):
        return x.as_strided([2], [1], 3) + x.as_strided([2], [2], x.storage_offset() + 1)

    storage = torch.randn(10)
    fast = ferrule.optimize(function, (storage[:6],))
    for start in (0, 2):
        assert_matches(fast(storage[start : start + 6]), function(storage[start : start + 6]))


@pytest.mark.parametrize("via", ENTRY_POINTS)
def test_arguments_that_overlap_only_after_the_example(via):
    def function(a, b):
        a.mul_(2)
        return a + b

    fast = via(function, (torch.randn(4), torch.randn(4)))
    check(fast, function, lambda: (torch.randn(4), torch.randn(4)))
    check(fast, function, lambda: ((base := torch.randn(9))[3:7], base[1:5]))
    check(fast, function, lambda: ((base := torch.randn(9))[0:8:2], base[2:6]))
    check(fast, function, lambda: (torch.randn(4),) * 2)


def test_arguments_whose_own_elements_overlap():
    def function(a, b):
        a[0].add_(1)
        return a * b

    fast = ferrule.optimize(function, (torch.randn(2, 3), torch.randn(2, 3)))
    check(fast, function, lambda: (torch.randn(3).expand(2, 3), torch.randn(2, 3)))
    check(fast, function, lambda: (base := torch.randn(2, 3), base[0].expand(2, 3)))
    x = torch.zeros(()).expand(2, 3)
    with pytest.raises(ferrule.Error, match=r"single memory location|overlap"):
        fast(x, torch.ones(2, 3))
    assert not x.any()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Module()
        self.inner.register_buffer("total", torch.zeros(3))
        self.register_buffer("previous", torch.zeros(3))

    def forward(self, x):
        self.inner.total += x
        previous, self.previous = self.previous, x * 2
        return self.inner.total + 1, previous


def test_buffers_are_state_of_the_module_and_not_of_the_model():
    model, reference = Counter(), Counter()
    previous = model.previous
    fast = ferrule.optimize(model, (torch.ones(3),))
    for x in (torch.randn(3), torch.randn(6)[::2], torch.randn(3)):
        assert_matches(fast(x), reference(x))
    assert_matches(fast.inner.total, reference.inner.total)
    assert model.previous is previous and not model.inner.total.any()
    fast.inner.total.zero_()
    assert_matches(fast(x)[0], x + 1)


def test_a_buffer_that_only_a_later_capture_writes():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bias", torch.zeros(()))

        def forward(self, x):
            if x.shape[0] > 5:
                self.bias += 1
            return x + self.bias

    reference = Model()
    fast = ferrule.optimize(Model(), (torch.ones(3),), dynamic_shapes=True)
    for size in (3, 7, 3, 1):
        assert_matches(fast(torch.ones(size)), reference(torch.ones(size)))


class Remembers(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.memory, self.count = step, None, 0

    def forward(self, x):
        return self.step(self, x)


def caches_a_table(self, x):
    if self.memory is None:
        self.memory = torch.arange(3.0).sin()
    return x + self.memory


def keeps_a_result(self, x):
    self.memory = x.exp()
    return self.memory + 1


def accumulates(self, x):
    self.memory = x if self.memory is None else self.memory + x
    return self.memory * 2


def counts_calls(self, x):
    self.count += 1
    return x * self.count


@pytest.mark.parametrize("step", [caches_a_table, keeps_a_result])
def test_assignments_that_change_nothing_are_accepted_and_undone(step):
    model, x = Remembers(step), torch.randn(6)
    fast = ferrule.optimize(model, (x[:3],))
    assert model.memory is None
    assert_matches([fast(x[:3]), fast(x[::2])], [model(x[:3]), model(x[::2])])


@pytest.mark.parametrize(("step", "name"), [(accumulates, "memory"), (counts_calls, "count")])
def test_state_outside_buffers_is_refused(step, name):
    with pytest.raises(ferrule.UnsupportedError, match=f"assigns to '{name}'"):
        ferrule.optimize(Remembers(step), (torch.ones(3),))


@pytest.mark.parametrize("read", [lambda n: n > 2, lambda n: n == 9, lambda n: n % 5 == 0])
def test_a_counter_that_is_read_is_refused(read):
    calls = {"count": 0}

    def step(x):
        calls["count"] += 1
        return x * 2 if read(calls["count"]) else x

    with pytest.raises(ferrule.UnsupportedError, match=r"assigns to 'calls\.count'"):
        ferrule.optimize(step, (torch.ones(3),))


def test_a_counter_that_is_only_counted_on_is_accepted_and_undone():
    calls = {"count": 0}

    def step(x):
        calls["count"] += 1
        return x * 2

    assert ferrule.optimize(step, (torch.ones(2),))(torch.ones(2)).tolist() == [2, 2]
    assert calls == {"count": 0}


def test_state_that_cannot_be_copied_may_not_change_before_a_later_capture():
    class Settings:
        scale = 1.0

    x = torch.ones(2, 2)
    fast = ferrule.optimize(lambda x: x * Settings.scale, (x,))
    Settings.scale = 7.0
    assert_matches(fast(x), x)
    with pytest.raises(ferrule.Error, match="has changed since optimize"):
        fast(x.t())
