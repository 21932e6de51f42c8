"""Whole models against eager: pretrained where the hub provides them, and tiny ones always."""

import pytest
import torch
from support import ENTRY_POINTS, assert_matches, checkpoints, in_float64, via_backend
from torch.utils._pytree import tree_map_only

from benchmarks.catalogue import CATALOGUE, ImageEntry, TextEntry, Unavailable
from ferrule import _native, optimize

# A prime, so that no tile or vector divides it.
LENGTH = 19
TEXT_MODELS = [name for name, entry in CATALOGUE.items() if isinstance(entry, TextEntry)]


class Case:
    def __init__(self, name, *, tiny):
        self.entry = CATALOGUE[name]
        try:
            self.subject = self.entry.load(tiny=tiny)
        except Unavailable as reason:
            pytest.skip(str(reason))
        self.model = self.subject.model
        self.size = LENGTH
        if isinstance(self.entry, ImageEntry):
            self.size = self.entry.tiny_size if tiny else self.entry.size

    def arguments(self, batch, size=None):
        """Every row of text but the first is padded."""
        return self.subject.tensors(batch, size or self.size) | self.subject.options

    def check(self, fast, arguments):
        actual = fast(**arguments)
        assert_matches(actual, self.model(**arguments), in_float64(self.model, **arguments))
        return actual


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=CATALOGUE)
def tiny(request):
    return Case(request.param, tiny=True)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name == "minilm" else checkpoints) for name in CATALOGUE
    ],
)
def full(request):
    return Case(request.param, tiny=False)


@pytest.fixture
def programs(monkeypatch):
    """Grows by one for each program that is compiled or read from the cache."""
    loaded, load = [], _native.Program

    def counting(*arguments):
        loaded.append(load(*arguments))
        return loaded[-1]

    monkeypatch.setattr(_native, "Program", counting)
    return loaded


def leaves(result):
    return (result,) if isinstance(result, torch.Tensor) else result.to_tuple()


def check_dynamic_shapes(case, programs, shapes):
    """Compiles from a batch of 1, and then calls with each (batch, length)."""
    example, dynamic_shapes = case.arguments(1), True
    if isinstance(case.entry, ImageEntry):
        dynamic_shapes = {case.entry.argument: {0: torch.export.Dim.AUTO}}
        shapes = [(batch, case.size) for batch, _ in shapes]
    fast = optimize(case.model, (), example, dynamic_shapes=dynamic_shapes)
    case.check(fast, example)
    case.check(fast, case.arguments(*shapes[0]))
    before = len(programs)
    assert before > 0
    for shape in shapes[1:]:
        case.check(fast, case.arguments(*shape))
    assert len(programs) == before


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_tiny_model_matches_eager_and_repeats_its_bits(tiny, entry_point):
    arguments = tiny.arguments(3)
    fast = entry_point(tiny.model, (), arguments)
    first = tiny.check(fast, arguments)
    assert all(map(torch.equal, leaves(first), leaves(fast(**arguments))))


def test_tiny_model_takes_other_shapes_without_recompiling(tiny, programs):
    check_dynamic_shapes(tiny, programs, [(2, 8), (5, 33), (1, 70), (3, 5)])


def test_full_model_through_optimize_with_dynamic_shapes(full, programs):
    check_dynamic_shapes(full, programs, [(2, 12), (3, 40)])


def test_full_model_through_the_backend(full):
    full.check(via_backend(full.model), full.arguments(2))


@pytest.mark.parametrize(
    "name", ["minilm", *(pytest.param(x, marks=checkpoints) for x in ("distilgpt2", "resnet50"))]
)
def test_full_model_through_optimize_for_one_shape(name):
    case = Case(name, tiny=False)
    arguments = case.arguments(1, case.entry.size)
    case.check(optimize(case.model, (), arguments), arguments)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_of_one_token(name):
    case = Case(name, tiny=True)
    arguments = tree_map_only(torch.Tensor, lambda x: x[:, :1].clone(), case.arguments(2))
    case.check(optimize(case.model, (), arguments), arguments)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_padding_is_not_fixed_by_an_example_without_any(name):
    case = Case(name, tiny=True)
    padded = case.arguments(3)
    unpadded = padded | {"attention_mask": torch.ones_like(padded["attention_mask"])}
    case.check(optimize(case.model, (), unpadded), padded)


def test_backend_follows_changing_shapes():
    case = Case("minilm", tiny=True)
    fast = via_backend(case.model)
    for batch, length in [(1, 19), (2, 8), (5, 33), (3, 5)]:
        case.check(fast, case.arguments(batch, length))


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_barts_shift_of_tokens_is_exact(entry_point):
    from transformers.models.bart.modeling_bart import shift_tokens_right

    def shift(labels):
        return shift_tokens_right(labels, pad_token_id=1, decoder_start_token_id=2)

    labels = torch.tensor([[0, 71, -100, 2**40 + 1, 9], [0, 5, 2, -100, -100]])
    shifted = entry_point(shift, (labels,))(labels)
    assert shifted.tolist() == [[2, 0, 71, 1, 2**40 + 1], [2, 0, 5, 2, 1]]
