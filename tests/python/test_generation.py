"""`generate` on an accelerated model gives eager's tokens and scores, from few programs."""

import copy
import functools

import pytest
import torch
import transformers.modeling_outputs
from generative_models import prompt, tiny
from support import assert_matches, checkpoints

import ferrule
from ferrule._accelerate import rooms
from ferrule._accelerate.arguments import Call

_FIELDS = transformers.modeling_outputs.CausalLMOutputWithPast.__dataclass_fields__
CACHE = "cache" if "cache" in _FIELDS else "past_key_values"
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 10}


@functools.cache
def pair(name):
    """An accelerated model and its eager twin. Tests share them, and so their programs."""
    return ferrule.accelerate(tiny(name)), tiny(name)


def generate_both(name, inputs, **options):
    results = []
    for model in pair(name):
        torch.manual_seed(1)
        results.append(model.generate(**inputs, **DETAILS | options))
    actual, expected = results
    assert torch.equal(actual.sequences, expected.sequences)
    assert_matches(actual.scores, expected.scores)
    return actual


def cache_of(result):
    return result[CACHE]


def rows_of(cache):
    return [leaf for leaf in Call([cache]).leaves if leaf.ndim == 4]


def test_other_lengths_need_no_capture(captures):
    generate_both("llama", prompt())
    captures.clear()
    generate_both("llama", prompt(length=17), max_new_tokens=150)  # outgrows its room twice
    assert not captures


def test_a_prompt_of_one_token():
    generate_both("llama", prompt(length=1))


@pytest.mark.parametrize("name", ["gpt2", "bart"])
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_k": 0}, {"num_beams": 3, "num_return_sequences": 2}],
    ids=["greedy", "sampling", "beams"],
)
def test_a_padded_batch(name, options):
    generate_both(name, prompt(3, 6, padded=True), **options)


def test_an_encoder_and_a_decoder(captures):
    generate_both("t5", prompt())
    assert len(captures) == 3  # the encoder, the first step and the others
    generate_both("t5", prompt(length=9), max_new_tokens=30)
    assert len(captures) == 3


def test_speech():
    features = torch.randn(1, 8, 20)
    fast, eager = (model.generate(features, **DETAILS) for model in pair("whisper"))
    assert torch.equal(fast["sequences"], eager["sequences"])
    assert_matches(fast["scores"], eager["scores"])


def test_a_window_that_slides():
    generate_both("mistral", prompt(length=10), max_new_tokens=80)


def test_an_operator_that_falls_back_leaves_the_cache_working():
    def build():
        model = tiny("gpt2")
        model.transformer.h[0].mlp.act = Singular()
        return model.eval()

    class Singular(torch.nn.Module):
        def forward(self, x):
            return x + torch.linalg.svdvals(x[..., :4].unflatten(-1, (2, 2)))[..., :1]

    fast, eager = ferrule.accelerate(build(), fallback=True), build()
    with pytest.warns(UserWarning, match="part of the graph"):
        actual = fast.generate(**prompt(), **DETAILS)
    assert_matches(actual.scores, eager.generate(**prompt(), **DETAILS).scores)


def test_streaming():
    class Streamer:
        def __init__(self):
            self.pieces = []

        def put(self, tokens):
            self.pieces.append(tokens.flatten())

        def end(self):
            self.text = torch.cat(self.pieces)

    streamer = Streamer()
    fast, eager = pair("llama")
    fast.generate(**prompt(), max_new_tokens=7, streamer=streamer)
    assert len(streamer.pieces) == 8
    assert torch.equal(streamer.text, eager.generate(**prompt(), max_new_tokens=7)[0])


def test_the_cache_is_eagers_and_grows_in_place():
    addresses = set()

    def note(module, args, result):
        addresses.add(rows_of(cache_of(result))[0].data_ptr())

    fast, eager = pair("llama")
    with fast.register_forward_hook(note):
        actual = cache_of(fast.generate(**prompt(), **DETAILS))
    expected = cache_of(eager.generate(**prompt(), **DETAILS))
    assert type(actual) is type(expected)
    assert_matches(rows_of(actual), rows_of(expected))
    assert len(addresses) == 2  # the prompt's own, and then one with room


def test_a_step_writes_one_row():
    """A row that was copied or rewritten would lose the marks that lie in the spare room."""
    fast, _ = pair("llama")
    first = fast.generate(**prompt(), **DETAILS)
    rows = rows_of(cache_of(first))[0]
    length = rows.shape[2]
    whole = rows.as_strided((*rows.shape[:2], length + 3, rows.shape[3]), rows.stride())
    whole[:, :, length:] = 7
    before = whole.clone()
    fast.generate(first.sequences, **{CACHE: cache_of(first)}, max_new_tokens=1)
    assert (whole != before).any(3).any(1)[0].nonzero().tolist() == [[length]]


def test_a_cache_can_be_continued_twice():
    """The two share its memory, unless the second moves. Eager can go on with either."""
    fast, eager = pair("llama")
    first = fast.generate(**prompt(), **DETAILS)
    cache = cache_of(first)
    same_tensors = {id(rows): rows for rows in rows_of(cache)}
    forks = [copy.deepcopy(cache, dict(same_tensors)) for _ in range(2)]
    texts = [first.sequences.clone() for _ in forks]
    texts[1][0, -1] += 1
    for index, fork in enumerate(forks):
        texts[index] = fast.generate(texts[index], **{CACHE: fork}, max_new_tokens=4)
    for text, fork in zip(texts, forks, strict=True):
        actual = eager.generate(text, **{CACHE: fork}, **DETAILS)
        assert_matches(actual.scores, eager.generate(text, **DETAILS).scores)


def test_beams_leave_the_encoders_part_alone():
    addresses = set()

    def note(module, args, result):
        addresses.add(rows_of(cache_of(result))[-1].data_ptr())

    fast, _ = pair("bart")
    with fast.register_forward_hook(note):
        result = fast.generate(**prompt(3, 6, padded=True), num_beams=3, **DETAILS)
    assert rooms.has_room(rows_of(cache_of(result))[0])
    assert len(addresses) == 1
    assert not [name for name in vars(fast) if "reorder" in name]


def test_all_programs_share_the_packed_weights():
    fast = pair("llama")[0]
    fast.generate(**prompt(), max_new_tokens=3)
    store = fast._ferrule_accelerator._version.frozen.packings.store
    assert 0 < store.prepared_bytes <= sum(weight.nbytes for weight in fast.parameters())


ARTICLE = (
    "The tower is 324 metres tall, about the same height as an 81-storey building, and the tallest "
    "structure in Paris. Its base is square, measuring 125 metres on each side."
)


@checkpoints
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("facebook/bart-large-cnn", "AutoModelForSeq2SeqLM"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
    ],
)
def test_a_checkpoint(name, kind):
    model = getattr(transformers, kind).from_pretrained(name).float()
    if "Speech" in kind:
        sound = torch.sin(torch.arange(32000) ** 1.2 / 50).numpy()
        features = transformers.AutoFeatureExtractor.from_pretrained(name)
        inputs = features([sound, sound[::2]], sampling_rate=16000, return_tensors="pt")
    else:
        side = "left" if "Causal" in kind else "right"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        texts = [f"summarize: {ARTICLE}", "translate English to German: The house is"]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")

    def run():
        results = []
        for options in ({"num_beams": 1}, {"num_beams": 3}, {"num_beams": 1, "do_sample": True}):
            torch.manual_seed(0)
            results.append(model.generate(**inputs, max_new_tokens=20, min_length=0, **options))
        return results

    expected = run()
    ferrule.accelerate(model)
    assert_matches(run(), expected)
