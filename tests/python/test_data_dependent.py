"""Sizes and Python numbers that depend on a tensor's values."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, assert_same_aliasing, eager_can, via_backend
from torch.utils._pytree import tree_leaves

import ferrule

WEIGHT = torch.linspace(-1, 1, 6 * 5).reshape(6, 5)


def rows(x):
    """As many rows as have a positive first element."""
    return x[x[:, 0] > 0]


def count(x):
    return (x[:, 0] > 0).sum()


def examples():
    """Matrices with 5, 0, 1, 2 and all 19 such rows."""
    for chosen in (5, 0, 1, 2, 19):
        x = torch.randn(19, 6)
        x[:, 0] = (x[:, 0].abs() + 0.1) * torch.where(torch.randperm(19) < chosen, 1, -1)
        yield x


def check(function, inputs=None, compile=ferrule.optimize):
    inputs = list(inputs or examples())
    fast = compile(function, (inputs[0],))
    for x in inputs:
        ours, theirs = x.clone(), x.clone()
        actual, expected = (fast(ours), ours), (function(theirs), theirs)
        assert_matches(actual, expected)
        if all(
            isinstance(leaf, torch.Tensor) and leaf.numel() > 6 for leaf in tree_leaves(expected)
        ):
            assert_same_aliasing(actual, expected)


def assign(x):
    x[x[:, 0] > 0] = rows(x).flip(0) * 2
    x[x > 1] += 1
    x[x[:, 1] > 0, 2] = x[x[:, 1] > 0, 3]


def write_to_selection(x):
    y = rows(x)
    y[:, 1].mul_(2)
    y[:1] = 7
    return y


def write_at_position(x):
    x[count(x) - 1] = 3
    x[: count(x) - 3].mul_(2)


def route(x):
    """A mixture of experts."""
    out, choice = torch.zeros(19, 5), (x[:, 0] > 0).long()
    for expert in range(2):
        (tokens,) = torch.where(choice == expert)
        out.index_add_(0, tokens, F.gelu(x[tokens] @ WEIGHT) * (expert + 1))
    return out


def attend(x):
    y = rows(x)[None, None]
    return F.scaled_dot_product_attention(y, y, y), F.scaled_dot_product_attention(
        x[None, None], y, y
    )


def integers(x):
    return (x * 2).long()


CASES = {
    "nonzero": lambda x: ((x[:, :1] > 0).nonzero(), x.relu()[None].nonzero(), x[0, 0].nonzero()),
    "as_tuple": lambda x: torch.where(x * (x[:, :1] > 0) > 0),
    "masks": lambda x: (rows(x), x[x > 0], x[:, x[0] > 0], x[x[:, 0] > 0, 1:3]),
    "masked_select": lambda x: x.masked_select(x[:, :1] > 0),
    "assign": assign,
    "write_to_selection": write_to_selection,
    "write_at_position": write_at_position,
    "masked_scatter": lambda x: torch.zeros(19, 6).masked_scatter(x[:, :1] > 0, rows(x) + 1),
    "reductions": lambda x: (rows(x).sum(), rows(x).mean(0), rows(x).prod(0), rows(x).amax(1)),
    "norms": lambda x: (rows(x).softmax(0), F.layer_norm(rows(x), [6]), rows(x).norm(dim=0)),
    "products": lambda x: (rows(x) @ WEIGHT, rows(x).T @ rows(x), x @ rows(x).T),
    "attention": attend,
    "convolution": lambda x: F.conv1d(rows(x)[:, None], WEIGHT[:, None, :3], padding=1),
    "slices": lambda x: (rows(x)[:3], rows(x)[-2:], rows(x)[1::2], rows(x)[1:] - rows(x)[:-1]),
    "shapes": lambda x: (rows(x).flatten(), rows(x).reshape(-1, 3).T, rows(x).repeat(2, 1)),
    "joined": lambda x: (torch.cat([rows(x), x, rows(-x)]), F.pad(rows(x), (1, 0, 2, 1))),
    "ordered": lambda x: (rows(x).cumsum(0), rows(x).sort(0).values, rows(x).flip(0)),
    "twice": lambda x: rows(rows(x)[:, 1:]),
    "broadcast": lambda x: rows(x)[:, None] * rows(-x)[None] + x[0],
    "factories": lambda x: (torch.arange(count(x).item()), x.new_ones(rows(x).shape[0], 2)),
    "numbers": lambda x: (count(x).item() - 3, x.max().item() * 2, (count(x) > 1).item()),
    "size": lambda x: rows(x).shape[0] + 1,
    "scaled": lambda x: (x * x.max().item(), x / (count(x).item() + 1), x * (count(x) > 1).item()),
    "floats": lambda x: (
        x.clamp(x[0, 0].item(), 2).masked_fill(x > 1, x.min().item() / 2),
        torch.full([2], x.mean().item()),
    ),
    "tolist": lambda x: integers(x)[0].tolist(),
    "positions": lambda x: (x[count(x) - 3], x[count(x) - 3 :] + 1, x[: count(x).item()]),
    "positions_among_others": lambda x: (
        x[None, ..., count(x) % 6],
        x[None][0, count(x) - 3, torch.tensor([4, 1])],
        x.view(19, 2, 3)[torch.tensor([[2], [0]]), count(x) % 2, torch.tensor([1, 2])],
    ),
    "split": lambda x: x.split([count(x).item(), 19 - count(x).item()]),
    "tensor_split": lambda x: x.tensor_split(torch.stack([count(x) - 3, count(-x)])),
    "equal": lambda x: (torch.equal(x[:, 0], x[:, 0].abs()), torch.allclose(x, x + 1e-9)),
    "unique": lambda x: integers(rows(x)).unique(return_inverse=True, return_counts=True),
    "unique_rows": lambda x: (x[:, :2] > 0).unique(dim=0, return_inverse=True, return_counts=True),
    "unique_columns": lambda x: (x > 0).repeat(5, 2).unique(dim=1),
    "runs": lambda x: (x[:, 0] > 0).unique_consecutive(return_inverse=True, return_counts=True),
    "bincount": lambda x: (
        integers(x).abs()[:, 1].bincount(x[:, 2], minlength=2),
        integers(rows(x))[:, 0].bincount(),
    ),
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] > 0) * 2, dim=0),
    "route": route,
    "same_mask_twice": lambda x: F.mse_loss(rows(x), rows(x).sin(), reduction="sum"),
    "one_hot": lambda x: F.one_hot(integers(x).abs()[:, 0]),
}


@pytest.mark.parametrize("name", CASES)
def test_every_count_matches_eager(name, captures):
    check(CASES[name])
    assert len(captures) == 1


def via_dynamo(function):
    return torch.compile(function, backend="eager")


@pytest.mark.parametrize("name", ["masks", "assign", "factories", "scaled", "route"])
def test_under_torch_compile(name):
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        if name == "scaled" and not eager_can(via_dynamo(CASES[name]), next(examples())):
            pytest.skip("this torch's Dynamo cannot multiply a tensor by a measured truth value")
        check(CASES[name], compile=via_backend)


def test_an_exported_program():
    class Model(torch.nn.Module):
        def forward(self, x):
            return rows(x).sum(0), torch.ones(count(x).item())

    def compile(model, args):
        return ferrule.optimize(torch.export.export(model, args), args)

    check(Model(), compile=compile)


def test_with_dynamic_shapes(captures):
    def compile(function, args):
        return ferrule.optimize(function, args, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))

    inputs = [torch.randn(length, 6) for length in (7, 2, 100_000, 30)]
    check(lambda x: (rows(x) @ WEIGHT, x[x > 0].sum(), x.sum(0)), inputs, compile)
    assert len(captures) == 2  # the other is for a batch of 1


def test_a_model_that_also_assigns_to_itself():
    class Model(torch.nn.Module):
        def forward(self, x):
            self.last = rows(x)
            return self.last.new_ones(count(x).item(), 2) * self.last[:, :2]

    check(Model())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_float_is_not_taken_for_a_real_number(dtype):
    def function(x):
        f = x.item()
        numbers = (f - f, f * 0, (f + 1e16) - 1e16, abs(f) ** 0.5, -(f**2), 3 / f)
        return f != f, torch.sym_not(f > 0), [torch.ones(2) * number for number in numbers]

    check(function, [torch.tensor(f, dtype=dtype) for f in (1.5, -2.5, torch.nan, torch.inf)])


def test_a_mask_that_changed_is_measured_again():
    def function(x):
        first = x[x > 0]
        x.neg_()
        return first, x[x > 0]

    check(function)


def test_the_gradient_of_an_assignment_through_a_mask():
    def function(x, values, mask):
        y = x.clone()
        y[mask] = values
        return (y * WEIGHT).sum()

    args = [torch.randn(6, 5, requires_grad=True), torch.randn(3, 5, requires_grad=True)]
    mask = torch.arange(6) % 2 == 0
    losses = (call(*args, mask) for call in (via_backend(function), function))
    assert_matches(*(torch.autograd.grad(loss, args) for loss in losses))


def checked(x):
    torch._check(rows(x).shape[0] > 0)
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: rows(x)[0],
        lambda x: rows(x).max(),
        lambda x: rows(x).argmin(0),
        lambda x: rows(x)[torch.tensor([0, 0])],
        lambda x: rows(x) + x[:5],
        lambda x: rows(x).view(5, 6),
        lambda x: rows(x).topk(2, 0),
        lambda x: x[count(x) - 20],
        lambda x: x.new_ones(count(x).item() - 1),
        lambda x: x.clone().index_put_((x[:, 0] > 0,), x[:5]),
        lambda x: (count(x)[None] - 1).bincount(),
        checked,
    ],
)
def test_a_count_that_eager_rejects_raises(function):
    five, none, *_ = examples()
    fast = ferrule.optimize(function, (five,))
    with pytest.raises((RuntimeError, IndexError)):
        function(none)
    with pytest.raises(ferrule.Error):
        fast(none)
    assert_matches(tree_leaves(fast(five)), tree_leaves(function(five)))


def test_a_failed_assumption_names_its_line():
    five, none, *_ = examples()
    with pytest.raises(ferrule.Error, match=r"u0 is the size found at test_data_dependent.py:\d+"):
        ferrule.optimize(checked, (five,))(none)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x, "Python code depends on a tensor's values"),
        (lambda x: x * len(rows(x)), "Python code depends on a tensor's values"),
        (lambda x: (x[:, 0] > 0).nonzero().squeeze(), "rank of its result"),
        (lambda x: x.tensor_split(count(x)), "number of its results"),
        (lambda x: rows(x)[:, :3].reshape(-1).zero_(), "shares memory"),
    ],
)
def test_what_cannot_be_known_is_refused(function, reason):
    with pytest.raises(ferrule.UnsupportedError, match=reason):
        ferrule.optimize(function, (next(examples()),))


def test_a_size_of_one_broadcasts_however_it_is_spelled():
    def function(x):
        return x[: x.shape[0] // 2, 0] + torch.arange(7.0)

    check(
        function,
        [torch.randn(length, 2) for length in (3, 2, 14)],
        lambda model, args: ferrule.optimize(model, args, dynamic_shapes=True),
    )


NEED_PIXELS = {
    "interpolate": lambda image: F.interpolate(image, size=3),
    "adaptive_avg_pool2d": lambda image: F.adaptive_avg_pool2d(image, 2),
    "adaptive_max_pool2d": lambda image: F.adaptive_max_pool2d(image, 2),
    "conv2d": lambda image: F.conv2d(image, WEIGHT[None, None, :2, :2], padding=1),
}


@pytest.mark.parametrize("name", NEED_PIXELS)
def test_an_image_that_turns_out_empty_raises(name):
    def function(x):
        return NEED_PIXELS[name](rows(x)[None, None])

    some, none, *_ = examples()
    fast = ferrule.optimize(function, (some,))
    assert_matches(fast(some), function(some))
    with pytest.raises((RuntimeError, ValueError)):
        function(none)
    with pytest.raises(ferrule.Error):
        fast(none)


def test_pooling_nothing_to_one_element_gives_nan():
    check(lambda x: F.adaptive_avg_pool2d(rows(x).repeat(2, 3, 1, 1), 1))
    check(lambda x: F.adaptive_avg_pool2d(x[None, :0], 1))


def test_a_mask_of_rank_zero():
    def function(x):
        x[count(x) > 1] += 2
        return x[count(x) > 2], x[0, 0][count(x) > 2]

    check(function)


def test_running_extremes_along_a_measured_size():
    check(lambda x: (*rows(x).cummax(0), *rows(x).cummin(1)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_beside_a_half_type_is_not_rounded(dtype):
    def function(x):
        half, number = x.to(dtype), x[0, 1].item()
        return half * number, half[0, 0] / number, half + number, half.clone().mul_(number)

    check(function)
