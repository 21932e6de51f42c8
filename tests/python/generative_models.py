"""Tiny language models with random weights, and prompts for them."""

import torch
import transformers

VOCABULARY = 96
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
_BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "decoder_start_token_id": 1,
    "init_std": 0.3,
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
_GPT2 = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
_WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
_MODELS = {
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "llama": ("LlamaForCausalLM", _LLAMA),
    "mistral": ("MistralForCausalLM", _LLAMA | {"num_hidden_layers": 1, "sliding_window": 8}),
    "t5": ("T5ForConditionalGeneration", _T5 | {"decoder_start_token_id": 1}),
    "bart": ("BartForConditionalGeneration", _BART | {"forced_eos_token_id": None}),
    "whisper": ("WhisperForConditionalGeneration", _BART | _WHISPER | {"eos_token_id": 2}),
}


def tiny(name, **changes):
    """The same weights at each call."""
    class_name, settings = _MODELS[name]
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    return kind(kind.config_class(**_COMMON | settings | changes)).eval()


def prompt(batch=1, length=5, padded=False):
    """With `padded`, each row has one more token of padding on its left than the last."""
    generator = torch.Generator().manual_seed(batch * 100 + length)
    ids = torch.randint(3, VOCABULARY, (batch, length), generator=generator)
    mask = torch.ones_like(ids).triu() if padded else torch.ones_like(ids)
    return {"input_ids": ids * mask, "attention_mask": mask}
