"""The disk cache, the environment variables and the display of progress."""

import io
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ferrule
from ferrule import _cache, _native, _progress


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    graphs = []
    compile_graph = _native.compile

    def record(graph, *args, **kwargs):
        graphs.append(graph)
        return compile_graph(graph, *args, **kwargs)

    monkeypatch.setattr(_native, "compile", record)
    return graphs


def run(weight=2.0, size=3):
    x, factor = torch.ones(size), torch.full((size,), weight)
    assert ferrule.optimize(lambda x: x * factor, (x,))(x).tolist() == [weight] * size


def test_key_is_the_graph_and_the_compiler_but_not_the_weights(folder, compiles, monkeypatch):
    run(weight=2.0)
    run(weight=5.0)
    assert len(compiles) == 1
    run(size=4)
    monkeypatch.setattr(_native, "compiler_id", lambda: "another build")
    run()
    assert len(compiles) == len(list(folder.iterdir())) == 3


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
)
def test_a_damaged_entry_is_rebuilt(folder, compiles, damage):
    run()
    (entry,) = folder.iterdir()
    good = entry.read_bytes()
    entry.write_bytes(damage(good))
    run()
    assert len(compiles) == 2 and entry.read_bytes() == good


def test_an_entry_under_another_name_is_rebuilt(folder, compiles):
    run(size=3)
    (first,) = folder.iterdir()
    run(size=4)
    (second,) = set(folder.iterdir()) - {first}
    first.write_bytes(second.read_bytes())
    run(size=3)
    assert len(compiles) == 3


def test_killed_writers_leave_whole_entries(folder):
    name = _cache.key("a")
    writer = f"""
from ferrule import _cache
for step in range(100_000):
    _cache.write({name!r}, bytes([step % 256]) * 1_000_000)
    if step == 3:
        print(flush=True)
"""
    command = [sys.executable, "-c", writer]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as first,
        subprocess.Popen(command, stdout=subprocess.PIPE) as second,
    ):
        started = [process.stdout.readline() for process in (first, second)]
        first.kill()
        second.kill()
    data = _cache.read(name)
    assert all(started) and data == data[:1] * 1_000_000 != b""


def test_an_unusable_folder_only_costs_speed(folder, compiles):
    folder.write_text("a file, not a folder")
    run()
    run()
    assert len(compiles) == 2


def test_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("FERRULE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run()
    assert len(list((tmp_path / "ferrule").iterdir())) == 1


def test_least_recently_used_entries_leave_first(folder, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_BYTES", "250")
    first, second, third = map(_cache.key, "abc")
    for age, name in [(20, first), (10, second)]:
        _cache.write(name, bytes(100))
        os.utime(folder / f"{name}.program", (time.time() - age,) * 2)
    _cache.read(first)
    _cache.write(third, bytes(100))
    assert [_cache.read(name) is not None for name in (first, second, third)] == [True, False, True]


def test_only_stale_temporary_files_are_removed(folder, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_BYTES", "50")
    folder.mkdir()
    name = _cache.key("a")
    files = [folder / f"{name}.old.partial", folder / f"{name}.new.partial", folder / "notes.txt"]
    for path in files:
        path.write_bytes(bytes(100))
    for path in files[::2]:
        os.utime(path, (0, 0))
    _cache.write(name, b"entry")
    assert [path.exists() for path in files] == [False, True, True]


def test_readers_never_see_part_of_an_entry(folder, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_BYTES", "250000")

    def churn(worker):
        for step in range(40):
            name = _cache.key(str(step % 4))
            _cache.write(name, bytes([worker]) * 100_000)
            data = _cache.read(name)
            assert data is None or data == data[:1] * 100_000 != b""

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert {path.suffix for path in folder.iterdir()} == {".program"}


@pytest.mark.parametrize(
    ("name", "value"), [("FERRULE_CACHE_BYTES", "1 GB"), ("FERRULE_ISA", "sse2")]
)
def test_bad_settings_are_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ferrule.Error, match=f"{name}.*{value}"):
        run()


def test_each_instruction_set_has_its_own_entry(folder, monkeypatch):
    for isa in _native.instruction_sets():
        monkeypatch.setenv("FERRULE_ISA", isa)
        run()
    assert len(list(folder.iterdir())) == len(_native.instruction_sets())


def test_dump_bypasses_the_cache(folder, compiles, tmp_path, monkeypatch):
    run()
    monkeypatch.setenv("FERRULE_DUMP", str(tmp_path / "dump"))
    run()
    (dump,) = (tmp_path / "dump").iterdir()
    assert compiles == [(dump / "graph.txt").read_text()] * 2


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(folder, terminal, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Stream())
    run()
    assert ("ferrule:" in sys.stderr.getvalue()) == terminal


def test_an_interrupted_capture_leaves_torch_usable():
    def interrupted(x):
        x.sin()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ferrule.optimize(interrupted, (torch.ones(3),), fallback=True)
    assert torch.is_grad_enabled() and not torch.compiler.is_compiling()
    run()
