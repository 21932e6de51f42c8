"""`precision="bf16"` and `"int8"`, and the products of models that are in bfloat16 themselves."""

import copy
import io
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, checkpoints, via_backend
from torch import nn

import ferrule
from ferrule import _native
from ferrule._commands.main import main

pytestmark = pytest.mark.usefixtures("no_gradients")
both = pytest.mark.parametrize("precision", ["bf16", "int8"])
# Of one product with normal operands. Rounding to 8 bits errs by about 1%, and to bf16 by 0.2%.
ERRORS = {"bf16": 0.005, "int8": 0.025}
HERE = _native.instruction_sets()[:1]


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def error(actual, expected, dim=None):
    """The largest relative error of the whole, or of any slice along `dim`."""
    actual, expected = actual.double(), expected.double()
    return ((actual - expected).norm(dim=dim) / expected.norm(dim=dim)).max().item()


def assert_narrow(actual, expected, precision, dim=None):
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    assert 1e-4 < error(actual, expected, dim) < ERRORS[precision]


def rounded(tensor):
    return tensor.bfloat16().double()


def product_with(weight, x, precision, **options):
    return ferrule.optimize(lambda x: x @ weight, (x,), precision=precision, **options)


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 48)).eval()


SHAPES = [(1, 16, 16), (1, 300, 211), (5, 77, 33), (7, 2600, 40), (100, 64, 301)]


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_bf16_rounds_the_operands_and_nothing_else(rows, depth, columns):
    x, weight = torch.randn(rows, depth), torch.randn(depth, columns)
    assert_matches(product_with(weight, x, "bf16")(x), (rounded(x) @ rounded(weight)).float())


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_int8_is_close_in_every_row(rows, depth, columns):
    x, weight = torch.randn(depth, rows).T, torch.randn(columns, depth).T
    x = x * torch.logspace(-20, 20, rows)[:, None]
    assert_narrow(product_with(weight, x, "int8")(x), x @ weight, "int8", dim=1)


def test_int8_sums_do_not_saturate():
    """Every activation is at an end of its range, and runs of weights have one sign."""
    weight = torch.randn(32, 1, 64).sign().expand(32, 16, 64).reshape(512, 64)
    x = torch.cat([weight.T, weight.T.relu(), -weight.T.relu()])
    assert_narrow(product_with(weight, x, "int8")(x), x @ weight, "int8", dim=1)


def test_int8_keeps_small_columns_and_zeros():
    x, weight = torch.randn(200, 128), torch.randn(128, 64) * torch.logspace(-15, 15, 64)
    weight[:, 0] = x[0] = 0
    actual = product_with(weight, x, "int8")(x)
    assert not actual[0].any() and not actual[:, 0].any()
    assert_narrow(actual[:, 1:], (x @ weight)[:, 1:], "int8", dim=0)


@pytest.mark.parametrize("offset", [0.0, 0.1])
def test_int8_survives_huge_activations_whose_weights_hardly_vary(offset):
    x, weight = torch.randn(20, 256), torch.randn(256, 200)
    x[:, 7] *= 300
    weight[7] = weight[7] / 300 + offset
    actual, expected = product_with(weight, x, "int8")(x), x @ weight
    assert_narrow(*(y - y.mean(1, keepdim=True) for y in (actual, expected)), "int8")


@both
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_stays_so_and_does_not_spread(precision, poison):
    x, weight = torch.randn(9, 40), torch.randn(40, 24)
    x[2, 39] = weight[5, 3] = poison
    actual, expected = product_with(weight, x, precision)(x), x @ weight
    finite = expected.isfinite()
    assert_narrow(actual[finite], expected[finite], precision)
    # An infinity of the wrong sign would pass through a ReLU as 0.
    assert (actual.isnan() | (actual == expected))[~finite].all()


CONVOLUTIONS = {
    "padded": lambda: (nn.Conv2d(24, 40, 3, padding=1), (2, 24, 9, 11)),
    "strided": lambda: (nn.Conv2d(16, 17, 3, 2, (2, 0), dilation=(2, 1)), (2, 16, 12, 10)),
    "pointwise": lambda: (nn.Conv2d(20, 32, 1), (2, 20, 5, 5)),
    "1d": lambda: (nn.Conv1d(32, 16, 5, padding=4), (3, 32, 20)),
}


@both
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, precision):
    layer, sizes = CONVOLUTIONS[name]()
    x = torch.randn(sizes)
    fast = ferrule.optimize(layer, (x,), precision=precision)
    assert_narrow(fast(x), layer(x), precision)
    x[0, 1, 2] = torch.nan
    actual, expected = fast(x), layer(x)
    assert actual[expected.isnan()].isnan().all()
    assert_narrow(actual[1:], expected[1:], precision)


@both
def test_convolutions_of_varying_size(precision):
    model = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16))
    shapes = ({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},)
    x = torch.randn(2, 16, 12, 12)
    fast = ferrule.optimize(model, (x,), dynamic_shapes=shapes, precision=precision)
    x = torch.randn(2, 16, 7, 18)
    assert_narrow(fast(x), model(x), precision)


def test_grouped_convolution_in_bf16():
    layer, x = nn.Conv2d(36, 40, 3, padding=1, groups=2, bias=False), torch.randn(1, 36, 6, 7)
    expected = F.conv2d(rounded(x), rounded(layer.weight), padding=1, groups=2).float()
    assert_matches(ferrule.optimize(layer, (x,), precision="bf16")(x), expected)


@both
def test_other_products_keep_their_precision(precision):
    thin, double = torch.randn(32, 8), torch.randn(32, 32, dtype=torch.float64)

    def model(x):
        return x @ thin, x.double() @ double, x.relu() @ x.exp().T

    x = torch.randn(32, 32)
    assert_matches(ferrule.optimize(model, (x,), precision=precision)(x), model(x))


@both
def test_one_program_serves_all_sizes_and_rows_are_independent(precision, captures):
    model, x = mlp(), torch.randn(3, 50, 64)
    fast = ferrule.optimize(model, (x[:2, :9].clone(),), dynamic_shapes=True, precision=precision)
    count, whole = len(captures), fast(x)
    assert_narrow(whole, model(x), precision)
    assert_matches(fast(x[1:, :5].clone()), whole[1:, :5].clone())
    assert len(captures) == count


def test_the_cache_keeps_precisions_apart():
    model, x = mlp(), torch.randn(8, 64)
    for precision in ["int8", None, "bf16", "int8"]:
        actual = ferrule.optimize(model, (x,), precision=precision)(x)
        assert_narrow(actual, model(x), precision) if precision else assert_matches(
            actual, model(x)
        )


@both
def test_weights_are_kept_whole_and_can_be_replaced(precision):
    model, other, x = mlp(), mlp(), torch.randn(8, 64)
    fast = ferrule.optimize(model, (x,), precision=precision)
    torch.testing.assert_close(fast.state_dict(), model.state_dict(), rtol=0, atol=0)
    fast.load_state_dict(other.state_dict())
    assert torch.equal(fast(x), ferrule.optimize(other, (x,), precision=precision)(x))


class FallsBack(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, x):
        return self.mlp(x) * torch.linalg.svdvals(x)[0]


@both
@pytest.mark.filterwarnings("ignore:ferrule. running part of the graph")
@pytest.mark.parametrize("make", [mlp, FallsBack])
def test_copies_keep_the_precision(make, precision):
    model, x = make(), torch.randn(8, 64)
    fast = ferrule.optimize(model, (x,), fallback=True, precision=precision)
    assert_narrow(fast(x), model(x), precision)
    torch.save(fast, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=make is mlp)(x), fast(x))
    turned = x.T.contiguous().T  # needs another capture
    assert_narrow(copy.deepcopy(fast)(turned), model(turned), precision)


@pytest.mark.parametrize(("precision", "width"), [("bf16", 2), ("int8", 1)])
def test_a_file_holds_only_the_narrow_weights(precision, width, tmp_path):
    model, x = nn.Linear(512, 512), torch.randn(4, 512)
    fast = ferrule.optimize(model, (x,), precision=precision)
    fast.save(tmp_path / "m.ferrule", instruction_sets=HERE)
    loaded = ferrule.load(tmp_path / "m.ferrule")
    assert torch.equal(loaded(x), fast(x))
    stored = [*loaded.description["weights"], *loaded.description["packings"]]
    assert width <= sum(part["bytes"] for part in stored) / 512**2 < width + 0.1


@pytest.mark.parametrize("autocast", [False, True])
def test_a_bfloat16_model_packs_its_weights_in_two_bytes(autocast, tmp_path):
    model, x = nn.Linear(128, 64, bias=False), torch.randn(9, 128)
    expected = rounded(x) @ rounded(model.weight).T
    if not autocast:
        model, x = model.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        fast = ferrule.optimize(model, (x,))
    assert fast(x).dtype == torch.bfloat16
    assert ((fast(x) - expected).abs() <= expected.abs() * 2**-8 + 1e-5).all()
    assert torch.equal(fast.state_dict()["weight"], model.weight)
    fast.save(tmp_path / "m.ferrule", instruction_sets=HERE)
    packings = ferrule.load(tmp_path / "m.ferrule").description["packings"]
    assert [packing["bytes"] for packing in packings] == [2 * 128 * 64]


# The instruction, as a mask and a value for each of its first bytes.
EXTENSIONS = {
    "avx2-vnni": ("int8", [("ff1f87ff", "c4020550")]),  # vpdpbusd
    "avx512-vnni": ("int8", [("ff078760ff", "6202054050")]),
    "avx512-bf16": ("bf16", [("ff078760ff", "6202064052")]),  # vdpbf16ps
    "neon-dot": ("int8", [("00fce0ff", "0094804e"), ("00f4c0ff", "00e0804f")]),  # sdot
}


def count_instructions(code, encodings):
    def pattern(masks, values):
        for mask, value in zip(bytes.fromhex(masks), bytes.fromhex(values), strict=True):
            yield b"[%s]" % b"".join(b"\\x%02x" % x for x in range(256) if x & mask == value)

    return sum(len(re.findall(b"".join(pattern(*encoding)), code)) for encoding in encodings)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_a_file_has_code_with_and_without_each_extension(extension, tmp_path, monkeypatch):
    precision, encodings = EXTENSIONS[extension]
    isa, path = extension.partition("-")[0], tmp_path / "m.ferrule"
    model, x = nn.Linear(600, 150), torch.randn(13, 600)
    ferrule.optimize(model, (x,), precision=precision).save(path, instruction_sets=[isa])
    description = _native.Model(str(path), describe=True).description
    places = re.findall(r'"isa": "([\w-]+)", "offset": (\d+), "bytes": (\d+)', description)
    counts = {
        name: count_instructions(path.read_bytes()[int(start) :][: int(size)], encodings)
        for name, start, size in places
    }
    assert list(counts) == [isa, extension] and counts[isa] < 10 < 50 < counts[extension]
    if isa in _native.instruction_sets():
        monkeypatch.delenv("FERRULE_ISA", raising=False)
        best = ferrule.load(path)
        assert best.instruction_set == (extension if extension in _native.extensions() else isa)
        monkeypatch.setenv("FERRULE_ISA", isa)
        plain = ferrule.load(path)
        assert plain.instruction_set == isa
        assert_narrow(plain(x), model(x), precision)
        assert_matches(best(x), plain(x))


@both
@pytest.mark.parametrize("freeze", [False, True])
def test_the_backend(precision, freeze):
    model, x = mlp(), torch.randn(8, 64)
    fast, before = via_backend(model, precision=precision, freeze=freeze), model(x)
    assert_narrow(fast(x), before, precision)
    model[2].weight.data.neg_()
    assert_narrow(fast(x), before if freeze else model(x), precision)


def test_the_backend_does_not_train_at_a_lower_precision():
    with torch.enable_grad(), pytest.raises(ferrule.Error, match="'int8' is for inference"):
        via_backend(mlp(), precision="int8")(torch.randn(8, 64))


@both
def test_accelerate(precision):
    model, x = mlp(), torch.randn(8, 64)
    expected = model(x)
    assert_narrow(ferrule.accelerate(model, precision=precision)(x), expected, precision)


def test_the_command(tmp_path):
    model, x = mlp(), torch.randn(8, 64)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    assert main(["compile", str(tmp_path / "m.pt2"), "--precision", "int8", "--isa", *HERE]) == 0
    assert_narrow(ferrule.load(tmp_path / "m.ferrule")(x), model(x), "int8")


@both
def test_explain_shows_narrow_products_with_their_epilogues(precision, capsys):
    ferrule.explain(mlp(), (torch.randn(32, 64),), precision=precision)
    products = re.findall(rf"matmul_{precision}\S*", capsys.readouterr().out)
    assert len(products) == 2 and "erf" in products[0]


@both
def test_verify_allows_rounding_but_not_a_ruined_result(precision):
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    offset = layer(torch.full([64], 50.0))
    assert ferrule.verify(layer, (x,), precision=precision) is None
    with pytest.raises(ferrule.Error, match=f"agrees without precision='{precision}'"):
        ferrule.verify(lambda x: layer(x + 50) - offset, (x,), precision=precision)


@checkpoints
@pytest.mark.parametrize("name", ["minilm", "distilgpt2"])
def test_accuracy_on_real_text(name):
    from benchmarks.catalogue import CATALOGUE, Unavailable
    from benchmarks.precision.accuracy import Judge
    from benchmarks.workload import Workload

    try:
        workload = Workload(replace(CATALOGUE[name], size=32 if name == "minilm" else 128))
    except Unavailable as reason:
        pytest.skip(str(reason))
    judge = Judge(workload, batch=2)
    for precision, cosine in [("bf16", 0.999), ("int8", 0.99)]:
        figure = judge(
            ferrule.optimize(workload.module, (workload.inputs(2),), precision=precision)
        )
        print(name, precision, figure)
        assert abs(figure) < 0.02 if judge.is_language_model else figure >= cosine
