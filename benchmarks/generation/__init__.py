"""Tokens per second of decoding, beside eager, CTranslate2 and llama.cpp."""
