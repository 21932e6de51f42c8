"""`ferrule ops diff --scan` finds what a backend registers, and nothing else."""

import json

import pytest

from ferrule._commands.main import main
from ferrule._ops import selection, snapshots
from ferrule._ops.scan import folders

SOURCES = {
    "kernels.cpp": (
        r"""
        // m.impl("sub.Tensor", &sub);
        /* m.impl("div.Tensor",
                  &div); */
        const char* url = "https://example.org"; char quote = '"';
        void helper(torch::Library& m) { m.impl("abs", &abs); }
        TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
          m.impl("add.Tensor", [](Tensor a) { return "}"; });
          m.impl(
              TORCH_SELECTIVE_NAME("aten::mean" ".out"), TORCH_FN(mean_out));
          m.impl("sum", &sum);
          REGISTER("cos.out", cos_out);
          KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
          KERNEL_PRIVATEUSEONE(softmax, int, fp32)
        }
        TORCH_LIBRARY_IMPL(quantized, PrivateUse1, library) { library.impl("linear", &linear); }
        void warn() { log("aten::mul.Tensor"); tensor.impl(); }
        """,
        "abs add.Tensor mean.out sum cos.out mm softmax.int quantized::linear",
    ),
    "shaders.mm": (
        """
        const char* source = R"metal( m.impl("sub.Tensor", f); )" /* )metal";
        TORCH_LIBRARY_IMPL(aten, MPS, m) { m.impl("tril", f); OP(add.Tensor); }
        """,
        "tril add.Tensor",
    ),
    "decorators.py": (
        """if True:
        library = Library("quantized", "IMPL")

        @impl(library, "linear", "PrivateUse1")
        @converter(torch.ops.aten.tril.default, torch.ops.aten.triu.default, dynamic=True)
        @torch_op(("aten::cos", "std::cos"))
        @cached("mean")
        def f(x): ...
        """,
        "quantized::linear tril triu cos",
    ),
    "tables.py": (
        """if True:
        UNARY = [aten.sin.default]
        UNARY += [aten.cos.default]
        TABLE = {aten.tril.default: tril}
        UNUSED = [aten.mm.default]
        register_lowering([*UNARY, aten.abs.default])(f)
        for operator, function in TABLE.items():
            register_lowering(operator)(function)
        name = name or aten.mul.Tensor(x, x)
        module.register_buffer(name, None)
        """,
        "sin cos abs tril",
    ),
    "table.cu": (
        """
        const char* names[] = {"sin", "aten::cos", "no_operator"};
        TORCH_LIBRARY_IMPL(aten, CUDA, m) { for (auto name : names) m.impl(name, boxed()); }
        """,
        "sin cos",
    ),
    "backend.py": (
        """if True:
        library = torch.library.Library("aten", "IMPL")
        other = Library("quantized", "IMPL")
        library.impl("add.Tensor", add, "PrivateUse1")  # library.impl("sub.Tensor", sub)
        library.impl(torch.ops.aten.sum.default, total)
        other.impl("linear", linear)
        module.register_buffer("mean", None)

        @torch.library.impl("aten::abs", "privateuseone")
        @register_lowering([aten.mm.default, prims.neg.default])
        @register_decomposition(aten.cos)
        @aten.sin.out.py_impl(key)
        def f(x):
            return torch.ops.aten.mul.Tensor(x, x)
        """,
        "add.Tensor sum quantized::linear abs mm prims::neg sin.out "
        "cos cos.out cos.int cos.float cos.complex cos.Scalar",
    ),
    "loop.py": (
        "for name, op in {'sin': 0, aten.cos.out: 1}.items():\n    library.impl(name, op)",
        "sin cos.out",
    ),
    "xla_native_functions.yaml": (
        "backend: XLA\nsupported:\n  - add.Tensor\n  # - sub\nautograd: [sum]\nsymint:\n  - view",
        "add.Tensor sum",
    ),
    "native_functions.yaml": (
        "- func: relu(Tensor self) -> Tensor\n  autogen: relu.out, relu.ignored_out\n- op: add.out",
        "relu relu.out add.out",
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_registrations_are_found(tmp_path, name):
    source, expected = SOURCES[name]
    (tmp_path / name).write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    warnings = []
    found = selection.resolve(folders.scan(str(tmp_path), warnings), snapshots.schemas("2.6"))
    assert {each.removeprefix("aten::") for each in found.names} == set(expected.split())
    assert found.warnings == []
    assert ["is computed" in each for each in warnings] == [True] * (
        name in ("table.cu", "loop.py")
    )


def test_a_scan_narrows_a_diff_and_says_what_it_missed(tmp_path, capsys):
    files = {
        "old.yaml": "- func: f(int x) -> ()\n- func: g(int x) -> ()",
        "new.yaml": "- func: f(int? x) -> ()\n- func: g(int? x) -> ()",
        "backend/src/ops.cc": 'm.impl("f", &f);\nm.impl("gone", &gone);',
        "backend/broken.py": "x = 1\nlibrary.impl('g'",
        "backend/.venv/ops.cc": 'm.impl("g", &g);',
        "nothing/notes.txt": 'm.impl("g", &g);',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "backend/loop").symlink_to(tmp_path / "backend")
    command = ["ops", "diff", f"{tmp_path}/old.yaml", f"{tmp_path}/new.yaml", "--json", "--scan"]

    assert main([*command, f"{tmp_path}/backend"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [operator["name"] for operator in report["operators"]] == ["aten::f"]
    unparsed, unknown = report["notes"]
    assert "broken.py, line 2" in unparsed
    assert unknown.endswith("ops.cc, line 2: neither side has aten::gone")

    assert main([*command, f"{tmp_path}/nothing"]) == 2
    assert "found no registration" in capsys.readouterr().err
