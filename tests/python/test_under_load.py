"""A Module and a loaded file among threads and processes, over many calls and short of memory."""

import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import re
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import assert_matches

import ferrule
from ferrule import _native

PATIENCE_SECONDS = 120
THREADS = 8
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 64), torch.nn.Linear(64, 16)
        self.eval()

    def forward(self, x):
        return self.down(self.up(x).relu()).softmax(-1) + x


def both_forms(model, args, folder):
    fast = ferrule.optimize(model, args, dynamic_shapes=True)
    fast.save(folder / "model.ferrule", instruction_sets=_native.instruction_sets()[:1])
    return {"module": fast, "loaded": ferrule.load(folder / "model.ferrule", threads=2)}


@pytest.fixture(scope="module", autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Network().requires_grad_(False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("network")


@pytest.fixture(scope="module")
def forms(model, folder):
    return both_forms(model, (torch.randn(2000, 16),), folder)


@pytest.fixture(params=["module", "loaded"])
def fast(request, forms):
    return forms[request.param]


def in_child(method, function, *args):
    """Returns what the function returns. It may not use OpenMP, which hangs after a fork."""
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=_answer, args=(theirs, function, args))
    child.start()
    theirs.close()
    try:
        assert ours.poll(PATIENCE_SECONDS), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def _answer(connection, function, args):
    connection.send(function(*args))


def test_calls_release_the_gil(tmp_path):
    """Python sees a write half done. It reads both ends in one step, which holds the GIL."""

    def increment(x):
        x.add_(1)

    x = torch.zeros(1 << 22, dtype=torch.int32)
    ends = memoryview(x.numpy())[:: len(x) - 1]
    for fast in both_forms(increment, (x,), tmp_path).values():
        done = threading.Event()

        def call(fast=fast, done=done):
            while not done.is_set():
                fast(x)

        with ThreadPoolExecutor(1) as pool:
            caller, deadline, seen = pool.submit(call), time.monotonic() + PATIENCE_SECONDS, False
            while not (seen or caller.done() or time.monotonic() > deadline):
                seen = len(set(ends.tolist())) == 2
            done.set()
            caller.result()
        assert seen and x.min() == x.max()


def call_from_threads(fast, model, make_input, calls):
    together = threading.Barrier(THREADS, timeout=PATIENCE_SECONDS)
    inputs = [[make_input(thread, call) for call in range(calls)] for thread in range(THREADS)]

    def work(own):
        together.wait()
        return [fast(x) for x in own]

    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(work, inputs, timeout=PATIENCE_SECONDS))
    for x, result in zip(itertools.chain(*inputs), itertools.chain(*results), strict=True):
        assert_matches(result, model(x))


def test_eight_threads_get_right_results(fast, model):
    sizes = [1, 2, 7, 300, 1500]
    call_from_threads(fast, model, lambda t, call: torch.randn(sizes[(t + call) % 5] + t, 16), 15)


def test_threads_get_right_results_while_others_compile(model, captures):
    def function(x):
        return model(x) * len(x)  # so each number of rows is a program of its own

    fast = ferrule.optimize(function, (torch.randn(2, 16),), dynamic_shapes=True)

    def make_input(thread, call):
        return torch.randn(3 + (thread // 2 + call) % 4 if thread % 2 else 2, 16)

    call_from_threads(fast, function, make_input, 30)
    assert len(set(captures)) >= 5


def memory_in_use():
    """The bytes that malloc has handed out, Python's small objects, and the resident bytes."""

    class Heap(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    gc.collect()
    counts = mallinfo().counts
    return counts[4] + counts[7], sys.getallocatedblocks(), status("RssAnon")


def status(name):
    return int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def test_many_calls_with_varying_shapes_do_not_grow_memory(fast):
    memory = torch.randn(1200, 16)

    def call(count, most_rows):
        for number in range(count):
            fast(memory[: 1 + number % (most_rows if number % 97 == 0 else 8)])

    fast(memory)
    call(2000, 50)
    before = memory_in_use()
    call(100_000, len(memory))
    heap, objects, resident = (
        now - then for now, then in zip(memory_in_use(), before, strict=True)
    )
    assert heap < 100_000 and objects < 100 and resident < 4 << 20


def test_a_forked_child_runs_while_the_parents_threads_do(fast, model):
    x = torch.randn(2000, 16)
    done = threading.Event()

    def call():
        while not done.is_set():
            fast(x)

    fast(x)
    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            result = in_child("fork", lambda: fast(x).tolist())
        finally:
            done.set()
    for caller in callers:
        caller.result()
    assert_matches(torch.tensor(result), model(x))
    assert_matches(fast(x), model(x))


def test_a_forked_child_compiles_although_the_parent_was_compiling():
    capturing, forking = threading.Event(), threading.Event()

    def function(x):
        if len(x) == 3:
            capturing.set()
            forking.wait(0.2)  # a fork that does not wait for the capture comes long before this
        return x * len(x)

    fast = ferrule.optimize(function, (torch.ones(2),), dynamic_shapes=True)

    def child():
        return torch.compiler.is_compiling(), fast(torch.ones(4)).tolist()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(fast, torch.ones(3))
        assert capturing.wait(PATIENCE_SECONDS)
        assert in_child("fork", child) == (False, [4] * 4)
    assert other.result().tolist() == [3] * 3


def run_both(module, path, rows):
    x = torch.tensor(rows)
    return module(x).tolist(), ferrule.load(path)(x).tolist()


def test_a_spawned_child_runs_both(forms, folder, model):
    x = torch.randn(5, 16)
    forms["module"](x)
    for result in in_child(
        "spawn", run_both, forms["module"], folder / "model.ferrule", x.tolist()
    ):
        assert_matches(torch.tensor(result), model(x))


def test_a_failed_allocation_is_an_error_and_later_calls_work(fast, model):
    """The result of a million rows takes 64 MB, and the temporaries four times as much."""
    large, small = torch.empty(1 << 20, 16), torch.randn(3, 16)

    def child():
        messages = []
        for spare in (8 << 20, 150 << 20):
            resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + spare, -1))
            with pytest.raises((MemoryError, RuntimeError)) as caught:
                fast(large)
            messages.append(f"{caught.typename}: {caught.value}")
        return messages, fast(small).tolist()

    messages, result = in_child("fork", child)
    assert all("memory" in message.lower() for message in messages), messages
    assert_matches(torch.tensor(result), model(small))


def test_a_compile_that_is_short_of_memory_is_an_error(model, captures):
    """LLVM would crash for some amounts of spare memory, so it is not entered with so little."""
    ferrule.optimize(model, (torch.ones(30, 16),))
    text, isa = captures[0], _native.instruction_sets()[0]
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p

    def child():
        size, outcomes = status("VmSize"), []
        resource.setrlimit(resource.RLIMIT_AS, (size, -1))
        with contextlib.suppress(MemoryError):
            while malloc(1 << 16):  # what the heap has left from earlier tests
                pass
        for spare in [*range(1 << 19, 4 << 20, 1 << 19), 400 << 20]:
            resource.setrlimit(resource.RLIMIT_AS, (size + spare, -1))
            try:
                outcomes.append(bool(_native.compile(text, isa)))
            except MemoryError:
                outcomes.append(False)
        return outcomes

    *short, ample = in_child("fork", child)
    assert ample and not any(short)
