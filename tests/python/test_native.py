"""The extension module on hand-written graph text: tensors, errors, callbacks and threads."""

import functools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ferrule import _native

HEADER = """ferrule-graph 1
symbol s0 "x.shape[0]" 2 1000000 8
input %x "x" : f32[s0] strides [1]
"""
DOUBLE = HEADER + "%y : f32[s0] = aten.add.Tensor(self=%x, other=%x, alpha?=1)\n"
RETURNS = DOUBLE + "output %y strides [1]\n"
UPDATES = DOUBLE + "update %x = %y\n"
LINEAR = """ferrule-graph 1
input %x "x" : f32[ROWS, 64] strides [64, 1]
weight %w "w" : f32[64, 48] strides [48, 1]
%y : f32[ROWS, 48] = aten.mm.default(self=%x, mat2=%w)
output %y strides [48, 1]
"""
ISA = _native.instruction_sets()[0]
TORCH_LIBRARY = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")


def torch_host(**changes):
    settings = {
        "allocator": lambda name: functools.partial(torch.empty_strided, dtype=torch.float32),
        "export": lambda tensor: tensor.detach().resolve_neg().__dlpack__(),
        "is_lazy": torch.Tensor.is_neg,
        "thread_library": TORCH_LIBRARY,
    }
    return _native.Host(**settings | changes)


@functools.cache
def compiled(graph):
    return _native.compile(graph, ISA)


def load(graph, store=None, **changes):
    return _native.Program(compiled(graph), store or _native.Store(torch_host(**changes)))


def negated_view(tensor):
    return torch.complex(tensor, tensor).conj().imag


def test_reads_offset_tensors_and_those_that_require_grad():
    x = torch.arange(9.0, requires_grad=True)[3:]
    assert torch.equal(load(RETURNS).run([x], 1)[0], 2 * x)


def test_writes_in_place():
    base = torch.ones(6)
    assert load(UPDATES).run([base[2:5]], 1) == []
    assert base.tolist() == [1, 1, 2, 2, 2, 1]


def test_a_negated_view_is_resolved_for_reading_and_refused_for_writing():
    x = negated_view(torch.arange(4.0))
    assert load(RETURNS).run([x], 1)[0].tolist() == [0, -2, -4, -6]
    with pytest.raises(_native.InvalidInput, match="argument 'x' is written to"):
        load(UPDATES).run([x], 1)


def test_takes_capsules_and_respects_their_read_only_flag():
    numpy = pytest.importorskip("numpy", minversion="2.1")
    host = {"export": lambda array: array.__dlpack__(max_version=(1, 0)), "is_lazy": None}
    array = numpy.ones(3, dtype="float32")
    references = sys.getrefcount(array)
    load(UPDATES, **host).run([array], 1)
    assert array.tolist() == [2, 2, 2]
    assert sys.getrefcount(array) == references
    array.flags.writeable = False
    with pytest.raises(_native.InvalidInput, match="read-only"):
        load(UPDATES, **host).run([array], 1)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(3, dtype=torch.bfloat16), "expected dtype float32, got bfloat16"),
        (torch.ones(3, 1), "expected rank 1, got rank 2"),
        (torch.ones(3, device="meta"), "expected .* device cpu, got Tensor on device meta"),
        (torch.ones(3).to_sparse(), "expected a dense tensor"),
        (torch._efficientzerotensor(9000)[8000:], "expected a tensor with data"),
        (None, "expected a dense tensor .* got NoneType"),
    ],
    ids=["dtype", "rank", "device", "sparse", "no-memory", "no-tensor"],
)
def test_a_wrong_tensor_is_an_error_even_when_trying(x, message):
    with pytest.raises(_native.InvalidInput, match=f"argument 'x': {message}"):
        load(RETURNS).try_run([x], 1)


@pytest.mark.parametrize(
    ("x", "error"),
    [(torch.ones(1), _native.SizeMismatch), (torch.ones(8)[::2], _native.StrideMismatch)],
)
def test_a_mismatch_is_none_when_trying(x, error):
    program = load(RETURNS)
    assert program.try_run([x], 1) is None
    with pytest.raises(error, match="argument 'x'"):
        program.run([x], 1)


def test_an_allocator_may_fail_and_is_not_trusted():
    with pytest.raises(ZeroDivisionError):
        load(RETURNS, allocator=lambda name: lambda *layout: 1 / 0).run([torch.ones(4)], 1)
    with pytest.raises(TypeError, match="requested layout"):
        load(RETURNS, allocator=lambda name: lambda *layout: torch.ones(3)).run([torch.ones(4)], 1)


def test_specialisations_share_packed_weights_whose_memory_the_store_holds():
    store = _native.Store(torch_host())
    weight = torch.arange(64 * 48.0).reshape(64, 48) % 7
    expected = weight.sum(0)
    store.bind("w", weight)
    weight.data = torch.zeros(1)
    assert "w" in store and "v" not in store
    sizes = []
    for rows in (16, 32):
        (y,) = load(LINEAR.replace("ROWS", str(rows)), store).run([torch.ones(rows, 64)], 2)
        assert torch.equal(y, expected.expand(rows, 48))
        sizes.append(store.prepared_bytes)
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize("library", [TORCH_LIBRARY, None], ids=["borrowed", "own"])
def test_threads_call_one_program_at_once(library):
    program = load(RETURNS, thread_library=library)
    inputs = [torch.arange(float(size)) for size in range(2, 400_000, 25_000)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: program.run([x], 3)[0], inputs)
    assert all(torch.equal(y, 2 * x) for x, y in zip(inputs, results, strict=True))


def test_runs_in_a_forked_child_after_the_parent_used_threads():
    program = load(RETURNS)
    x = torch.ones(500_000)
    program.run([x], 2)
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(60)
            os._exit(int(program.run([x], 2)[0][-1].item()))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_profile_gives_a_label_and_a_time_for_each_step():
    ((label, seconds),) = load(RETURNS).profile([torch.ones(4)], 1)
    assert label and seconds > 0


def test_progress_is_reported_and_can_stop_the_compile():
    reports = []
    assert _native.compile(RETURNS, ISA, progress=lambda *r: reports.append(r)) == compiled(RETURNS)
    assert reports[-1][0] == reports[-1][1] > 0
    with pytest.raises(ZeroDivisionError):
        _native.compile(RETURNS, ISA, threads=2, progress=lambda done, total: 1 / 0)


def test_each_kind_of_failure_has_its_exception():
    with pytest.raises(_native.InvalidInput):
        _native.compile("no graph", ISA)
    with pytest.raises(_native.InvalidInput, match="avx2"):
        _native.compile(RETURNS, "mmx")
    with pytest.raises(_native.Unsupported, match=r"^mine\.unknown\.default\t"):
        _native.compile(RETURNS.replace("aten.add.Tensor", "mine.unknown.default"), ISA)
    store = _native.Store(torch_host())
    with pytest.raises(_native.BadProgram, match="damaged"):
        _native.Program(compiled(RETURNS)[:-1], store)
    with pytest.raises(_native.BadProgram, match="which this CPU lacks"):
        _native.Program(_native.compile(RETURNS, "avx2" if ISA == "neon" else "neon"), store)
