"""The reader of safetensors files, against the format's own writer."""

import json

import pytest
import torch
from safetensors.torch import save_file

import ferrule
from ferrule._stored import safetensors, torch_tensors

PAIR = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def test_reads_what_the_library_writes(tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.half]
    dtypes += [torch.float, torch.double, torch.complex64, torch.float8_e4m3fn]
    tensors = {str(dtype): (torch.rand(3, 5) * 9).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 4), "größe": torch.ones(1)}
    path = tmp_path / "w.safetensors"
    save_file(tensors, path, metadata={"format": "pt"})
    written = path.read_bytes()
    found = {name: torch_tensors.dense(x) for name, x in safetensors.read(path).items()}
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    found["scalar"].zero_()
    assert path.read_bytes() == written


def framed(header, data=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "too short"),
        (b"\xff" * 16, "header claims"),
        (framed(b"{"), "Expecting"),
        (framed(b"\xff"), "utf-8"),
        (framed(b"[" * 100_000), "recursion|overflow"),
        (framed([]), "no JSON object"),
        (framed(b'{"a": 1, "a": 2}'), "repeats a name"),
        (framed({"a": 1}), "'a' has dtype None"),
        (framed({"a": PAIR | {"dtype": "F4"}}), "'F4', which is not supported"),
        (framed({"a": PAIR | {"shape": [-1, -2]}}), "lacks a valid shape"),
        (framed({"a": PAIR | {"shape": [0, 2**70]}}), "impossibly large"),
        (framed({"a": PAIR | {"shape": [3]}}), "has 8 bytes, but its shape"),
        (framed({"a": PAIR, "b": PAIR}), "'b' starts at byte 0"),
        (framed({"a": PAIR}, 7), "take 8 bytes, but it has 7"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_refused(tmp_path, content, cause):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ferrule.Error, match=f"bad is not a valid safetensors file: .*({cause})"):
        safetensors.read(tmp_path / "bad")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ferrule.Error, match="absent: No such file"):
        safetensors.read(tmp_path / "absent")
