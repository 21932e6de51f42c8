"""Only C crosses the edge of the native libraries, and they need nothing but the C library."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(importlib.util.find_spec("ferrule").origin).parent
HEADER = Path(__file__).parents[2] / "include" / "ferrule" / "runtime.h"

RUNTIME = "libferrule_runtime.so"
COMPILER = "libferrule_compiler.so"
EXTENSION = "_native.abi3.so"

# Before glibc 2.34, libdl and libpthread were files of their own.
C_LIBRARY = re.compile(r"lib(c|m|dl|pthread)\.so\.\d+|ld-linux-[\w-]+\.so\.\d+")


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def symbols(library, which):
    listing = output_of("nm", "--dynamic", which, PACKAGE / library)
    return {line.split()[-1] for line in listing.splitlines()}


def dynamic_entries(library, tag):
    section = output_of("readelf", "--dynamic", "--wide", PACKAGE / library)
    return set(re.findall(rf"\((?:{tag})\).*\[(.*)\]", section))


def test_runtime_exports_exactly_its_header():
    text = HEADER.read_text() + (HEADER.parents[2] / "src/runtime/private_api.h").read_text()
    declared = set(re.findall(r"^FERRULE_API [^(]*\b(ferrule_\w+)\(", text, re.M))
    assert symbols(RUNTIME, "--defined-only") == declared


def test_compiler_exports_only_its_c_interface():
    exported = symbols(COMPILER, "--defined-only")
    assert "ferrule_compiler_compile" in exported
    assert [name for name in exported if not name.startswith("ferrule_compiler_")] == []


def test_extension_exports_only_its_init_function():
    assert symbols(EXTENSION, "--defined-only") == {"PyInit__native"}


@pytest.mark.parametrize(
    ("library", "others"), [(RUNTIME, set()), (COMPILER, set()), (EXTENSION, {RUNTIME})]
)
def test_links_only_the_c_library(library, others):
    needed = dynamic_entries(library, "NEEDED")
    assert {name for name in needed if not C_LIBRARY.fullmatch(name)} == others
    assert dynamic_entries(library, "RUNPATH|RPATH") == ({"$ORIGIN"} if others else set())


@pytest.mark.parametrize("library", [RUNTIME, COMPILER, EXTENSION])
def test_imports_no_cpp_symbol(library):
    # Weak references to transactional memory and to thread_local initialisers stay unresolved.
    cpp = re.compile(r"_Z(?!GTt|TH)")
    assert [name for name in symbols(library, "--undefined-only") if cpp.match(name)] == []


def test_runtime_is_under_a_megabyte(tmp_path):
    output_of("strip", "-o", tmp_path / RUNTIME, PACKAGE / RUNTIME)
    assert (tmp_path / RUNTIME).stat().st_size < 1_000_000


def test_compiler_is_identified_without_being_loaded():
    script = """
import pathlib, sys
sys.path.append(sys.argv[1])
import _native
def loaded():
    return "libferrule_compiler" in pathlib.Path("/proc/self/maps").read_text()
print(_native.compiler_id(), loaded(), len(_native.operators()) > 0, loaded())
"""
    notes = output_of("readelf", "--notes", PACKAGE / COMPILER)
    build_id = re.search(r"Build ID: (\w+)", notes)[1]
    printed = output_of(sys.executable, "-c", script, PACKAGE)
    assert printed.split() == [build_id, "False", "True", "True"]
