"""`ferrule.optimize`: what it accepts, how it is called, and its snapshot of the model."""

import collections
import concurrent.futures
import copy
import dataclasses
import functools
import subprocess
import sys
import threading

import pytest
import torch
from support import ENTRY_POINTS, assert_matches
from torch import nn

import ferrule
from ferrule._profile import profile


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.GELU(), nn.LayerNorm(7), nn.Linear(7, 3)).eval()


def test_import_is_light():
    code = "import sys, ferrule; print(sorted({'torch', 'ferrule._native'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_module_needs_no_no_grad_and_gives_the_same_bits_twice():
    model, x = mlp(), torch.randn(4, 5)
    fast = ferrule.optimize(model, (x,))
    assert isinstance(fast, ferrule.Module) and isinstance(fast, nn.Module)
    assert_matches(fast(x), model(x))
    assert not fast(x).requires_grad
    assert torch.equal(fast(x), fast(x))


def test_function_with_closed_over_tensors_and_literals():
    weight, model = torch.randn(3, 3), mlp()

    def function(x):
        offset = torch.tensor([1.0, 2.0, 3.0])
        offset += x[0, :3] * torch.Tensor([4, 5, 6]) + torch.FloatTensor(3).fill_(7)
        return model(x) @ weight + offset * torch.tensor(2.0).item()

    x = torch.randn(4, 5)
    fast = ferrule.optimize(function, (x,))
    for _ in range(2):
        assert_matches(fast(x), function(x))


def test_exported_program_keeps_its_dynamic_shapes(captures):
    model = mlp()
    batch = torch.export.Dim("batch", max=50)
    program = torch.export.export(model, (torch.randn(4, 5),), dynamic_shapes=({0: batch},))
    fast = ferrule.optimize(program, (torch.randn(4, 5),))
    count = len(captures)
    for size in (4, 9, 1):
        x = torch.randn(size, 5)
        assert_matches(fast(x), model(x))
    assert len(captures) == count
    with pytest.raises(ferrule.Error, match="51"):
        fast(torch.randn(51, 5))


@pytest.mark.parametrize("dynamic_shapes", [None, True])
def test_exported_program_is_held_to_its_sizes_without_its_example(dynamic_shapes):
    class Baked(torch.nn.Module):
        def forward(self, x, y):
            return x.sum() / x.shape[1] + y.sum() * (2 if 6 <= x.shape[0] <= 20 else 3)

    def arguments(rows=8, columns=3, others=None):
        return torch.randn(rows, columns), torch.randn(others or rows // 2 + 1)

    half = torch.export.Dim("half", min=3, max=10)
    program = torch.export.export(
        Baked(), arguments(), dynamic_shapes=({0: 2 * half}, {0: half + 1})
    )
    program._example_inputs = None
    fast = ferrule.optimize(program, arguments(), dynamic_shapes=dynamic_shapes)
    for args in map(arguments, (6, 20)):
        assert_matches(fast(*args), Baked()(*args))
    for sizes in [(4,), (22,), (9,), (8, 5), (8, 3, 6)]:
        with pytest.raises(ferrule.Error, match="shape"):
            fast(*arguments(*sizes))


def test_arguments_by_name_or_position_in_any_order():
    def function(a, b, scale=2, *, c, flag=False):
        return (a - b) * scale / c

    a, b, c = torch.rand(3, 4).unbind()
    fast = ferrule.optimize(function, (a,), {"c": c, "scale": 2, "b": b})
    expected = function(a, b, c=c)
    assert_matches(fast(a, b, 2, c=c), expected)
    assert_matches(fast(c=c, b=b, a=a), expected)
    assert_matches(fast(a, b, c=c, flag=False), expected)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    item: torch.Tensor
    label: str


def test_nested_arguments_and_results():
    def function(batch, box, *rest):
        total = batch["x"][0] + batch["x"][1].right + box.item + rest[0]
        return {"pair": Pair(total, None), "n": [total.shape[0], 1.5, "a"]}, total.max(0), box.label

    args = ({"x": [torch.randn(3), Pair(1, torch.randn(3))]}, Box(torch.randn(3), "b"), 2.0)
    assert_matches(ferrule.optimize(function, args)(*args), function(*args))


def test_hugging_face_outputs_and_caches_pass_through():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=20, n_positions=16)
    model = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.randint(20, (2, 5))
    actual, expected = ferrule.optimize(model, (), {"input_ids": ids})(ids), model(ids)
    assert type(actual) is type(expected)
    assert_matches(actual.logits, expected.logits)
    following = [model(ids[:, :1], past_key_values=x.past_key_values) for x in (actual, expected)]
    assert_matches(following[0].logits, following[1].logits)
    if isinstance(expected.past_key_values, tuple):  # as in old transformers
        given = {"past_key_values": expected.past_key_values}
        fast = ferrule.optimize(model, (ids,), given)
        assert_matches(fast(ids, **given).logits, model(ids, **given).logits)
        return
    with pytest.raises(ferrule.UnsupportedError, match="use_cache=False"):
        ferrule.optimize(model, (ids,), {"past_key_values": expected.past_key_values})


@pytest.mark.parametrize("via", ENTRY_POINTS)
def test_shift_tokens_right_is_exact(via):
    bart = pytest.importorskip("transformers.models.bart.modeling_bart")
    ids = torch.tensor([[5, -100, 7, 8], [-100, 3, -100, -100]])
    fast = via(bart.shift_tokens_right, (ids, 1, 2))
    assert fast(ids, 1, 2).tolist() == [[2, 5, 1, 7], [2, 1, 3, 1]]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.dropout = nn.Dropout()
        self.register_buffer("shift", torch.randn(3), persistent=False)
        self.tables = [torch.randn(3)]
        self.scale = 2.0
        self.lock = threading.Lock()

    def forward(self, x):
        return self.dropout(self.linear(x)) * self.scale + self.shift + self.tables[0]


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x), functools.partial]
)
def test_later_changes_to_the_model_do_not_show_even_in_later_captures(wrap, captures):
    model = Scaled().eval()
    x = torch.randn(3, 3)
    expected = [model(x), model(x.t())]
    fast = ferrule.optimize(wrap(model), (x,))
    model.linear.weight.data.mul_(2)
    model.linear.bias = nn.Parameter(torch.ones(3))
    model.shift.zero_()
    model.tables[0].zero_()
    model.scale = 5.0
    model.train().double()
    assert_matches([fast(x), fast(x.t())], expected)
    assert len(captures) == 2


class Marker:
    pass


DOUBLE = Marker()


def test_the_snapshot_keeps_comparisons_by_identity():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mode, self.activation = DOUBLE, nn.ReLU()
            self.shifts = {self.activation: 3}

        def forward(self, x):
            return x * (2 if self.mode is DOUBLE else 1) + self.shifts.get(self.activation, 0)

    assert ferrule.optimize(Model(), (torch.ones(1),))(torch.ones(1)).tolist() == [5]


def test_tied_weights_stay_one(captures):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = nn.Parameter(model[0].weight.data)
    ids = torch.tensor([1, 8])
    assert_matches(ferrule.optimize(model, (ids,))(ids), model(ids))
    assert captures[0].count("\nweight ") == 1


def test_a_result_never_exposes_the_snapshot():
    model = nn.Linear(2, 2)
    x = torch.randn(1, 2)
    fast = ferrule.optimize(lambda x: (model(x), model.weight, model.bias[:1]), (x,))
    for result in fast(x):
        result.zero_()
    assert_matches(fast(x), (model(x), model.weight, model.bias[:1]))


def test_threads_may_call_and_recapture_at_once():
    model = mlp()
    fast = ferrule.optimize(
        model, (torch.randn(4, 5),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    inputs = [torch.randn(5, size).t() for size in (2, 3, 9, 17)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(fast, inputs)), [model(x) for x in inputs])


def test_thread_count_is_read_at_each_call():
    model, x = mlp(), torch.randn(300, 5)
    fast = ferrule.optimize(model, (x,))
    before = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_matches(fast(x), model(x))
    finally:
        torch.set_num_threads(before)


def test_module_works_inside_other_modules_and_torch_compile():
    model, x = mlp(), torch.randn(4, 5)
    outer = nn.Sequential(ferrule.optimize(model, (x,)), nn.Tanh()).to("cpu").float()
    assert_matches(torch.compile(outer, backend="eager")(x), model(x).tanh())
    with pytest.raises(ferrule.Error, match="convert the model"):
        outer.half()
    assert_matches(copy.deepcopy(outer)(x), model(x).tanh())
    with pytest.warns(UserWarning, match="cannot be traced"):
        again = ferrule.optimize(outer, (x,), fallback=True)
    turned = x.t().contiguous().t()
    assert_matches(again(turned), model(x).tanh())


def test_profile_times_each_step():
    x = torch.randn(4, 5)
    steps = profile(ferrule.optimize(mlp(), (x,)), x)
    assert steps and all(label and seconds >= 0 for label, seconds in steps)
