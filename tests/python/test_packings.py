"""What programs need from a store, and what the store's packings hold."""

import ctypes
import functools
import weakref

import pytest
import torch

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
