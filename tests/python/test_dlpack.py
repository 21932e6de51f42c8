"""The DLPack protocol in both directions: versions, flags, and who calls a deleter."""

import ctypes
import threading
import weakref

import numpy
import pytest
import torch

from ferrule import _native
from ferrule._native import Tensor

Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
READ_ONLY, IS_COPIED = 1, 2


def python_function(name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


new_capsule = python_function(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)
name_of = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
rename = python_function("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
pointer_in = python_function(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class Producer:
    """Three floats after an offset, without strides. A version of None gives a legacy capsule."""

    def __init__(self, version=(1, 0), flags=0, **changes):
        self.memory = (ctypes.c_float * 4)(0, 1, 2, 3)
        self.deletions = []
        fields = {"data": ctypes.addressof(self.memory), "device": (1, 0), "byte_offset": 4}
        fields |= {"ndim": 1, "dtype": (2, 32, 1, 0), "shape": (ctypes.c_int64 * 1)(3)}
        common = {"tensor": DLTensor(**fields | changes), "deleter": Deleter(self.deletions.append)}
        self.managed = Versioned(version, flags=flags, **common) if version else Legacy(**common)
        self.name = b"dltensor_versioned" if version else b"dltensor"
        self.capsule = new_capsule(ctypes.addressof(self.managed), self.name, None)

    def __dlpack__(self, **keywords):
        self.keywords = keywords
        return self.capsule


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.capsule


@pytest.mark.parametrize(
    ("kind", "version"), [(Producer, (1, 0)), (Producer, (1, 99)), (OldProducer, None)]
)
def test_a_capsule_is_consumed_once_and_deleted_once(kind, version):
    producer = kind(version)
    tensor = Tensor(producer)
    assert kind is OldProducer or producer.keywords["max_version"][0] == 1
    assert name_of(producer.capsule) == b"used_" + producer.name
    with pytest.raises(BufferError, match="consumed already"):
        Tensor(producer.capsule)
    array = numpy.from_dlpack(tensor)
    del tensor
    assert array.tolist() == [1, 2, 3] and not producer.deletions
    assert array.ctypes.data == ctypes.addressof(producer.memory) + 4
    del array
    assert producer.deletions == [ctypes.addressof(producer.managed)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": (2, 0)}, "of DLPack 2, but Ferrule reads DLPack 1"),
        ({"device": (8, 0)}, "device type 8"),
        ({"dtype": (2, 32, 4, 0)}, "not supported"),
        ({"ndim": -1}, "rank -1"),
        ({"shape": (ctypes.c_int64 * 1)(-3)}, "size of -3"),
        ({"data": None}, "no data"),
    ],
)
def test_a_refused_capsule_is_still_deleted_once(changes, cause):
    producer = Producer(**changes)
    with pytest.raises(BufferError, match=cause):
        Tensor(producer)
    assert len(producer.deletions) == 1


def test_the_read_only_flag_is_kept():
    producers = [Producer(flags=flags) for flags in (0, READ_ONLY, IS_COPIED)]
    tensors = list(map(Tensor, producers))
    assert [numpy.from_dlpack(x).flags.writeable for x in tensors] == [True, False, False]
    with pytest.raises(BufferError, match="legacy capsule cannot say"):
        tensors[1].__dlpack__()
    with pytest.raises(ValueError, match="must be writable"):
        _native.copy(tensors[1], tensors[0])
    tensors.clear()  # while the producers live


def test_exports_the_version_that_the_consumer_reads():
    original = torch.arange(6.0).view(2, 3).t()
    tensor = Tensor(original)
    for newest, name in [
        (None, b"dltensor"),
        ((0, 8), b"dltensor"),
        ((1, 0), b"dltensor_versioned"),
        ((7, 0), b"dltensor_versioned"),
    ]:
        capsule = tensor.__dlpack__(max_version=newest)
        assert name_of(capsule) == name
        if name == b"dltensor_versioned" and not hasattr(torch._C, "_to_dlpack_versioned"):
            continue  # this torch cannot read it
        found = torch.from_dlpack(capsule)
        assert torch.equal(found, original) and found.data_ptr() == original.data_ptr()
    for keywords, error in [({"stream": 1}, ValueError), ({"dl_device": (2, 0)}, BufferError)]:
        with pytest.raises(error, match="cpu"):
            tensor.__dlpack__(**keywords)


def test_exports_a_copy_on_request():
    array = numpy.arange(6.0)[::-2]
    array.flags.writeable = False
    capsule = Tensor(array).__dlpack__(max_version=(1, 0), copy=True)
    managed = Versioned.from_address(pointer_in(capsule, b"dltensor_versioned"))
    assert (managed.version[0], managed.flags) == (1, IS_COPIED)
    copy = numpy.from_dlpack(Tensor(capsule))
    assert copy.tolist() == [5, 3, 1] and not numpy.shares_memory(copy, array)


def test_memory_lives_until_the_last_capsule_ends_on_any_thread():
    array = numpy.ones(3)
    alive = weakref.ref(array)
    tensor = _native.tensor_at(array, array.ctypes.data, "float64", [3])
    unused, taken = tensor.__dlpack__(), tensor.__dlpack__()
    address, used = pointer_in(taken, b"dltensor"), b"used_dltensor"
    rename(taken, used)
    del array, tensor, unused, taken
    assert alive() is not None
    # ctypes releases the GIL around the call.
    thread = threading.Thread(target=Legacy.from_address(address).deleter, args=[address])
    thread.start()
    thread.join()
    assert alive() is None
