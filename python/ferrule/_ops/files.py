"""Reading the text files that users name, and pointing at their lines."""

import codecs
import os

from ferrule._ops.schemas import BadInput

MAX_BYTES = 16 << 20


def read_text(path: str | os.PathLike[str]) -> str:
    """With a newline at the end of each line. Bytes that are no text can still be in comments."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def bad_line(path: str, line: int, problem: object) -> BadInput:
    return BadInput(f"{path}, line {line}: {problem}")


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def printable(text: str) -> str:
    """What came from a file must not steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
