"""C and C++ programs, built against an installed runtime that has since been moved."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support import assert_matches
from test_libraries import C_LIBRARY, HEADER, PACKAGE, output_of

import ferrule

ROOT = Path(__file__).parents[2]


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor([10.0]))

    def forward(self, x, sums):
        self.calls += 1
        sums += x.sum(1)
        return x.t() * self.calls


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    if (PACKAGE / "include").exists():  # a wheel
        return shutil.copytree(PACKAGE, folder / "moved/ferrule")
    output_of("cmake", "--install", ROOT / "build", "--strip", "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture(scope="module")
def hosts(prefix, tmp_path_factory):
    build = tmp_path_factory.mktemp("hosts")
    output_of(
        "cmake", ROOT / "tests/hosts", "-B", build, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    output_of("cmake", "--build", build)
    return build


@pytest.fixture(scope="module")
def counter_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "counter.ferrule"
    ferrule.optimize(Counter().eval(), (torch.zeros(2, 3), torch.zeros(2))).save(path)
    return path


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).eval().requires_grad_(False)
    path = tmp_path_factory.mktemp("model") / "network.ferrule"
    ferrule.optimize(model, (torch.zeros(2, 4),)).save(path)
    return model, path


def only(prefix, name):
    (path,) = prefix.rglob(name)
    return path


def libraries_beyond_c(program):
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output_of("readelf", "-d", "--wide", program))
    return {name for name in needed if not C_LIBRARY.fullmatch(name)}


def assert_predicts(program, network):
    model, path = network
    x = torch.randn(2, 4)
    printed = output_of(program, path, *map(repr, x.flatten().tolist()))
    rows = [[float(number) for number in line.split()] for line in printed.splitlines()]
    assert_matches(torch.tensor(rows), model(x))

    # An exception is thrown and caught inside the library, whose host has no C++ runtime.
    failed = subprocess.run([program, HEADER, "1"], capture_output=True, text=True)
    assert failed.returncode == 1 and "runtime.h" in failed.stderr


def test_c_example_builds_with_cmake(hosts, network):
    assert_predicts(hosts / "example/predict", network)
    assert libraries_beyond_c(hosts / "example/predict") == {"libferrule_runtime.so"}


@pytest.mark.parametrize(
    ("package", "link", "libraries"),
    [
        ("ferrule", "-pie", {"libferrule_runtime.so"}),
        ("ferrule-static", "-pie", set()),
        ("ferrule-static", "-static", set()),
    ],
)
def test_c_example_builds_with_pkg_config(prefix, network, tmp_path, package, link, libraries):
    def ask(*questions):
        search = {**os.environ, "PKG_CONFIG_PATH": str(only(prefix, "pkgconfig"))}
        return shlex.split(subprocess.check_output(["pkg-config", *questions], env=search).decode())

    (folder,) = ask("--variable=libdir", package)
    flags = [link, *ask("--cflags", "--libs", package), f"-Wl,-rpath,{folder}"]
    program = tmp_path / "predict"
    source = ROOT / "examples/c/predict.c"
    output_of("cc", "-std=c99", "-pedantic-errors", "-o", program, source, *flags)
    assert_predicts(program, network)
    assert libraries_beyond_c(program) == libraries


@pytest.mark.parametrize("abi", [0, 1])
@pytest.mark.parametrize("finder", ["cmake", "pkgconfig"])
@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_cpp_host(hosts, counter_file, abi, finder, linkage):
    program = hosts / f"abi{abi}-{finder}-{linkage}"
    seen = dict(line.split(": ", 1) for line in output_of(program, counter_file).splitlines())
    assert ("libferrule_runtime.so" in libraries_beyond_c(program)) == (linkage == "shared")

    model, values, sums = Counter(), torch.arange(1.0, 7.0), torch.zeros(2)
    expected = {
        "abi": torch.tensor([abi]),
        "first": model(values.view(2, 3), sums),
        "strided": model(values.view(3, 2).t(), sums),
        "written": sums,
        "state": model.calls,
        "reset": Counter().calls,
    }
    for label, tensor in expected.items():
        assert [float(number) for number in seen[label].split()] == tensor.flatten().tolist()
    assert re.match(r"12 .*\.absent", seen["absent"])
    assert seen["damaged"].startswith("6 ")
    assert re.match(r"\d+ .*'x'.*rank", seen["rank"])
    assert seen["const"] == "1 the model writes to 'sums', which is const"
    assert seen["dtype"] == "1 the tensor's elements have another type"


def test_static_library_defines_exactly_its_header(prefix):
    declared = re.findall(r"^FERRULE_API [^(]*\b(ferrule_\w+)\(", HEADER.read_text(), re.M)
    archive = only(prefix, "libferrule_runtime.a")
    listing = output_of("nm", "--extern-only", "--defined-only", "--print-file-name", archive)
    assert sorted(line.split()[-1] for line in listing.splitlines()) == sorted(declared)


@pytest.mark.parametrize("name", ["libferrule_runtime.a", "libferrule_runtime.so"])
def test_installed_library_is_under_a_megabyte(prefix, name):
    assert only(prefix, name).stat().st_size < 1_000_000


def test_installed_tool_needs_only_the_c_library(prefix, counter_file):
    tool = only(prefix, "ferrule-run")
    assert libraries_beyond_c(tool) == set()
    assert "calls" in output_of(tool, counter_file, "--describe")
