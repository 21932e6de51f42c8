"""Operators to compare with eager, in groups that share their arguments and one compilation."""

import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from support import eager_can

aten = torch.ops.aten
NAN, INF = float("nan"), float("inf")


@dataclasses.dataclass
class Group:
    """`compute` returns named results. `make(n)` gives its arguments for a size `n`."""

    compute: Callable
    make: Callable

    def varying_axes(self):
        """The `dynamic_shapes` that name the axes which follow `n`."""
        return tuple(
            {axis: torch.export.Dim.AUTO for axis in range(a.dim()) if a.size(axis) != b.size(axis)}
            for a, b in zip(self.make(3), self.make(4), strict=True)
        )


GROUPS = {}


def group(make):
    def register(compute):
        GROUPS[compute.__name__] = Group(compute, make)
        return compute

    return register


def special_floats(n):
    """Two tensors that pair every special value with every other, `n` times over."""
    values = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, -20.0])
    return tuple(side.repeat(n, 1) for side in torch.cartesian_prod(values, values).t())


def signed_integers(n):
    a = torch.tensor([11, -11, 11, -11, 0, -9, 1, -1, 2**31 - 1], dtype=torch.int32)
    b = torch.tensor([3, 3, -3, -3, -5, 3, -2, -3, 40], dtype=torch.int32)
    return a.repeat(n, 1), b.repeat(n, 1)


@group(special_floats)
def float_arithmetic(a, b):
    binary = [torch.add, torch.sub, torch.mul, torch.div, torch.floor_divide, torch.remainder]
    binary += [torch.fmod, torch.maximum, torch.minimum, torch.fmax, torch.atan2, torch.hypot]
    binary += [torch.copysign, torch.eq, torch.ne, torch.lt, torch.ge, torch.logical_xor]
    return {
        **{function.__name__: function(a, b) for function in binary},
        **{f"pow {exponent}": a**exponent for exponent in (0, 2, 3, -1, -2, 0.5, -0.5, 1.7)},
        "alpha": (torch.add(a, b, alpha=3), torch.sub(a, b, alpha=0.5), 2 - a),
        "trunc": torch.div(a, b, rounding_mode="trunc"),
        "clamp": (a.clamp(-1, 2), a.clamp(min=b), a.clamp(3, 1)),
        "classes": (a.isnan(), a.isinf(), a.isfinite(), a.sign(), a.angle(), a.nan_to_num(1, 2, 3)),
    }


@group(lambda n: special_floats(n)[:1])
def activations(x):
    functions = [F.relu, F.relu6, F.silu, F.mish, F.elu, F.softplus, F.leaky_relu, F.hardswish]
    functions += [F.hardsigmoid, torch.sigmoid, torch.tanh, torch.rsqrt, torch.exp2, torch.round]
    finite = x.nan_to_num(0, 9, -9)
    return {
        **{function.__name__: function(x) for function in functions},
        "gelu": (F.gelu(finite), F.gelu(finite, approximate="tanh")),
        "dropout": F.dropout(x, 0.5, training=False),
        "lerp": finite.lerp(finite * 2, 0.75),
    }


_BOUNDS = (-1, 300) if eager_can(torch.ones(1, dtype=torch.uint8).clamp, -1, 300) else (0, 255)


@group(signed_integers)
def integer_arithmetic(a, b):
    return {
        "division": (a // b, torch.div(a, b, rounding_mode="trunc"), a / b),
        "remainder": (a % b, torch.fmod(a, b), a % -4),
        "pow": (a**3, a.to(torch.int8) ** b.to(torch.int8)),
        "bits": (a & b, a | 5, a ^ b, ~a, a << b, a >> b),
        "unary": (a.abs(), -a, a.sign(), a.floor(), a.relu()),
        "bounds beyond the dtype": a.to(torch.uint8).clamp(*_BOUNDS),
        "matmul": a @ b.t(),
        "bool": ((a > 0) + (b > 0), (a > 0) * (b > 0), (a > 0).sum(1), (a > 0).cumsum(1)),
    }


@group(lambda n: (torch.randn(n, 8) * 4, torch.randint(0, 256, (n, 8), dtype=torch.uint8)))
def promotion(x, byte):
    half, brain, third = x.half(), x.bfloat16(), torch.full((), 1 / 3, dtype=torch.float64)
    return {
        "numbers": (byte + 1.5, byte + 200, byte > 100.5, byte == 256, (byte > 9) + 2),
        "rank 0": (x * third, byte * third, half + third, x < third),
        "neither holds the other": (half + brain, half < brain, byte > byte.to(torch.int8)),
        "a factor is not rounded": (brain * 0.3, brain / 0.3, half * 0.3),
        "a term is rounded": (brain + 0.3, brain == brain + 1e-3),
        "rounded per operator": (brain * brain + brain, x - half.float()),
        "where": (torch.where(x > 0, byte, 0.5), half.masked_fill(x > 0, -1e4)),
        "cat": torch.cat([byte, half]),
        "out": torch.gt(x, 0, out=torch.empty_like(x)),
    }


@group(lambda n: (torch.randn(n, 4, 6),))
def views(x):
    return {
        "reshape": (x.view(-1, 3), x.permute(2, 0, 1).reshape(6, -1), x[:, :1].squeeze(1)),
        "slice": (x[1:], x[:-1], x[-2:, ::3], x[:, 3:1], x[..., -100:100:4], x[-1, 2]),
        "split": (x.split(4, -1), x.split([1, 3], 1), x.unbind(1), x.chunk(2, 2)),
        "repeat": (x[:, None].expand(-1, 2, -1, -1), x.repeat(2, 1, 2, 1)),
        "flip and roll": (x.flip(0, -1), x.roll((1, -8), (0, 2)), x.roll(5)),
        "diagonal": (x.diagonal(1, 1, 2), x.diagonal(-1, 2, 1), x.tril(1), x.triu(-1)),
        "windows": (x.unfold(2, 3, 2), x.as_strided((3, 3), (7, 2), 1)),
        "rank 0": (x[0, 0, 0].t(), x[0, 0, 0].softmax(0), x[0, 0, 0].sum(-1)),
        "pixel_shuffle": F.pixel_shuffle(x.view(-1, 4, 2, 3), 2),
    }


@group(lambda n: (torch.randn(n, 4, 6),))
def assembly(x):
    written = x.clone()
    written[1:, ::2] = x[:-1, 1::2]
    written[-1, :, 0] = 7
    written.diagonal(0, 1, 2).mul_(2)
    return {
        "writes": written,
        "cat": (torch.cat([x, x[:1], x.new_zeros(0)]), torch.stack([x, -x], -1)),
        "constant": (F.pad(x, (1, 2, 0, 1), value=0.5), F.pad(x, (-2, 3, 1, -1, 1, 0))),
        **{mode: F.pad(x, (2, 3, 1, 2), mode) for mode in ("reflect", "replicate", "circular")},
        "arange": (torch.arange(x.size(0)), torch.arange(6, -6, -2.0), torch.arange(0, 1, 0.3)),
        "full": (x.new_full((2,), 3), torch.full_like(x.long(), 2.75), x.new_ones(()) * x.size(0)),
        "eye": torch.eye(3, 4),
    }


@group(lambda n: (torch.randn(n, 5, 4), torch.tensor([[3, 0, 3], [1, 2, 0]])))
def indexing(x, index):
    row, spread = index[0], index[None].expand(2, -1, -1)
    masked = x.clone()
    masked[x[..., 0] > 0] = x[0, 0]
    return {
        "index": (x[:, index], x[..., -1 - index], x[index % 2, :, row], x[:, index, row]),
        "select": (x.index_select(-1, row), x.gather(1, spread), F.embedding(index, x[0])),
        "bags": [F.embedding_bag(index, x[0], mode=mode) for mode in ("sum", "mean", "max")],
        "put": (x.index_put((index % 2,), x[0], accumulate=True), masked),
        "scatter": (x.scatter(2, spread, 9.0), x.scatter_add(2, spread, x)),
        **{
            reduce: x.scatter_reduce(2, spread, x, reduce, include_self=False)
            for reduce in ("sum", "prod", "mean", "amax", "amin")
        },
        "slices": (x.index_add(2, row, x[..., :3], alpha=2), x.index_copy(2, index[1], x[..., 1:])),
        "flat": (x.take(-index), x.put(index, x[0, :3, :2], accumulate=True)),
        "isin": (torch.isin(index, row), torch.isin(x.long(), index, invert=True)),
        "masked_scatter": x.masked_scatter(x > 0, -x),
        "sorter": torch.searchsorted(x, x[..., :2].contiguous(), sorter=x.argsort()),
        "renormalized": [F.embedding(index, x[0].clone(), None, 1.5, order) for order in (1, 2)],
        "search": torch.bucketize(index, torch.arange(4) // 2 * 2, right=True),
    }


def rows_with_ties_and_nan(n):
    x = torch.randint(-3, 4, (n, 3, 19)).float()
    x[0, 0, 5] = x[0, 0, 11] = x[1, 2, 18] = NAN
    return x, torch.randn(n, 3, 19) + 100


@group(rows_with_ties_and_nan)
def reductions(x, offset):
    nothing = x[:, :0]
    return {
        "sum": (offset.sum(), offset.sum(dim=[]), offset.mean((0, 2), True), x.nansum(-1)),
        "extremes": (x.amax(2), x.amin((0, 1)), tuple(x.max(2)), tuple(x.min(0, True))),
        "positions": (x.argmax(2), x.argmin(1), offset.permute(2, 0, 1).argmax()),
        "quantifiers": (x.any(1), x.all(), (x > 0).to(torch.uint8).any(0), x.any(dim=())),
        "spread": (offset.var(2), offset.std((0, 2), correction=0), torch.var_mean(offset)),
        "running": (x.cumsum(0), x.cumprod(1), tuple(x.cummax(2)), x.prod(1)),
        "norms": [torch.linalg.vector_norm(offset, order, 2) for order in (0, 1, 2, 3, INF)],
        "empty": (nothing.sum(1), nothing.prod(1), nothing.mean(1), nothing.all(1)),
        "softmax": (x.softmax(2), x.log_softmax(0), aten._safe_softmax(x - INF, 1)),
    }


@group(lambda n: (torch.randn(n, 6, 3, 5) + 2, torch.rand(4, 6) + 0.5))
def normalizations(x, parameters):
    weight, bias, mean, variance = parameters
    return {
        "layer": (
            F.layer_norm(x, (3, 5)),
            torch.native_layer_norm(x.transpose(1, 3), (6,), weight, bias, 0.1),
        ),
        "rms": (F.rms_norm(x, (5,), weight[:5]), F.rms_norm(x * 1e-4, (3, 5))),
        "group": F.group_norm(x, 2, weight, bias),
        "batch": F.batch_norm(x, mean, variance, weight, bias),
        "batch statistics": F.batch_norm(x, None, None, weight, None, training=True),
        "instance": F.instance_norm(x, weight=weight, bias=bias),
    }


@group(lambda n: (torch.randn(2, n, 7), torch.randn(5, 7)))
def matmuls(x, weight):
    bias, poisoned = weight[:, 0], weight[:, 0] * NAN
    return {
        "linear": (F.linear(x, weight, bias), F.linear(x[0, 0], weight)),
        "matmul": (x @ weight[0], weight[0] @ x.mT, x[:, None] @ x.mT, weight[0] @ weight[1]),
        "addmm": torch.addmm(bias, x[0], weight.t(), beta=0.5, alpha=2),
        "beta of 0": torch.baddbmm(poisoned, x, weight.t().expand(2, -1, -1), beta=0),
        "empty": x[..., :0] @ weight[:, :0].t(),
        "addbmm": torch.addbmm(bias, x, torch.stack([weight.t(), -2 * weight.t()])),
        "distances": (torch.cdist(x, weight, p=1), torch.pdist(weight)),
    }


@group(lambda n: (torch.randn(2, 4, n + 4, 8), torch.randn(4, 4, 3, 2)))
def convolutions(x, weight):
    bias = weight[:, 0, 0, 0]
    return {
        "strided": F.conv2d(x, weight, bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
        "grouped": F.conv2d(x, weight[:, :2], groups=2),
        "depthwise": F.conv2d(x, weight[:, :1], padding="same", dilation=(1, 2), groups=4),
        "unbatched 1d": F.conv1d(x[0, ..., 0], weight[..., 0], bias, padding=1),
        "3d": F.conv3d(x[:, None], weight[:, None]),
        "transposed": F.conv_transpose2d(x, weight[:, :2], bias, 2, (1, 2), (1, 0), groups=2),
    }


@group(lambda n: (torch.randint(-9, 9, (2, 3, n + 4, 10)).float(),))
def pools(x):
    return {
        "max": (F.max_pool2d(x, 3, 2, 1), F.max_pool1d(x[0], 2)),
        "indices": F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        "dilated": F.max_pool2d(x, 2, 1, 1, dilation=2, return_indices=True),
        "average": (F.avg_pool2d(x, 3, 3, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, True)),
        "divisors": (
            F.avg_pool2d(x, 3, 2, 1, False, False),
            F.avg_pool3d(x, 2, divisor_override=3),
        ),
        "adaptive": (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 4))),
        "adaptive max": F.adaptive_max_pool2d(x, (2, 3), return_indices=True),
    }


@group(lambda n: (torch.randn(1, 2, n, 8),))
def resampling(x):
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
    return {
        **{f"{mode} by size": F.interpolate(x, (7, 5), mode=mode) for mode in modes},
        "corners": F.interpolate(x, (4, 11), mode="bilinear", align_corners=True),
    }


def image_with_a_nan(n):
    x = torch.randn(1, 2, n, 23)
    x[0, 1, 0, 0] = NAN
    return (x,)


@group(image_with_a_nan)
def antialiasing(x):
    resize = functools.partial(F.interpolate, antialias=True)
    return {
        "by size": [resize(x, (4, 5), mode=mode) for mode in ("bilinear", "bicubic")],
        "corners": resize(x, (2, 30), mode="bilinear", align_corners=True),
        "by factor": resize(x[:, :, :3], scale_factor=(1.1, 0.35), mode="bicubic"),
    }


@group(lambda n: (torch.randn(2, 6, n), torch.tensor([[1, 0, 3, 2], [0, 6, 0, 0]])))
def segments(x, lengths):
    reduce, offsets = torch.segment_reduce, torch.tensor([1, 1, 2, 5])
    return {
        name: (
            reduce(x, name, lengths=lengths, axis=1),
            reduce(x[0], name, offsets=offsets, initial=2),
        )
        for name in ("sum", "mean", "prod", "min", "max")
    }


@group(lambda n: (torch.tensor(-2.7), torch.empty(n, 0)))
def even_steps(start, rows):
    return {
        str(dtype): [
            torch.linspace(start, 50.9, 50, dtype=dtype),
            torch.linspace(1, 0, rows.size(0), dtype=dtype),
            torch.linspace(3.5, -4, 1, dtype=dtype),
            torch.logspace(start, 6, 9, dtype=dtype),
            torch.logspace(1.5, 0, 1, base=3, dtype=dtype),
        ]
        for dtype in (torch.float32, torch.float64, torch.int64, torch.int32)
    }


@group(lambda n: (torch.randn(n, 2, 5, 8),))
def resampling_by_factor(x):
    return {
        f"{mode} {factor}": F.interpolate(x, scale_factor=factor, mode=mode)
        for mode in ("nearest", "bilinear")
        for factor in (1.1, 1.7, 2)
    }


@group(lambda n: (torch.randn(2, 4, n, 8), torch.randn(2, 4, 6, 8), torch.randn(n, 6)))
def attention(query, key, bias):
    attend, value = F.scaled_dot_product_attention, key[..., :5] * 2
    allowed = (bias > 0) & (torch.arange(bias.size(0)) != 1)[:, None]
    return {
        "bias": attend(query, key, value, bias, scale=0.3),
        "a row is fully masked": attend(query, key, value, allowed),
        "causal": (
            attend(query, key, value, is_causal=True),
            attend(key, query, query, is_causal=True),
        ),
        "grouped": attend(query, key[:, :2], value[:, :2], enable_gqa=True),
        "broadcast": attend(query, key[:1, :1], value[:1, :1]),
    }


@group(lambda n: (torch.randn(n, 4, 6, 7), torch.randn(4, 2, 3, 3)))
def gradients(x, weight):
    small = x[:, :, :3, :4]
    window = ([3, 3], [2, 2], [1, 1])
    _, indices = aten.max_pool2d_with_indices(x, *window)
    geometry = ([2, 2], [1, 1], [1, 1])
    return {
        "convolution": aten.convolution_backward(
            small, x, weight, [4], *geometry, False, [0, 0], 2, [True] * 3
        ),
        "transposed": aten.convolution_backward(
            x, small, weight, [4], *geometry, True, [1, 0], 2, [True] * 3
        ),
        "average": aten.avg_pool2d_backward(small, x, *window, False, False, None),
        "adaptive": aten._adaptive_avg_pool2d_backward(small, x),
        "max": aten.max_pool2d_with_indices_backward(small, x, *window, [1, 1], False, indices),
    }


@group(lambda n: (special_floats(n)[0][:, ::5], torch.randn(n + 2, 37)))
def sorts(ties, distinct):
    integers = ties.nan_to_num(0, 9, -9).long()
    return {
        "stable": [tuple(x.sort(stable=True)) for x in (ties, ties.half(), integers, ties > 0)],
        "descending": tuple(ties.sort(stable=True, descending=True)),
        "columns": (tuple(distinct.sort(0)), distinct.argsort(0, descending=True)),
        "topk": (tuple(distinct.topk(5)), tuple(distinct.topk(2, 0, largest=False))),
        "one element": (tuple(distinct[0, 0].sort()), tuple(distinct[:, :1].topk(1))),
    }
