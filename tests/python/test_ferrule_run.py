"""The native ferrule-run, on files that NumPy and safetensors write and read."""

import json
import os
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from support import assert_matches

import ferrule

TOOL = Path(ferrule.__file__).parent / "bin" / "ferrule-run"
RUN_FAILED, BAD_USAGE, BAD_MODEL, BAD_INPUT, CANNOT_WRITE = range(1, 6)
NUMPY_TYPES = ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, rows, seen):
        self.total += x[rows].sum(0)
        seen += 1
        return (x * self.total).t(), x.bfloat16()


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.second = torch.nn.Linear(3, 3)
        self.first = torch.nn.Linear(3, 3)
        self.first.weight = self.second.weight

    def forward(self, x):
        return self.second(self.first(x))


def arrays_of_every_kind():
    random = np.random.default_rng(0)
    values = random.integers(0, 100, (2, 3, 4)) * (random.random((2, 3, 4)) < 0.7)
    arrays = [(values * (1 - 0.5j) if "c" in t else values).astype(t) for t in NUMPY_TYPES]
    return [*arrays, np.array(2.5, "f4"), np.zeros((0, 3), "f4")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def save(name, model, *args, **options):
        ferrule.optimize(model, args, **options).save(folder / name)

    def mixed(x, half, n):
        return x + n, half * 2, torch.rand(4)

    def reshaped(x):
        return x.contiguous().add_(1) * 2

    arrays = map(torch.from_numpy, arrays_of_every_kind())
    save("copy", lambda arrays: [array.clone() for array in arrays], list(arrays))
    save("tally", Tally().eval(), torch.zeros(4, 3), torch.tensor([0, 1]), torch.tensor(0))
    example = torch.zeros(3), torch.zeros(2, dtype=torch.bfloat16), 5
    save("mixed", mixed, *example, dynamic_shapes=(None, None, torch.export.Dim.DYNAMIC))
    save("reshaped", reshaped, torch.zeros(4, 3))
    with torch.device("meta"):
        save("tied", Tied().eval(), torch.zeros(4, 3))
    return folder


@pytest.fixture(autouse=True)
def workplace(models, tmp_path, monkeypatch):
    """A current folder with the models, and the arguments of `tally`."""
    monkeypatch.chdir(tmp_path)
    for model in models.iterdir():
        Path(model.name).symlink_to(model)
    np.save("x.npy", np.arange(12, dtype="f4").reshape(4, 3))
    np.save("rows.npy", np.array([3, 1]))


def load(path):
    return torch.from_numpy(np.load(path))


def run(*arguments, status=0):
    done = subprocess.run([TOOL, *arguments], capture_output=True, timeout=60)
    printed = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == status, printed
    return printed


def output_names(model):
    return [output["name"] for output in json.loads(run(model, "--json"))["outputs"]]


def read_outputs(model, path):
    tensors = load_file(path)
    return tuple(tensors[name] for name in output_names(model))


def eager_tally(calls=1):
    model, seen = Tally(), torch.tensor(7)
    results = [model(load("x.npy"), load("rows.npy"), seen) for _ in range(calls)]
    return results[-1], seen, model.total


def npy(header, data=b"\0" * 48, version=b"\1\0"):
    return b"\x93NUMPY" + version + struct.pack("<H", len(header)) + header.encode() + data


def npy_of(descr="'<f4'", shape="(4, 3)", **options):
    return npy(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}", **options)


def safetensors(header, data=b"\0" * 48):
    return struct.pack("<Q", len(header)) + header.encode() + data


def safetensors_of(**changes):
    entry = {"dtype": "F32", "shape": [4, 3], "data_offsets": [0, 48], **changes}
    return safetensors(json.dumps({"x": entry}))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("order", "CF")
def test_reads_every_form_of_npy(order, byte_order, version):
    arrays = arrays_of_every_kind()
    for i, array in enumerate(arrays):
        stored = array.astype(array.dtype.newbyteorder(byte_order), order=order)
        with open(f"{i}.npy", "wb") as file:
            np.lib.format.write_array(file, stored, version)
    run("copy", *[f"{i}.npy" for i in range(len(arrays))], "-o", "out")
    for name, array in zip(output_names("copy"), arrays, strict=True):
        np.testing.assert_array_equal(np.load(f"out/{name}.npy"), array, strict=True)


def test_reads_and_writes_safetensors_of_every_type():
    arrays = arrays_of_every_kind()
    names = [port["name"] for port in json.loads(run("copy", "--json"))["inputs"]]
    tensors = dict(zip(names, map(torch.from_numpy, arrays), strict=True))
    np.save("wide.npy", tensors.pop(names[NUMPY_TYPES.index("c16")]))
    save_file(tensors, "in.safetensors", metadata={"format": "pt"})
    run("copy", "in.safetensors", "wide.npy", "-o", "out/")
    for name, array in zip(output_names("copy"), arrays, strict=True):
        np.testing.assert_array_equal(np.load(f"out/{name}.npy"), array, strict=True)
    refusal = run("copy", "in.safetensors", "wide.npy", "-o", "out.safetensors", status=BAD_USAGE)
    assert "complex128" in refusal


def test_reads_the_headers_of_other_writers():
    header = '{"shape":(4L,3L),"fortran_order":False,"descr":"=f4"}'
    Path("other.npy").write_bytes(npy(header, np.load("x.npy").tobytes()))
    assert run("reshaped", "other.npy") == run("reshaped", "x.npy")


def test_any_byte_but_zero_is_true():
    arrays = arrays_of_every_kind()
    for i, array in enumerate([(arrays[0] * np.uint8(6)).view("?"), *arrays[1:]]):
        np.save(f"{i}.npy", array)
    run("copy", *[f"{i}.npy" for i in range(len(arrays))], "-o", "out")
    assert np.load(f"out/{output_names('copy')[0]}.npy").tobytes() == arrays[0].tobytes()


def test_fortran_order_serves_a_model_that_cares_about_strides():
    np.save("fortran.npy", np.asfortranarray(np.load("x.npy")))
    run("reshaped", "fortran.npy", "-o", "y.npy", "--written", "after.npy")
    assert_matches((load("y.npy"), load("after.npy")), ((load("x.npy") + 1) * 2, load("x.npy") + 1))


@pytest.mark.parametrize(
    "inputs",
    [
        "x.npy rows.npy 7",
        "seen=7 rows=rows.npy x=x.npy",
        "x.npy 7 rows=rows.npy",
        "all.safetensors",
        "x=all.safetensors rows=all.safetensors:rows all.safetensors:seen",
        "one.safetensors rows.npy 7",
        "a=b:c.npy rows.npy -- 7",
    ],
)
def test_takes_inputs_by_name_and_by_position(inputs):
    tensors = {"seen": torch.tensor(7), "rows": load("rows.npy"), "x": load("x.npy")}
    save_file(tensors, "all.safetensors")
    save_file({"anything": tensors["x"]}, "one.safetensors")
    np.save("a=b:c.npy", tensors["x"])
    run("tally", "-o", "out.safetensors", *inputs.split())
    assert_matches(read_outputs("tally", "out.safetensors"), eager_tally()[0])


def test_repeats_carry_state_and_written_inputs_on_and_leave_the_files_alone():
    np.save("seen.npy", np.array(7))
    options = "-t 2 -r 3 -o out --written after.npy --save-state state.safetensors"
    printed = run("tally", "x.npy", "rows.npy", "seen.npy", *options.split())
    assert re.fullmatch(r"load [\d.]+ ms, first run [\d.]+ ms; 2 more: median .*\n", printed)
    first, second = output_names("tally")
    outputs = load(f"out/{first}.npy"), load_file(f"out/{second}.safetensors")[second]
    state = load_file("state.safetensors")["total"]
    assert_matches((outputs, load("after.npy"), state), eager_tally(3))
    assert np.load("seen.npy") == 7

    options = "--load-state state.safetensors --save-state state.safetensors"
    run("tally", "x.npy", "rows.npy", "7", *options.split())
    assert_matches(load_file("state.safetensors")["total"], eager_tally(4)[2])


def test_prints_outputs_and_follows_its_seed():
    np.save("three.npy", np.array([0.5, -1, np.inf], "f4"))
    save_file({"half": torch.tensor([1.5, -3], dtype=torch.bfloat16)}, "half.safetensors")
    arguments = "mixed", "three.npy", "half.safetensors", "n=9"
    printed = run(*arguments, "--seed", "1")
    assert ": float32[3] = 9.5 8 inf\n" in printed and ": bfloat16[2] = 3 -6\n" in printed
    assert printed == run(*arguments, "--seed", "1") != run(*arguments, "--seed", "2")


def test_binds_missing_weights_by_any_of_their_names():
    model = Tied().requires_grad_(False)
    assert "second.bias: float32[3], missing" in run("tied", "--describe")
    assert "second.bias" in run("tied", "x.npy", status=BAD_MODEL)
    save_model(model, "whole.safetensors")
    state = model.state_dict()
    save_file({"second.weight": state["second.weight"], "extra": torch.ones(1)}, "a.safetensors")
    save_file({name: state[name] for name in ("first.bias", "second.bias")}, "b.safetensors")
    for weights in "-w whole.safetensors", "-w a.safetensors -w b.safetensors":
        run("tied", "x.npy", "-o", "y.npy", *weights.split())
        assert_matches(load("y.npy"), model(load("x.npy")))
    assert "first.bias" in run("tied", "x.npy", "-w", "a.safetensors", status=BAD_MODEL)


def test_describes_a_model():
    lines = run("tally", "--describe").splitlines()
    assert lines[:3] == [
        "input  x: float32[4, 3]",
        "input  rows: int64[2]",
        "input  seen: int64[], written",
    ]
    assert lines[-1] == "state  total: float32[3]"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", BAD_USAGE, "name a .ferrule file"),
        ("tally --nonsense", BAD_USAGE, "--nonsense"),
        ("tally --threads 0", BAD_USAGE, "from 1 to 4096, not '0'"),
        ("tally --repeat 1e3", BAD_USAGE, "not '1e3'"),
        ("tally x.npy", BAD_USAGE, "nothing was given for 'rows', 'seen'"),
        ("tally x.npy rows.npy 7 7", BAD_USAGE, "too many inputs"),
        ("tally y=x.npy", BAD_USAGE, "no input 'y'; it has 'x', 'rows', 'seen'"),
        ("tally x=x.npy x=x.npy", BAD_USAGE, "'x' is given twice"),
        ("tally x.npy rows.npy 7 -o y.npy", BAD_USAGE, "can hold one tensor, and there are 2"),
        ("tally x.npy rows.npy 7 -o y.npz", BAD_USAGE, "cannot tell how to write y.npz"),
        ("reshaped x.npy -o y.npy --written y.npy", BAD_USAGE, "y.npy would be written twice"),
        ("reshaped x.npy --save-state y.npy", BAD_USAGE, "has no state"),
        ("reshaped x.npy -w x.npy", BAD_USAGE, "has all its weights"),
        ("absent", BAD_MODEL, "absent"),
        ("x.npy", BAD_MODEL, "x.npy"),
        ("reshaped absent.npy", BAD_INPUT, "absent.npy: No such file"),
        ("reshaped .", BAD_INPUT, "not a regular file"),
        ("reshaped pipe", BAD_INPUT, "not a regular file"),
        ("reshaped rows.npy", BAD_INPUT, "expected dtype float32, got int64"),
        ("tally two.safetensors", BAD_INPUT, "has 'total', and the model's inputs are"),
        ("tally x=two.safetensors:z", BAD_INPUT, "has no 'z'; it has 'total', 'x'"),
        ("tally x.npy rows.npy 7 --load-state x.npy", BAD_INPUT, "lacks the state 'total'"),
        ("tally x.npy rows.npy 7 --load-state two.safetensors", BAD_INPUT, "has float32[2]"),
        ("tally x.npy far.npy 7", RUN_FAILED, "index out of range"),
        ("reshaped x.npy -o absent/y.npy", CANNOT_WRITE, "absent/y.npy: No such file"),
    ],
)
def test_refuses_a_bad_command(arguments, status, message):
    os.mkfifo("pipe")
    np.save("far.npy", np.array([0, 4]))
    save_file({"total": torch.zeros(2), "x": torch.zeros(4, 3)}, "two.safetensors")
    before = set(os.listdir())
    assert message in run(*arguments.split(), status=status)
    assert set(os.listdir()) == before


BAD_FILES = {
    "it is empty": b"",
    "neither a .npy nor a safetensors": b"1,2,3\n4,5,6\n",
    "a zip archive": b"PK\3\4" + b"\0" * 40,
    "truncated within its .npy header": npy_of()[:30],
    "takes 48 bytes, and 47 follow": npy_of()[:-1],
    "more than one array": npy_of() * 2,
    "version 4.0": npy_of(version=b"\4\0"),
    "the limit is 65535": b"\x93NUMPY\2\0\xff\xff\xff\xff",
    "expected descr, fortran_order and shape": npy("{'descr': '<f4'}"),
    "expected a size": npy_of(shape="(-4, -3)"),
    "beyond 2^63 bytes": npy_of(shape=(2**40, 2**40, 0)),
    "65 axes; the limit is 64": npy_of(shape=(1,) * 65),
    "holds records": npy_of("[('a', '<f4')]"),
    "pickled Python objects": npy_of("'|O'"),
    "save bfloat16 as safetensors": npy_of("'<V2'"),
    "'<U1' is not supported": npy_of("'<U1'"),
    "truncated within its safetensors header": safetensors_of()[:30],
    "truncated: 'x' ends": safetensors_of()[:-1],
    "the limit is 100000000": b"\xff" * 8 + b"{}",
    "JSON is malformed": safetensors('{"x":'),
    "nested more than 16": safetensors('{"x":' + "[" * 100_000),
    "more than 1000000 values": safetensors('{"x":[' + "0," * 1_000_001),
    "'__metadata__' twice": safetensors('{"__metadata__":{},"__metadata__":{}}'),
    "no valid 'shape'": safetensors_of(shape=[4.0, 3]),
    "no valid 'data_offsets'": safetensors_of(data_offsets=[48, 0]),
    "has 48 bytes, but float32[4, 4] takes 64": safetensors_of(shape=[4, 4]),
    "leave a gap": safetensors_of() + b"\0",
    "dtype that is not supported": safetensors_of(dtype="F8_E4M3"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_refuses_a_bad_file(message):
    Path("bad").write_bytes(BAD_FILES[message])
    printed = run("reshaped", "bad", status=BAD_INPUT)
    assert message in printed and " bad" in printed
