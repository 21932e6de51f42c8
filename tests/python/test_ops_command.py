"""`ferrule ops`: its sources, selections, reports and exit statuses."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_schemas import DECLARATIONS, YAML

from ferrule import _compat_schemas
from ferrule._commands.main import main
from ferrule._ops import installed, schemas, snapshots

PAGE = Path(__file__).parents[2] / "docs/operator-changes.md"

# What four operators were in torch 1.12. In 1.13, `dim` became optional.
OLD = """\
# A comment
- func: mean.out(Tensor self, int[1] dim, bool keepdim=False, *, ScalarType? dtype=None, \
Tensor(a!) out) -> Tensor(a!)
  structured: True
  dispatch:
    CPU, CUDA: mean_out

- func: sum.IntList_out(Tensor self, int[1] dim, bool keepdim=False, *, ScalarType? dtype=None, \
Tensor(a!) out) -> Tensor(a!)
- func: sum(Tensor self, *, ScalarType? dtype=None) -> Tensor
- func: relu(Tensor self) -> Tensor
"""
NEW = OLD.replace("int[1] dim", "int[1]? dim")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"old.yaml": OLD, "new.yaml": NEW})


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def ops(capsys):
    def run(*arguments, status):
        found = main(["ops", *map(str, arguments)])
        printed = capsys.readouterr()
        assert found == status, printed
        return printed.err if status == 2 else printed.out

    return run


@pytest.fixture
def diff(ops):
    return lambda *arguments, status: json.loads(ops("diff", *arguments, "--json", status=status))


def names(report):
    return [operator["name"] for operator in report["operators"]]


def snapshot(**groups):
    empty = {"native": [], "library": [], "script": [], "cpp": {}}
    document = {"format": "ferrule-ops", "version": 1, "torch": "9.9", **empty, **groups}
    return json.dumps(document, indent=0)


def test_an_argument_made_optional_breaks_only_kernels(diff):
    report = diff("old.yaml", "new.yaml", status=1)
    assert names(report) == ["aten::mean.out", "aten::sum.IntList_out"]
    only_kernels = {"python": False, "saved_graphs": False, "cpp_kernels": True}
    for operator, name in zip(report["operators"], ["mean", "sum"], strict=True):
        assert operator["changes"] == [
            {
                "kind": "made_optional",
                "argument": "dim",
                "description": "argument dim was made optional: int[1] -> int[1]?",
                "breaks": only_kernels,
            }
        ]
        for side, kind in [("before", "IntArrayRef"), ("after", "OptionalIntArrayRef")]:
            assert operator[side]["cpp"] == (
                f"at::Tensor & {name}_out(const at::Tensor & self, at::{kind} dim, bool keepdim, "
                "::std::optional<at::ScalarType> dtype, at::Tensor & out)"
            )
    assert report["summary"]["compared"] == 4
    assert report["summary"]["breaks"] == {"python": 0, "saved_graphs": 0, "cpp_kernels": 2}


def test_text_and_markdown(ops):
    text = ops("diff", "old.yaml", "new.yaml", status=1)
    assert "argument dim was made optional: int[1] -> int[1]? (breaks C++ kernels)" in text
    ops("diff", "old.yaml", "--format", "markdown", "new.yaml", "-o", "report.md", status=1)
    markdown = Path("report.md").read_text()
    assert (
        r"| argument dim was made optional: int\[1\] -> int\[1\]? | no | no | **breaks** |"
        in markdown
    )
    for report in (text, markdown):
        assert re.search(
            r"- C\+\+ .* at::IntArrayRef dim.*\n *\+ C\+\+ .*OptionalIntArrayRef", report
        )


def test_text_from_files_stays_text(ops):
    write({"<b>\x1b.yaml": NEW + "- func: f(str x='<i>|`') -> ()", "a.yaml": "- func: f() -> ()"})
    markdown = ops("diff", "a.yaml", "<b>\x1b.yaml", "--format", "markdown", status=1)
    assert r"\<b>\x1b.yaml" in markdown
    assert r'x="\<i>\|\`" |' in markdown
    assert "\x1b" not in ops("diff", "a.yaml", "<b>\x1b.yaml", status=1)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("- a", r"\- a"),
        ("> a", r"\> a"),
        ("1. a", r"1\. a"),
        ("    a", "a"),
        ("www.example.org", r"www\.example.org"),
        ("https://example.org", r"https\://example.org"),
    ],
)
def test_a_note_is_no_markdown(ops, name, shown):
    write({name: "relu\nnothing"})
    markdown = ops("diff", "old.yaml", "new.yaml", f"--only={name}", "--format=markdown", status=0)
    assert f"\n> {shown}, line 2: " in markdown


def test_errors_do_not_steer_the_terminal(ops):
    write(
        {"src/\x1b[2J.py": "library.impl(", "a.json": snapshot(torch="\x1b", script=["f() -> ()"])}
    )
    assert r"src/\x1b[2J.py" in ops("diff", "old.yaml", "new.yaml", "--scan", "src", status=2)
    write({"ops.txt": "f"})
    assert r"(torch \x1b)" in ops("diff", "a.json", "new.yaml", "--only", "ops.txt", status=2)


def test_exit_statuses(ops, diff):
    assert "4 operators compared: no changes" in ops("diff", "old.yaml", "old.yaml", status=0)
    write({"more.yaml": OLD + "- func: gelu(Tensor self) -> Tensor\n"})
    assert diff("old.yaml", "more.yaml", status=0)["operators"][0]["status"] == "added"
    assert diff("more.yaml", "old.yaml", status=1)["operators"][0]["status"] == "removed"
    ops("diff", "old.yaml", "new.yaml", "--fail-on", "python", "--fail-on", "graphs", status=0)
    ops("diff", "old.yaml", "new.yaml", "--fail-on", "cpp", status=1)
    assert "cannot write" in ops("diff", "old.yaml", "new.yaml", "-o", "no/folder", status=2)
    ops("diff", "old.yaml", status=2)
    ops(status=2)


def test_what_the_yaml_says_beside_a_schema_can_break_kernels(diff):
    cat = "- func: cat(Tensor[] tensors) -> Tensor\n"
    write({"old.yaml": cat, "new.yaml": cat + "  structured_delegate: cat.out\n"})
    [operator] = diff("old.yaml", "new.yaml", status=1)["operators"]
    assert [change["kind"] for change in operator["changes"]] == ["cpp_signature_changed"]
    assert operator["after"]["cpp"] == "at::Tensor cat(const at::ITensorListRef & tensors)"


def test_a_change_reaches_generated_variants(diff):
    entry = "- func: fill_(Tensor(a!) self, {} n) -> Tensor(a!)\n  autogen: fill, fill.out\n"
    entry += "  dispatch:\n    CPU: fill_\n"
    write({"old.yaml": entry.format("int"), "new.yaml": entry.format("SymInt")})
    report = diff("old.yaml", "new.yaml", status=1)
    assert [operator["after"]["schema"] for operator in report["operators"]] == [
        "aten::fill(Tensor self, SymInt n) -> Tensor",
        "aten::fill.out(Tensor self, SymInt n, *, Tensor(a!) out) -> Tensor(a!)",
        "aten::fill_(Tensor(a!) self, SymInt n) -> Tensor(a!)",
    ]


def test_an_old_header_spells_the_same_types_otherwise(diff):
    schema = "aten::sum(Tensor self, *, ScalarType? dtype=None) -> Tensor"
    declaration = "Tensor sum(const Tensor & self, c10::optional<ScalarType> dtype);"
    write({"old.h": f'// Generated\r\n\r\n{declaration} // {{"schema": "{schema}"}}\r\n'})
    report = diff("old.h", "old.yaml", status=0)
    assert (report["summary"]["added"], report["summary"]["changed"]) == (3, 0)


def test_a_checkout_is_a_source(diff):
    write({"pytorch/aten/src/ATen/native/native_functions.yaml": NEW})
    assert len(names(diff("old.yaml", "pytorch", status=1))) == 2


def test_all_forms_of_the_installed_torch_agree(ops, diff):
    ops("snapshot", "-o", "torch.json", status=0)
    for pair in [("torch.json", YAML), (DECLARATIONS, "torch.json"), ("installed", "torch.json")]:
        report = diff(*pair, status=0)
        assert report["operators"] == []
        assert report["summary"]["compared"] > 3000
        assert ("Not compared" in str(report["notes"])) == ("installed" not in pair)


def test_the_shipped_snapshot_is_that_of_the_installed_torch(diff):
    if torch.__version__.partition("+")[0] not in snapshots.releases():
        pytest.skip("Ferrule ships no snapshot of this release")
    report = diff(torch.__version__, DECLARATIONS, status=0)
    assert report["operators"] == []
    shipped, registered = snapshots.schemas(torch.__version__), installed.record()[1]
    prims = [name for name in shipped if name.startswith("prims::")]
    assert len(prims) > 100
    assert all(shipped[name] == registered[name].schema for name in prims)


def test_a_snapshot_needs_no_header(monkeypatch):
    expected = installed.record()[1]
    monkeypatch.setattr(_compat_schemas, "native_declarations", lambda: YAML)
    found = installed.record()[1]
    assert found.keys() == expected.keys()
    for name, operator in found.items():
        assert operator[:2] == expected[name][:2]
        assert schemas.same_cpp_types(operator.declared or "", expected[name].declared or "")


def test_what_a_side_cannot_show_is_not_called_removed(ops, diff):
    relu = "aten::relu(Tensor self) -> Tensor"
    write(
        {
            "a.json": snapshot(
                native=[relu], library=["mkl::f() -> ()"], script=["aten::g() -> ()"]
            ),
            "b.json": snapshot(native=[relu]),
            "c.yaml": f"- func: {relu}",
        }
    )
    assert "2 operators of a.json" in diff("a.json", "c.yaml", status=0)["notes"][0]
    report = diff("a.json", "b.json", status=1)
    assert names(report) == ["aten::g"]
    assert not report["operators"][0]["breaks"]["cpp_kernels"]
    assert "(mkl)" in report["notes"][0]
    assert names(diff("a.json", "b.json", "--namespace", "mkl", status=1)) == ["mkl::f"]
    assert "no operator" in ops("diff", "a.json", "c.yaml", "--namespace", "mkl", status=2)


def test_a_diff_imports_nothing_slow():
    script = (
        "import sys; from ferrule._commands.main import main;"
        "print(main(['ops', 'diff', '2.6', 'new.yaml', '-o', 'out']),"
        "*{'torch', 'unittest', 'importlib.metadata'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr


@pytest.mark.parametrize("version", ["2.9", "2.9.0", "2.9.1+cpu", "v2.9.1", "2.9.1.post300"])
def test_versions_name_their_minor_release(diff, version):
    report = diff(version, "2.9.1", status=0)
    assert report["old"] == "torch 2.9.1"
    assert bool(report["notes"]) == (version == "2.9.0")


@pytest.mark.parametrize("version", ["2.1", "2.60", "2.9.0a0+git1234", "2.9.0.dev20250101"])
def test_other_versions_are_refused(ops, version):
    assert "Ferrule ships 2.6.0, 2.7.1" in ops("diff", version, "2.9", status=2)


def test_releases_have_no_gaps_and_are_stored_without_loss(tmp_path):
    minors = [int(release.split(".")[1]) for release in snapshots.releases()]
    assert minors == list(range(6, max(minors[-1], 16) + 1))
    shipped = dict(snapshots.each_release())
    (tmp_path / "releases").mkdir()
    snapshots.store(shipped, tmp_path / "releases")
    assert dict(snapshots.each_release(tmp_path / "releases")) == shipped


def test_known_changes_between_releases(diff):
    found = {each["name"]: each for each in diff("2.6", "2.16", status=1)["operators"]}
    assert found["aten::_grouped_mm"]["status"] == "added"
    assert "aten::add.Tensor" not in found


def test_the_page_agrees_with_the_snapshots(ops):
    assert ops("history", "--format", "markdown", status=0) in PAGE.read_text()


def test_the_page_shows_real_output(ops):
    command, output = re.search(r"\$ ferrule ops (.*?)\n(.*?)```", PAGE.read_text(), re.S).groups()
    write({"ops.txt": re.search(r"# ops.txt\n(.*?)```", PAGE.read_text(), re.S)[1]})
    assert ops(*command.split(), status=1) == output


BAD_FILES = {
    "empty": ("", "is not a snapshot, a native_functions.yaml or"),
    "binary": (bytes(range(256)), "is not a snapshot"),
    "schema": (OLD + "- func: f(Tensor) -> ()", "line 10: expected an argument's name"),
    "twice": (OLD + "- func: relu() -> ()", "line 10: aten::relu is declared twice"),
    "no func": (OLD + "- fun: f() -> ()", "line 10: expected an entry with 'func:'"),
    "no dash": (OLD + "  func: f() -> ()", "line 10: an entry has two of 'func'"),
    "autogen": (OLD + "  autogen: gelu", "line 10: cannot generate gelu"),
    "indentation": (OLD + " x: y", "line 10: invalid YAML"),
    "conflict": (OLD + "<<<<<<< HEAD\n- func: f() -> ()\n", "line 10"),
    "control": (OLD + "\x01", "line 10: invalid YAML"),
    "deep yaml": (OLD + "  tags: " + "[" * 100000, "line 10: "),
    "nested yaml": (OLD + "  tags: " + "[" * 40 + "]" * 40, "line 10: collections nest"),
    "header": ('void f(); // {"schema": "f() -> ()"}\nvoid g();', "line 2: expected a declaration"),
    "cut snapshot": (snapshot()[:30], "line 3: the snapshot is damaged"),
    "snapshot's schema": (snapshot(native=["f() -> ()", "g("]), "line 7: expected a type"),
    "snapshot's field": (snapshot(native=[1]), "'native' is missing or damaged"),
    "later snapshot": (snapshot(version=2), "upgrade Ferrule"),
    "empty snapshot": (snapshot(), "declares no operators"),
    "deep json": ('{"a":' * 100000, "is no snapshot"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_files(ops, case):
    content, message = BAD_FILES[case]
    write({"bad": content})
    assert message in ops("diff", "old.yaml", "bad", status=2)


def test_bad_paths(ops):
    assert "there is no file 'nope.yaml'" in ops("diff", "nope.yaml", "2.9", status=2)
    assert "is a folder without" in ops("diff", ".", "2.9", status=2)
    assert "larger than the limit" in ops("diff", "/dev/zero", "2.9", status=2)
    assert "cannot read nope" in ops("diff", "2.9", "2.9", "--only", "nope", status=2)
    assert "no folder 'nope'" in ops("diff", "2.9", "2.9", "--scan", "nope", status=2)
    assert "cannot import nope" in ops("snapshot", "--import", "nope", status=2)


def test_a_failure_is_never_taken_for_a_breaking_change(ops, monkeypatch):
    write({"quits.py": "raise SystemExit(1)"})
    monkeypatch.syspath_prepend(Path.cwd())
    assert "cannot import quits: it exits" in ops("snapshot", "--import", "quits", status=2)
    monkeypatch.setattr(snapshots, "operators", None)
    assert "FERRULE_TRACEBACK" in ops("diff", "2.9", "2.9", status=2)
    monkeypatch.setenv("FERRULE_TRACEBACK", "1")
    assert "Traceback" in ops("diff", "2.9", "2.9", status=2)


def test_what_an_extension_prints_stays_out_of_the_snapshot(monkeypatch, capfd):
    write({"greets.py": "import ctypes\nprint('Python')\nctypes.CDLL(None).puts(b'C')"})
    monkeypatch.syspath_prepend(Path.cwd())
    assert main(["ops", "snapshot", "--import", "greets"]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["format"] == "ferrule-ops"
    assert printed.err.endswith("Python\nC\n")


LISTS = [
    b"mean.out\nrelu",
    b"\xef\xbb\xbfaten::mean.out\r\n\r\n# caf\xe9\r\n  aten::relu  # why\r\n",
    "mean.out\r\nrelu\r\n".encode("utf-16"),
    b"aten.mean.out\rtorch.ops.aten.relu.default\r",
    b"- mean\n- `aten.relu`\n",
    b'"mean.out", "relu", // both\n',
    b"1. mean.out\n2) ops.aten.relu.default\n",
    b"- [x] mean.out\n+ [ ] relu\n",
    "\u2022 \u201cmean.out\u201d\n\u2022\trelu\n",
    b'["mean.out", "relu"]',
    b'[\n  "mean.out",\n  "relu"\n]\n',
    b"aten::mean.out(Tensor self, int[1] dim) -> Tensor\nrelu\nrelu\n",
]


@pytest.mark.parametrize("content", LISTS)
def test_lists_as_people_type_them(diff, content):
    write({"ops.txt": content})
    report = diff("old.yaml", "new.yaml", "--only", "ops.txt", status=1)
    assert (names(report), report["summary"]["compared"]) == (["aten::mean.out"], 2)
    assert report["notes"] == []


def test_a_bare_name_means_every_overload(diff):
    write({"all.txt": "sum", "one.txt": "sum.default"})
    assert diff("old.yaml", "new.yaml", "--only", "all.txt", status=1)["summary"]["compared"] == 2
    assert diff("old.yaml", "new.yaml", "--only", "one.txt", status=0)["summary"]["compared"] == 1


def test_bad_lines_are_reported_by_number(ops, diff):
    only = "old.yaml", "new.yaml", "--only", "ops.txt"
    write({"ops.txt": "relu\r\n\r\nmean out\r\naten:sum\r\nsum(Tensor\r\n"})
    assert re.findall(r"ops.txt, line (\d)", ops("diff", *only, status=2)) == ["3", "4", "5"]
    write({"ops.txt": "relu\n\nmean.uot\n"})
    assert diff(*only, status=0)["notes"] == [
        "ops.txt, line 3: neither side has aten::mean.uot; did you mean aten::mean.out?"
    ]
    write({"ops.txt": "relu\ntorch.mean\n"})
    assert diff(*only, status=0)["notes"][0].endswith("did you mean aten::mean?")
    write({"ops.txt": "relu\nmine::f\nmine::g\n"})
    assert diff(*only, status=0)["notes"] == [
        "ops.txt, line 2: neither side has the namespace mine, which is named 2 times"
    ]
    write({"ops.txt": "nothing\n"})
    assert "line 1: neither side has aten::nothing" in ops("diff", *only, status=2)
    write({"ops.txt": "# nothing\n"})
    assert "names no operators" in ops("diff", *only, status=2)
