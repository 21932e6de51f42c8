"""Gradients under torch.compile, against eager's: by family of operators, then autograd's rules."""

import copy

import pytest
import torch
from support import assert_matches, assert_same_aliasing, graphs_without_ferrule, via_backend
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ferrule


def leaf(*sizes, dtype=torch.float32):
    return torch.randn(sizes, dtype=dtype, requires_grad=True)


def differentiate(function, args, parameters=()):
    """The results, and the gradients for a random gradient of each."""
    results = function(*args)
    results = list(results) if isinstance(results, tuple | list) else [results]
    generator = torch.Generator().manual_seed(1)
    tracked = [result for result in results if result.requires_grad]
    seeds = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in tracked]
    leaves = [x for x in (*args, *parameters) if getattr(x, "requires_grad", False)]
    return results, torch.autograd.grad(tracked, leaves, seeds, allow_unused=True)


def check(function, *args, **options):
    fast = via_backend(function, **options)
    assert_matches(differentiate(fast, args), differentiate(function, args))


class Apart(nn.Module):
    """Runs each layer on an input of its own, so that one compile serves many cases."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]


def check_layers(*cases, dynamic=None, growths=(0,)):
    """Each case is a layer and its input's sizes. A growth is added to all but the channels."""
    model = Apart([layer for layer, _ in cases])
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5)
    reference = copy.deepcopy(model)
    fast = via_backend(model, dynamic=dynamic)
    for growth in growths:
        args = [leaf(*(n + growth * (i != 1) for i, n in enumerate(sizes))) for _, sizes in cases]
        assert_matches(
            differentiate(fast, args, model.parameters()),
            differentiate(reference, args, reference.parameters()),
        )
        assert_matches(model.state_dict(), reference.state_dict())


def test_matmul():
    def function(a, b, c, v, tall, wide):
        return a @ b, a.mT @ c, b.T @ v, torch.einsum("bij,bik->jk", a, c), F.linear(tall, wide)

    check(function, leaf(3, 5, 7), leaf(7, 19), leaf(3, 5, 2), leaf(7), leaf(601, 9), leaf(53, 9))


def test_convolution():
    check_layers(
        (nn.Conv2d(16, 20, 3, padding=1), (2, 16, 7, 6)),
        (nn.Conv2d(3, 8, 7, stride=2, padding=3), (2, 3, 66, 65)),
        (nn.Conv2d(8, 5, 1, stride=2), (2, 8, 6, 5)),
        (nn.Conv2d(4, 6, (3, 2), stride=(3, 2), dilation=2, padding=(4, 0)), (1, 4, 9, 8)),
        (nn.Conv2d(24, 6, 3, groups=2), (2, 24, 5, 5)),
        (nn.Conv2d(10, 10, 3, stride=2, padding=1, groups=10), (3, 10, 21, 20)),
        (nn.Conv2d(3, 6, 2, groups=3, bias=False), (2, 3, 4, 4)),
        (nn.Conv2d(2, 3, 9, stride=9), (1, 2, 20, 18)),
        (nn.Conv1d(5, 4, 4, stride=3, padding=2), (2, 5, 17)),
        (nn.Conv3d(2, 3, 2, stride=(1, 2, 1), padding=1), (2, 2, 3, 4, 3)),
    )


def test_transposed_convolution():
    check_layers(
        (nn.ConvTranspose2d(6, 4, 3, 2, padding=1, output_padding=1), (2, 6, 4, 5)),
        (nn.ConvTranspose2d(4, 6, 2, 3, groups=2, dilation=2), (2, 4, 3, 3)),
        (nn.ConvTranspose2d(5, 5, 4, 2, padding=3, groups=5), (2, 5, 6, 5)),
        (nn.ConvTranspose1d(3, 2, 1, 2, padding=1), (2, 3, 5)),
        (nn.ConvTranspose3d(2, 2, 2, (2, 1, 1)), (1, 2, 2, 3, 2)),
    )


def test_norms():
    check_layers(
        (nn.LayerNorm(20), (3, 101, 20)),
        (nn.LayerNorm([3, 4], elementwise_affine=False), (2, 3, 4)),
        (nn.RMSNorm(9), (4, 9)),
        (nn.GroupNorm(2, 6), (3, 6, 4, 5)),
        (nn.GroupNorm(3, 3, affine=False), (2, 3, 7)),
        (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (2, 3, 7)),
        (nn.BatchNorm1d(5, momentum=0.3), (301, 5)),
        (nn.BatchNorm2d(4), (3, 4, 9, 40)),
        (nn.BatchNorm2d(4).eval(), (2, 4, 3, 3)),
        (nn.BatchNorm3d(2, affine=False, track_running_stats=False), (2, 2, 3, 2, 2)),
    )


def test_pooling_and_resampling():
    check_layers(
        (nn.MaxPool1d(2), (2, 3, 9)),
        (nn.MaxPool2d(3, 2, 1), (2, 10, 7, 8)),
        (nn.MaxPool2d(2, 1, dilation=2, ceil_mode=True), (3, 6, 5)),
        (nn.MaxPool3d(2), (1, 2, 4, 5, 4)),
        (nn.AdaptiveMaxPool2d(3), (2, 2, 7, 5)),
        (nn.AvgPool2d(3, 2, 1, count_include_pad=False), (2, 3, 6, 7)),
        (nn.AvgPool3d(2), (1, 2, 4, 4, 3)),
        (nn.AdaptiveAvgPool2d((3, 2)), (2, 3, 7, 5)),
        (nn.Upsample(scale_factor=2), (1, 2, 3, 3)),
        (nn.Upsample(scale_factor=1.5, mode="bilinear"), (1, 2, 4, 3)),
        (nn.ReflectionPad2d(1), (1, 2, 3, 3)),
    )


def test_activations():
    layers = [nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(), nn.Sigmoid(), nn.ELU()]
    layers += [nn.Hardswish(), nn.LeakyReLU(), nn.PReLU(), nn.Softplus(), nn.Mish(), nn.GLU()]
    check_layers(*[(layer, (3, 8)) for layer in (*layers, nn.Softmax(0), nn.LogSoftmax(1))])


def test_attention():
    def function(query, key, value, bias, allowed):
        attend = F.scaled_dot_product_attention
        return (
            attend(query, key, value, is_causal=True),
            attend(query, key, value, attn_mask=bias, scale=0.3),
            attend(query, key, value, attn_mask=allowed),
            attend(query, key[:, :2], value[:, :2], enable_gqa=True),
            attend(query, key[:, :1], value[:, :1], enable_gqa=True),
        )

    allowed = torch.rand(2, 1, 19, 270) < 0.7
    allowed[0, 0, 3] = False
    operands = leaf(2, 4, 19, 8), leaf(2, 4, 270, 8), leaf(2, 4, 270, 8)
    check(function, *operands, torch.randn(19, 270), allowed)


def test_embedding_and_cross_entropy():
    def function(table, scores, maps, ids, weight):
        labels = ids.flatten()
        return (
            F.embedding(ids, table, padding_idx=2),
            F.embedding(ids, table, scale_grad_by_freq=True),
            F.cross_entropy(scores, labels, ignore_index=1),
            F.cross_entropy(scores, labels, weight, reduction="none"),
            F.cross_entropy(scores, labels, weight, reduction="sum", label_smoothing=0.1),
            F.cross_entropy(scores[0], labels[0]),
            F.cross_entropy(maps, ids[None], weight),
        )

    ids = torch.randint(5, (3, 4))
    check(function, leaf(5, 20), leaf(12, 5), leaf(1, 5, 3, 4), ids, torch.rand(5))


def eager_scales_by_frequency():
    """Old versions divide a row's gradient by the frequency of another row."""
    table, ids = leaf(3, 1), torch.tensor([[0, 0, 0, 1, 1, 2]])
    F.embedding_bag(ids, table, mode="sum", scale_grad_by_freq=True).sum().backward()
    return torch.allclose(table.grad, torch.ones(3, 1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_embedding_bags(dynamic):
    def function(table, ids, offsets, weights):
        return (
            *(
                F.embedding_bag(ids, table, offsets, mode=mode, **options)
                for mode in ("sum", "mean", "max")
                for options in ({}, {"padding_idx": 2, "include_last_offset": True})
            ),
            F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights),
            F.embedding_bag(
                ids, table, offsets, mode="sum", per_sample_weights=weights, padding_idx=-1
            ),
            F.embedding_bag(ids, table, offsets, scale_grad_by_freq=scales),
            F.embedding_bag(ids.view(2, -1).int(), table, mode="max"),
        )

    scales = eager_scales_by_frequency()
    table = torch.randn(5, 19).round()  # so that maxima tie
    table[3, 0] = torch.nan
    ids, offsets = torch.tensor([3, 1, 1, 2, 2, 4, 0, 3, 2, 1]), torch.tensor([0, 3, 3, 5, 10])
    check(function, table.requires_grad_(), ids, offsets, leaf(10), dynamic=dynamic)


@pytest.mark.parametrize(
    ("sizes", "mode"),
    [((4, 5), "bilinear"), ((4, 1), "bicubic"), ((3, 4), "nearest"), ((3, 2, 4), "bilinear")],
)
def test_grid_sample(sizes, mode):
    def function(image, grid):
        cases = [("zeros", True), ("border", False), ("reflection", mode == "bicubic")]
        return [F.grid_sample(image, grid, mode, *case) for case in cases]

    grid = torch.randn(2, *[3] * len(sizes), len(sizes)) * 1.5
    grid.view(-1)[:4] = torch.tensor([1, -1, -1, 1])
    check(function, leaf(2, 3, *sizes), grid.requires_grad_())


def test_distances():
    def function(a, b):
        orders = (0, 0.5, 1, 2, 3, torch.inf)
        return [
            torch.cdist(b, a[:1]),
            *(torch.cdist(a, b.detach(), p) for p in orders),
            *(torch.pdist(b, p) for p in orders),
        ]

    a, b = torch.randn(2, 3, 4).round(), torch.randn(5, 4).round()
    b[0] = b[1] = a[0, 0]
    a[1, 2, 1] = torch.nan
    check(function, a.requires_grad_(), b.requires_grad_())


def test_dynamic_shapes(captures):
    block = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 4, 3, padding=1), nn.Flatten()),
    )
    check_layers((block, (2, 3, 15, 20)), dynamic=True, growths=(0, 3, 6))

    def run(compile):
        fast = compile(block)
        for growth in (0, 3, 6):
            fast(leaf(2 + growth, 3, 15 + growth, 20 + growth))

    # An old shape function of pooling guards the remainders of the sizes.
    assert len(captures) in (2, 2 * graphs_without_ferrule(run, dynamic=True))


def test_dynamic_lengths_in_attention():
    def function(x, weight):
        heads = F.layer_norm(x @ weight, [8]).unflatten(-1, (2, 4)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads) / x.shape[1] ** 0.5

    fast, weight = via_backend(function, dynamic=True), leaf(8, 8)
    for sizes in [(3, 100, 8), (2, 7, 8)]:
        args = leaf(*sizes), weight
        assert_matches(differentiate(fast, args), differentiate(function, args))


def test_autocast_reaches_the_forward_and_not_the_backward():
    def function(x, weight):
        with torch.autocast("cpu", enabled=False):
            exact = x @ weight
        return exact, x.round() @ weight.round()

    args = leaf(5, 7), leaf(7, 3)
    fast = via_backend(function)
    actual = differentiate(torch.autocast("cpu")(fast), args)
    assert_matches(actual, differentiate(torch.autocast("cpu")(function), args))
    assert actual[0][1].dtype == torch.bfloat16


def test_gradients_with_any_strides_and_a_retained_graph():
    def function(x, weight):
        return F.conv2d(x, weight).tanh()

    args = leaf(2, 3, 5, 5), leaf(4, 3, 2, 2)
    actual, expected = via_backend(function)(*args), function(*args)
    assert_same_aliasing(actual, expected)
    seeds = [torch.randn(2, 4, 4, 4), torch.randn(4, 4, 4, 2).permute(3, 0, 2, 1)]
    for seed in [*seeds, torch.randn(4).expand(2, 4, 4, 4)]:
        assert_matches(
            torch.autograd.grad(actual, args, seed, retain_graph=True),
            torch.autograd.grad(expected, args, seed, retain_graph=True),
        )


def test_a_graph_may_be_retained_after_one_that_was_not():
    fast, x = via_backend(lambda x: (x @ x).exp() @ x), leaf(3, 3)
    (first,) = torch.autograd.grad(fast(x).sum(), x)
    assert torch.equal(torch.autograd.grad(fast(x).sum(), x, retain_graph=True)[0], first)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unused_result_gives_no_gradient_and_no_nan(dynamic):
    def function(x, other):
        left, right = x.unbind(1)
        return left * 2, right.exp(), (x - x.detach()).sqrt() * other

    fast = via_backend(function, dynamic=dynamic)
    args = leaf(5, 2), leaf(2)
    for used in (slice(1), slice(2)):
        assert_matches(
            differentiate(lambda *args, used=used: fast(*args)[used], args),
            differentiate(lambda *args, used=used: function(*args)[used], args),
        )


def test_views_detached_results_and_related_arguments():
    def function(a, b):
        with torch.no_grad():
            constant = a * 3
        product = a * b * constant
        return product, product[1:], a[:2], constant, product.argmax(), product.detach()

    a, fast = leaf(4), via_backend(function)
    assert_matches(
        differentiate(lambda a: fast(a, a.exp()), [a]),
        differentiate(lambda a: function(a, a.exp()), [a]),
    )


def test_a_write_to_an_argument_passes_its_gradient_on():
    def write(cache, x):
        cache[0] = x * 2
        return x + 1

    def through(function):
        cache = torch.zeros(2, 3)
        return lambda x: (function(cache, x), cache.sin())

    x = leaf(3)
    assert_matches(
        differentiate(through(via_backend(write)), [x]), differentiate(through(write), [x])
    )


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0]


def test_custom_functions_and_checkpoints():
    def function(x, weight):
        inner = checkpoint(lambda x: (x @ weight).sin(), x, use_reentrant=False)
        return Reversed.apply(inner)

    check(function, leaf(3, 4), leaf(4, 5))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_backward_of_dropout_uses_the_forwards_mask(checkpointed):
    def drop(x):
        return F.dropout(x.exp(), 0.4)

    def function(x):
        return checkpoint(drop, x, use_reentrant=False) if checkpointed else drop(x)

    x, fast = leaf(2000), via_backend(function)
    results = [fast(x), fast(x)]
    assert not torch.equal(*results)
    for result in results:
        assert 700 < (result == 0).sum() < 900
        assert_matches(torch.autograd.grad(result.sum(), x)[0], result)


def test_a_second_derivative_raises():
    x = leaf(4)
    (first,) = torch.autograd.grad(via_backend(torch.exp)(x).sum(), x, create_graph=True)
    assert_matches(first, x.exp())
    with pytest.raises(RuntimeError, match="double backward"):
        (first.sum() + x.sum()).backward()


@torch.library.custom_op("ferrule_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@torch.library.custom_op("ferrule_tests::cube_slope", mutates_args=())
def cube_slope(x: torch.Tensor) -> torch.Tensor:
    return 3 * x**2


cube.register_fake(torch.empty_like)
cube_slope.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: gradient * cube_slope(*ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_single_operators_fall_back_in_both_passes():
    def function(x, weight):
        return cube(F.conv2d(x, weight)).sin()

    args = leaf(2, 3, 4, 4), leaf(2, 3, 2, 2)
    with pytest.warns(UserWarning, match="running part of the graph") as warned:
        check(function, *args, fallback=True)
    assert any("cube_slope" in str(warning.message) for warning in warned)
    with pytest.raises(ferrule.UnsupportedError, match=r"ferrule_tests\.cube"):
        check(function, *args)


def test_an_operator_without_a_gradient_is_refused_or_run_in_pytorch():
    x = leaf(3)
    with pytest.raises(ferrule.UnsupportedError, match=r"(?s)cannot be traced.*no_grad"):
        via_backend(lambda x: cube_slope(x))(x)
    with pytest.warns(UserWarning, match="whole graph"):
        assert_matches(via_backend(lambda x: cube_slope(x), fallback=True)(x), 3 * x**2)


def test_an_error_of_dynamos_in_tracing_gradients_is_a_refusal(monkeypatch):
    def fail(*args):
        raise torch._dynamo.exc.UncapturedHigherOrderOpError("the strides of a loop differ")

    monkeypatch.setattr("ferrule._compat_autograd.differentiate", fail)
    x = leaf(3)
    with pytest.raises(ferrule.UnsupportedError, match=r"cannot be traced.*strides of a loop"):
        via_backend(lambda x: x.sin())(x)
    with pytest.warns(UserWarning, match="whole graph"):
        assert_matches(via_backend(lambda x: x.cos(), fallback=True)(x), x.cos())


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_integer_convolutions_and_pools(dtype):
    def function(x, weight):
        wide = x.long() - 40
        return (
            F.conv2d(x, weight, weight[:, 0, 0, 0], stride=2, padding=1, groups=2),
            F.conv_transpose2d(wide, weight.long(), stride=2, padding=1),
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.avg_pool2d(wide, 3, 2, 1),
        )

    args = torch.randint(90, (2, 4, 5, 6), dtype=dtype), torch.randint(9, (4, 2, 3, 2), dtype=dtype)
    assert_matches(via_backend(function)(*args), function(*args))


def test_an_unused_result_that_shares_work_adds_no_nan():
    def function(x):
        hidden = x * 2
        left, right = hidden.chunk(2, 1)
        return hidden.mean() + left.sum(), (hidden[0] * 0).sqrt(), (right * 0).sqrt()

    x = leaf(3, 4)
    losses = (call(x)[0] for call in (via_backend(function), function))
    assert_matches(*(torch.autograd.grad(loss, x) for loss in losses))


def test_weight_norm():
    def function(v, first, last):
        return torch._weight_norm(v, first, 0), torch._weight_norm(v, last, 2)

    check(function, leaf(4, 3, 5), leaf(4, 1, 1), leaf(1, 1, 5))
