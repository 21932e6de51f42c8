"""The shortcuts that kernels take, where they could change a result; and how work is shared out."""

import math

import pytest
import torch
from support import assert_matches
from torch import nn
from torch.nn import functional

import ferrule
from ferrule._profile import task_times


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 3e38])
def test_winograd_keeps_what_is_not_finite_to_eagers_pixels(value):
    model, x = nn.Conv2d(32, 40, 3, padding=1).eval(), torch.randn(1, 32, 13, 14)
    x[0, 3, 6, 4:6] = x[0, 9, 0, 13] = value
    # In float64, since eager's own method may be Winograd's.
    expected = functional.conv2d(x.double(), model.weight.double(), model.bias.double(), padding=1)
    actual = ferrule.optimize(model, (x,))(x)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_masked_filter_hides_what_lies_under_its_mask():
    model, x = nn.Conv2d(32, 32, 3, padding=1).eval(), torch.randn(1, 32, 16, 16)
    model.weight.data[:5, :, 2] = 0
    fast = ferrule.optimize(model, (x,))
    before = fast(x)
    x[:, :, 9:] = 1e9
    assert torch.equal(fast(x)[:, :5, :9], before[:, :5, :9])


def test_winograd_rounds_alike_beside_a_channel_that_is_not_finite():
    model, x = nn.Conv2d(32, 128, 3).eval(), torch.randn(1, 32, 14, 14)
    clean = ferrule.optimize(model, (x,))(x)
    model.weight.data[0, 0, 0, 0] = torch.inf
    assert torch.equal(ferrule.optimize(model, (x,))(x)[:, 1:], clean[:, 1:])


def test_winograd_follows_new_weights_and_sizes(tmp_path):
    model, other = (nn.Conv2d(32, 32, 3).eval() for _ in range(2))
    fast = ferrule.optimize(model, (torch.randn(2, 32, 16, 16),), dynamic_shapes=True)
    assert_matches(dict(fast.state_dict()), dict(model.state_dict()))
    fast.load_state_dict(other.state_dict())
    fast.save(tmp_path / "conv.ferrule")
    for x in torch.randn(2, 32, 4, 5), torch.randn(3, 32, 31, 8):
        assert_matches(fast(x), other(x))
        assert_matches(ferrule.load(tmp_path / "conv.ferrule")(x), other(x))


@pytest.mark.parametrize("operand, additive", [(0, False), (1, False), (1, True), (2, False)])
def test_a_masked_key_still_spreads_a_nan(operand, additive):
    def attend(q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, mask.log() if additive else mask)

    operands, mask = list(torch.randn(3, 1, 2, 70, 8)), (torch.arange(70) < 20).expand(70, 70)
    fast = ferrule.optimize(attend, (*operands, mask))
    assert_matches(fast(*operands, mask), attend(*operands, mask))
    operands[operand][0, 1, 66, 3] = math.nan
    q, k, v = operands
    expected = (q @ k.mT / math.sqrt(8) + mask.log()).softmax(-1) @ v
    assert expected.isnan().any()
    assert_matches(fast(*operands, mask), expected)


def test_attention_over_8192_tokens_stores_no_scores(capsys):
    x = torch.randn(1, 1, 8192, 8)

    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    ferrule.explain(attend, (x,))
    assert " 0 B of temporaries" in capsys.readouterr().out
    assert_matches(ferrule.optimize(attend, (x,))(x), attend(x))


def _adam(p, m, v, g):
    m.lerp_(g, 0.1)
    v.mul_(0.99).addcmul_(g, g, value=0.01)
    p.addcdiv_(m, v.abs().sqrt() + 1, value=-0.1)


def _reads_the_old_contents_later(a, b, c, d):
    old = a.clone()
    a.add_(b)
    c.copy_(old @ a)


UPDATES = [
    _adam,
    _reads_the_old_contents_later,
    lambda a, b, c, d: a.add_(a.T.clone()),
    lambda a, b, c, d: a.add_(b @ c),
    lambda a, b, c, d: a.copy_(a @ b),
    lambda a, b, c, d: a.copy_(b @ c),
    lambda a, b, c, d: a.copy_(a.softmax(1)),
    lambda a, b, c, d: a.sub_(a.mean(0)),
    lambda a, b, c, d: a.copy_(a.flip(0) + a[3]),
    lambda a, b, c, d: (b.copy_(a.exp() * 0.1), d.copy_(b), a.copy_(b.T)),
    lambda a, b, c, d: d.mul_(2).add_(a).sum(1),
]


@pytest.mark.parametrize("update", UPDATES)
def test_updates_in_place_read_the_old_contents(update):
    tensors = [torch.randn(100, 100) for _ in range(3)] + [torch.randn(100, 100).T]
    theirs = [x.clone() for x in tensors]
    fast = ferrule.optimize(update, tensors)
    assert_matches([fast(*tensors), tensors], [update(*theirs), theirs])


def test_a_failing_call_leaves_its_arguments():
    def update(x, out, index):
        doubled = x * 2
        picked = x[index]
        out.copy_(doubled)
        return picked

    x, out = torch.ones(50), torch.zeros(50)
    fast = ferrule.optimize(update, (x, out, torch.tensor([1])))
    with pytest.raises(ferrule.Error, match="range"):
        fast(x, out, torch.tensor([50]))
    assert not out.any()


@pytest.mark.parametrize("offset", [0, 3])
def test_huge_results_bypass_the_caches_at_any_alignment(offset):
    def update(out, x):
        out.copy_(x + 1)

    x = torch.arange(2**24 + 37, dtype=torch.int32)
    memory = torch.zeros(len(x) + 4, dtype=torch.int32)
    out = memory[offset : offset + len(x)]
    ferrule.optimize(update, (out, x))(out, x)
    assert torch.equal(out, x + 1) and memory.count_nonzero() == len(x)


def _attend(x):
    return functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    "model, sizes",
    [
        (nn.Linear(384, 384), (126, 384)),  # whole strips, or a count would weigh a part as one
        (nn.Linear(1024, 4096), (1, 1024)),
        (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56)),
        (nn.Conv2d(64, 128, 3, stride=2), (1, 64, 57, 57)),
        (nn.Conv2d(96, 96, 7, groups=96), (1, 96, 62, 62)),
        (_attend, (1, 12, 128, 64)),
        (nn.LayerNorm(768), (4096, 768)),
    ],
)
def test_up_to_64_threads_get_nearly_equal_numbers_of_tasks(model, sizes):
    x = torch.randn(sizes)
    x = x.contiguous(memory_format=torch.channels_last) if isinstance(model, nn.Conv2d) else x
    fast = ferrule.optimize(model.eval() if isinstance(model, nn.Module) else model, (x,))
    for threads in (1, 2, 3, 5, 8, 12, 16, 24, 32, 48, 64):
        [tasks] = map(len, task_times(fast, threads, x))
        assert tasks / threads >= 0.75 * math.ceil(tasks / threads), f"{tasks} for {threads}"
