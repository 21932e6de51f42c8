"""Which extension of an instruction set a graph's products can use."""

import re

_OF_INT8 = {"avx512": "avx512-vnni", "avx2": "avx2-vnni", "neon": "neon-dot"}
_OF_BF16 = {"avx512": "avx512-bf16"}
_ASKS_FOR_INT8 = re.compile(r"^precision int8$", re.MULTILINE)
_ASKS_FOR_BF16 = re.compile(r"^precision bf16$", re.MULTILINE)
_BF16_PRODUCT = re.compile(r": bf16\[.*\] = aten\.\w*(mm|mv|matmul|linear|conv)\w*\.", re.MULTILINE)


def useful(text: str, isa: str) -> str | None:
    """Code is correct with or without it, so a wrong guess costs only time."""
    if _ASKS_FOR_INT8.search(text):
        return _OF_INT8.get(isa)
    if _ASKS_FOR_BF16.search(text) or ("\nweight " in text and _BF16_PRODUCT.search(text)):
        return _OF_BF16.get(isa)
    return None
