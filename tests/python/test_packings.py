"""What programs need from a store, and what the store's packings hold."""

import ctypes
import functools
import weakref

import pytest
import torch
import torch.nn.functional as F

import ferrule
from ferrule import _native
from ferrule._compile import new_store

LINEAR = """ferrule-graph 1
input %x "x" : f32[ROWS, 8] strides [8, 1]
weight %w "w" : f32[8, 20] strides [20, 1]
weight %b "b" : f32[20] strides [1]
weight %u "unused" : f32[2] strides [1]
%p : f32[ROWS, 20] = aten.mm.default(self=%x, mat2=%w)
%y : f32[ROWS, 20] = aten.add.Tensor(self=%p, other=%b, alpha?=1)
output %y strides [20, 1]
"""


@functools.cache
def linear(rows, isa=None):
    return _native.compile(LINEAR.replace("ROWS", str(rows)), isa or _native.instruction_sets()[0])


def bound(**weights):
    store = new_store()
    for name, tensor in weights.items():
        store.bind(name, tensor)
    return store


def test_checksum_is_xxh3():
    assert _native.checksum(0, 0) == 0x2D06800538D394C2
    text = ctypes.create_string_buffer(b"abc")
    assert _native.checksum(ctypes.addressof(text), 3) == 0x78AF5F94892F3950
    with pytest.raises(ValueError, match="no 3 bytes"):
        _native.checksum(0, 3)


def test_requirements_are_the_same_for_every_instruction_set_and_size():
    direct, packed, [(_, size)] = expected = _native.requirements(linear(3))
    assert (direct, packed, size) == (["b"], ["w"], 2 * 8 * 64)
    for isa in ("avx2", "avx512", "neon"):
        assert _native.requirements(linear(1, isa)) == expected
    with pytest.raises(_native.BadProgram):
        _native.requirements(linear(3)[:-1])


def test_a_packed_weight_can_be_released():
    x, w, b = torch.ones(3, 8), torch.arange(160.0).view(8, 20).clone(), torch.ones(20)
    expected, alive = x @ w + b, weakref.ref(w.untyped_storage())
    store = bound(w=w, b=b)
    _native.Program(linear(3), store).prepare(1)
    del w
    assert alive() is not None
    store.release("w")
    assert alive() is None and "w" not in store
    assert torch.equal(_native.Program(linear(1), store).run([x[:1]], 1)[0], expected[:1])
    with pytest.raises(_native.InvalidInput, match="'w' is not bound"):
        store.release("w")
    with pytest.raises(_native.InvalidInput, match="'b' is read at each call"):
        store.release("b")
    store.bind("w", torch.arange(160.0).view(8, 20))


def test_every_byte_of_a_packing_follows_from_the_weight():
    w = torch.arange(160.0).view(8, 20)
    store = bound(w=w, b=torch.ones(20))
    [(key, _)] = _native.requirements(linear(3))[2]
    assert store.packing(key) is None
    _native.Program(linear(3), store).prepare(2)
    found = torch.frombuffer(bytearray(ctypes.string_at(*store.packing(key))), dtype=torch.float32)
    padded = w[:, torch.arange(32).clamp(max=19)]
    assert torch.equal(found.view(2, 8, 16), padded.view(8, 2, 16).transpose(0, 1))


def test_accepts_needs_no_weights():
    program = _native.Program(linear(3), new_store())
    assert program.accepts([torch.ones(3, 8)])
    assert not program.accepts([torch.ones(4, 8)])
    assert not program.accepts([torch.ones(8, 3).t()])
    with pytest.raises(_native.InvalidInput, match="expected dtype"):
        program.accepts([torch.ones(3, 8).double()])


class Rearranged(torch.nn.Module):
    """Weights that are packed in many ways. Those named `kept_...` cannot be recovered."""

    def __init__(self):
        super().__init__()
        shapes = {"ragged": (37, 6), "columns": (6, 21), "q": (5, 6), "k": (19, 6), "v": (1, 6)}
        shapes |= {"halves": (40, 6), "flipped": (6, 18), "folded": (3, 7, 6), "twice": (6, 6)}
        shapes |= {"stem": (18, 4, 3, 2), "grouped": (10, 2, 3, 3), "depthwise": (4, 1, 3, 3)}
        shapes |= {"kept_scaled": (5, 6), "kept_cut": (9, 6), "kept_table": (9, 6)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.randn(shape))
        self.stem = self.stem.contiguous(memory_format=torch.channels_last)
        self.register_buffer("brain", torch.randn(17, 6).bfloat16())
        self.ragged.view(torch.int32)[0, :2] = torch.tensor([0x7F800001, -(2**31)])
        self.brain.view(torch.int16)[0, 0] = 0x7F81  # a signalling NaN, like the one above

    def forward(self, x, image, rows):
        matrices = [self.ragged, self.columns.t(), torch.cat([self.q, self.k, self.v])]
        matrices += [*self.halves.split(23), self.flipped.flip(1).t(), self.twice, self.twice.t()]
        matrices += [self.folded.transpose(0, 1).reshape(21, 6), self.brain.float()]
        matrices += [self.kept_scaled * 3, self.kept_cut[:8], self.kept_table]
        return (
            [F.linear(x, matrix) for matrix in matrices],
            [F.conv2d(image, w, groups=4 // w.shape[1]) for w in (self.stem, self.grouped)],
            F.conv2d(image, self.depthwise, groups=4),
            self.kept_table[rows],
        )


@pytest.fixture
def programs(monkeypatch):
    """The bytes of each program that is compiled during the test."""
    found, compile = [], _native.compile
    monkeypatch.setattr("ferrule._cache.read", lambda name: None)
    monkeypatch.setattr(
        _native, "compile", lambda *args, **more: found.append(compile(*args, **more)) or found[-1]
    )
    return found


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.itemsize])


def test_weights_come_back_from_their_packings_bit_for_bit(programs):
    model = Rearranged()
    example = torch.ones(2, 6), torch.ones(2, 4, 5, 5), torch.tensor([1, 2])
    batch = {0: torch.export.Dim("batch")}
    ferrule.optimize(model, example, dynamic_shapes=(batch, batch, None))
    general, single = programs
    assert sorted(_native.requirements(general)[2]) == sorted(_native.requirements(single)[2])

    weights = dict(model.named_buffers())
    program = _native.Program(general, bound(**weights))
    assert set(program.recoverable()) == {name for name in weights if "kept" not in name}
    with pytest.raises(_native.InvalidInput, match="'q' is not packed yet"):
        program.recover("q", torch.empty(5, 6))
    program.prepare(2)
    for name in program.recoverable():
        weight = weights[name]
        spread = weight.new_zeros(*weight.shape, 2)[..., 1]
        for target in (torch.zeros_like(weight), spread):
            program.recover(name, target)
            assert torch.equal(bits(target), bits(weight)), name
    for name, target, cause in [
        ("kept_cut", torch.empty(9, 6), "cannot be recovered"),
        ("q", torch.empty(6, 5), "of sizes"),
        ("q", torch.empty(6).expand(5, 6), "distinct elements"),
        ("q", torch.empty(5, 6).half(), "expected dtype"),
    ]:
        with pytest.raises(_native.InvalidInput, match=cause):
            program.recover(name, target)
