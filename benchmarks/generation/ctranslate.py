"""CTranslate2, on the same float32 weights."""

from collections.abc import Callable

from benchmarks.generation.tasks import WHISPER_PROMPT, Task
from benchmarks.runners import CACHE


def start(task: Task, threads: int) -> Callable[[int], list[int]]:
    import ctranslate2

    folder = CACHE / "ctranslate2" / task.entry.name
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        converter = ctranslate2.converters.TransformersConverter(task.entry.checkpoint)
        converter.convert(str(draft), quantization="float32", force=True)
        draft.replace(folder)
    kind, tokenizer = task.entry.kind, task.tokenizer
    classes = {
        "decoder": ctranslate2.Generator,
        "translator": ctranslate2.Translator,
        "speech": ctranslate2.models.Whisper,
    }
    model = classes[kind](str(folder), compute_type="float32", intra_threads=threads)
    words = [] if kind == "speech" else tokenizer.convert_ids_to_tokens(task.input[0].tolist())

    def decode(count: int) -> list[int]:
        options = {"include_prompt_in_result": False, "end_token": []}
        return model.generate_batch([words], max_length=count, **options)[0].sequences_ids[0]

    def translate(count: int) -> list[int]:
        options = {"beam_size": 1, "min_decoding_length": 0, "end_token": []}
        result = model.translate_batch([words], max_decoding_length=count, **options)
        return tokenizer.convert_tokens_to_ids(result[0].hypotheses[0])

    def transcribe(count: int) -> list[int]:
        features = ctranslate2.StorageView.from_array(task.input.numpy())
        ends = [task.model.generation_config.eos_token_id]
        options = {"beam_size": 1, "suppress_blank": False, "suppress_tokens": ends}
        # It generates at most half of `max_length`, and at most what the prompt leaves of it.
        length = max(2 * count, count + len(WHISPER_PROMPT) - 1)
        result = model.generate(features, [WHISPER_PROMPT], max_length=length, **options)
        return result[0].sequences_ids[0]

    return {"decoder": decode, "translator": translate, "speech": transcribe}[kind]
