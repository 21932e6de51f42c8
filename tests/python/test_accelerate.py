"""An accelerated model still behaves as the object that it is, or says why it cannot."""

import copy
import gc
import inspect
import io
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from generative_models import prompt, tiny
from support import assert_matches, checkpoints
from torch import nn

import ferrule

X = torch.linspace(-1, 1, 12).view(3, 4)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def short_collections():
    """Each change to a model collects garbage, and torch's own objects make that slow."""
    gc.freeze()
    yield
    gc.unfreeze()


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = nn.Linear(4, 100), 2.0
        self.eval()

    def forward(self, x, notes=None):
        y = self.inner(x) * self.scale
        if notes is not None:
            notes["all"].append(y)
            notes.pop("stale", None)
        return y


def assert_current(model, x=X):
    assert_matches(model(x), Small.forward(model, x))


def test_it_is_the_same_object_and_can_be_undone(captures):
    model = tiny("gpt2")
    names, signature = set(vars(model)), inspect.signature(model.forward)
    assert ferrule.accelerate(ferrule.accelerate(model)) is model
    assert inspect.signature(model.forward) == signature
    assert ferrule.decelerate(model) is model
    model.generate(**prompt(), max_new_tokens=2)
    assert set(vars(model)) == names and not captures


def test_the_python_code_runs_only_for_capture(captures):
    model = ferrule.accelerate(Small())
    assert_current(model)
    model.eval().to("cpu").float()
    assert_current(model, torch.randn(7, 4))
    assert len(captures) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(Small().state_dict()),
        lambda model: model.inner.weight[30, 1].add_(1),
        lambda model: model.inner.weight.data.mul_(2),
        lambda model: setattr(model.inner.bias, "data", torch.ones(100)),
        lambda model: setattr(model.inner, "bias", None),
        lambda model: setattr(model, "inner", nn.Linear(4, 3).eval()),
        lambda model: setattr(model, "scale", 3.0),
    ],
)
def test_a_change_is_followed(change):
    model = ferrule.accelerate(Small())
    before = model(X)
    change(model)
    assert_current(model)
    assert not torch.equal(model(X), before)


def test_another_dtype_and_autocast_are_followed():
    model = ferrule.accelerate(Small())
    model(X)
    with torch.autocast("cpu"):
        assert model(X).dtype == torch.bfloat16
    assert_current(model.double(), X.double())


def test_changes_to_arguments_are_made():
    model = ferrule.accelerate(Small())
    kept = [X]
    notes = {"stale": 1, "all": kept}
    result = model(X, notes)
    assert list(notes) == ["all"] and notes["all"] is kept
    assert kept[0] is X and kept[1] is result


class Counting(Small):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.total.add_(x.sum() + 1) * 2


class Remembering(Small):
    def forward(self, x):
        self.last = x + 1
        return x * 2


class Tallying(Small):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * 2


class Branching(Small):
    def forward(self, x):
        return x + 1 if x.sum() > 1 else x - 1


def hooked():
    model = Small()
    model.inner.register_forward_hook(lambda module, args, result: result + 1)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Small().train(), r"call model.eval\(\) first"),
        (hooked, "'inner' has a forward hook"),
        (Counting, "it changes 'total'"),
        (Remembering, "it changes 'last'"),
        (Tallying, "it changes 'calls'"),
        (Branching, "depends on a tensor's values"),
    ],
)
def test_what_cannot_be_compiled_is_refused_or_falls_back(make, message):
    plain = make()
    with pytest.raises(ferrule.UnsupportedError, match=message):
        ferrule.accelerate(copy.deepcopy(plain))(X)
    model = ferrule.accelerate(copy.deepcopy(plain), fallback=True)
    with pytest.warns(UserWarning, match=message):
        for _ in range(3):
            assert_matches(model(X), plain(X))
    assert_matches(model.state_dict(), plain.state_dict())


def test_training_mode_is_noticed_later():
    model = ferrule.accelerate(Small())
    model(X)
    with pytest.raises(ferrule.UnsupportedError, match="training mode"):
        model.train()(X)
    assert_current(model.eval())


def test_a_write_to_a_growing_cache_is_refused():
    class Overwriting(nn.Module):
        def forward(self, input_ids, past_key_values):
            past = past_key_values[0][0]
            return torch.cat([past, past[:, :, :1]], 2).mul_(2), past + 1

    model = ferrule.accelerate(Overwriting().eval())
    with pytest.raises(ferrule.UnsupportedError, match="overwrites keys or values"):
        model(torch.zeros(1, 1), ((torch.ones(1, 2, 3, 4),),))


def test_gradients_are_never_missed_silently():
    model = ferrule.accelerate(Small())
    with torch.enable_grad():
        with pytest.raises(ferrule.Error, match="no gradients"):
            (model(X).sum() + model.inner.bias.sum()).backward()
        model.zero_grad()
        with pytest.warns(UserWarning, match="gradients are enabled"):
            ferrule.accelerate(model, fallback=True)(X).sum().backward()
    assert torch.equal(model.inner.bias.grad, torch.full((100,), 6.0))


def test_wrong_uses_are_named():
    with pytest.raises(ferrule.Error, match=r"must be a torch\.nn\.Module"):
        ferrule.accelerate(len)
    with pytest.raises(ferrule.Error, match="target='tpu' is not available"):
        ferrule.accelerate(Small(), target="tpu")
    model = ferrule.accelerate(Small())
    with pytest.raises(ferrule.UnsupportedError, match="an argument holds a function"):
        model(X, lambda: None)
    with pytest.raises(ferrule.UnsupportedError, match="an argument is on device meta"):
        model(X.to("meta"))
    model.forward = abs
    with pytest.raises(ferrule.Error, match="has been replaced"):
        ferrule.accelerate(model)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_a_plain_model_of_its_own(duplicate, captures):
    model = ferrule.accelerate(Small())
    before = model(X)
    other = duplicate(model)
    other.inner.weight.zero_()
    assert_current(other)
    assert len(captures) == 1
    assert_current(ferrule.accelerate(other))
    assert torch.equal(model(X), before) and len(captures) == 2


def test_it_can_be_traced():
    model = ferrule.accelerate(Small())
    for traced in (ferrule.optimize(model, (X,)), torch.compile(model, backend="eager")):
        assert_matches(traced(X), Small.forward(model, X))


def test_attentions_hidden_states_and_saving(tmp_path):
    fast, eager = (tiny("gpt2", attn_implementation="eager") for _ in range(2))
    options = {"output_attentions": True, "output_hidden_states": True, "use_cache": False}
    expected = eager(**prompt(), **options)
    assert expected.attentions
    assert_matches(ferrule.accelerate(fast)(**prompt(), **options), expected)
    fast.save_pretrained(tmp_path)
    assert_matches(
        dict(type(fast).from_pretrained(tmp_path).state_dict()), dict(eager.state_dict())
    )


def test_threads_share_a_model():
    model, results = ferrule.accelerate(Small()), {}

    def call(rows):
        with torch.no_grad():
            results[rows] = model(X[:rows])

    threads = [threading.Thread(target=call, args=(rows,)) for rows in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for rows in (1, 2, 3):
        assert_matches(results[rows], Small.forward(model, X[:rows]))


def test_models_inside_another_module_are_found(captures):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = tiny("gpt2").transformer

        def forward(self, ids):
            states = self.encoder(ids, use_cache=False).last_hidden_state
            return states.mean(1) if ids.sum() > 0 else states

    ids = prompt()["input_ids"]
    assert_matches(ferrule.accelerate(Pooled())(ids), Pooled()(ids))
    assert len(captures) == 1


def test_transformers_is_not_imported():
    code = "import sys, ferrule; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@checkpoints
def test_a_sentence_transformer(captures):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A ferrule binds the brush.", "It is made of metal.", "Yes"]
    expected = model.encode(texts, convert_to_tensor=True)
    ferrule.accelerate(model)
    for count in (3, 2):
        assert_matches(model.encode(texts[:count], convert_to_tensor=True), expected[:count])
    assert len(captures) == 1


@checkpoints
def test_a_pipeline(captures):
    pipeline = transformers.pipeline("text-generation", "distilbert/distilgpt2", device="cpu")
    options = {"max_new_tokens": 12, "do_sample": False}
    expected = pipeline("The tower is", **options)
    model = ferrule.accelerate(pipeline.model)
    assert pipeline("The tower is", **options) == expected
    another = transformers.pipeline("text-generation", model, tokenizer=pipeline.tokenizer)
    assert another("The tower is", **options) == expected
    assert captures


def test_an_integer_argument_stays_an_int():
    class Picks(nn.Module):
        def forward(self, x, *, keep, more):
            return x[-keep:] if type(keep) is type(more["keep"]) is int else x[keep]

    model = ferrule.accelerate(Picks().eval())
    for keep in 1, 2, 3, 4, 1:
        assert_matches(model(X, keep=keep, more={"keep": keep}), X[-keep:])


def test_an_attribute_that_the_caller_keeps_changing_is_not_compiled_in(captures):
    class Shifts(nn.Module):
        def forward(self, x, *, state):
            return x + state.position

    class State:
        def __init__(self, position):
            self.position = position

    model = ferrule.accelerate(Shifts().eval())
    for position in range(1, 12):
        assert_matches(model(X, state=State(position)), X + position)
    assert len(captures) == 3
