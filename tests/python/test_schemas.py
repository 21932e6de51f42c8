"""The schema parser, C++ signatures and classification of changes, against the installed torch."""

import ast
import itertools
import re
from pathlib import Path

import pytest
import torch
import torchgen

from ferrule import _compat_schemas
from ferrule._ops import forms, schemas, snapshots
from ferrule._ops.schemas import BadInput

HEADER = Path(torch.__file__).parent / "include/ATen/RegistrationDeclarations.h"
YAML = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
# Some builds of torch come without headers.
DECLARATIONS = HEADER if HEADER.exists() else YAML


def sorted_sets(text):
    return re.sub(r"\w+(\|\w+)+", lambda match: "|".join(sorted(match[0].split("|"))), text)


def python_spelling(type_text):
    """A type as torch's Python objects print it, which shows neither sizes nor Sym."""
    if type_text.endswith("?"):
        return f"Optional[{python_spelling(type_text[:-1])}]"
    if match := re.fullmatch(r"(.*)\[\d*\]", type_text):
        return f"List[{python_spelling(match[1])}]"
    if match := re.fullmatch(r"(\w*)\((.*)\)", type_text):
        items = re.split(r", (?![^(]*\))", match[2])
        return f"{match[1] or 'Tuple'}[{', '.join(map(python_spelling, items))}]"
    return {"Scalar": "number", "SymInt": "int", "SymBool": "bool"}.get(type_text, type_text)


def our_fields(text):
    (name, overload, _, _), *rows = schemas.query("fields", text)
    return [(name, overload)] + [
        (
            role,
            name,
            python_spelling(type_text),
            int(size) if size else None,
            default and repr(ast.literal_eval(default)),
            bool(keyword_only),
            aliased and (bool(written), *(set(each.split("|")) - {""} for each in sets)),
        )
        for role, name, type_text, size, default, keyword_only, aliased, written, *sets in rows
    ]


def torch_fields(schema):
    return [(schema.name, schema.overload_name)] + [
        (
            role,
            each.name,
            str(each.real_type).replace("SymInt", "int").replace("SymBool", "bool"),
            each.N,
            repr(each.default_value) if each.has_default_value() else "",
            each.kwarg_only,
            (alias.is_write, alias.before_set, alias.after_set)
            if (alias := each.alias_info)
            else "",
        )
        for role, group in [("argument", schema.arguments), ("result", schema.returns)]
        for each in group
    ]


def assert_read_as_torch_does(text):
    theirs = torch._C.parse_schema(text)
    assert our_fields(text) == torch_fields(theirs), text
    assert schemas.read(text)[0] == sorted_sets(str(theirs))


def torch_parses(text):
    """It knows only the classes that are registered, and not all that it prints."""
    try:
        torch._C.parse_schema(text)
    except RuntimeError:
        return False
    return True


def test_every_registered_schema_is_read_as_torch_does():
    texts = _compat_schemas.registered_schemas()
    assert {"aten", "prim", "prims", "quantized"} <= {text.partition("::")[0] for text in texts}
    for text in texts:
        assert schemas.read(text)[0] == sorted_sets(text)
        if torch_parses(text):
            assert_read_as_torch_does(text)
    assert sum(map(torch_parses, texts)) > 0.99 * len(texts)


def test_every_declared_schema_is_read_as_torch_does():
    """These have what printing loses: `Mean`, `Dimname`, `1e-05`, `[1,1]`."""
    texts = re.findall(r"^- func: (.*)", YAML.read_text(), re.MULTILINE)
    assert len(texts) > 2000
    for text in texts:
        assert_read_as_torch_does(f"aten::{text}")


def test_every_schema_of_every_release_is_read_as_torch_does():
    texts = {each.schema for _, found in snapshots.each_release() for each in found.values()}
    for text in texts - set(_compat_schemas.registered_schemas()):
        assert schemas.read(text)[0] == text
        if torch_parses(text):
            assert_read_as_torch_does(text)


@pytest.mark.parametrize(
    "rest",
    [
        "(Tensor! x, Tensor!? y, Tensor[]! z) -> ()",
        "(Tensor(a|b -> *)[] x, Tensor(a)[](b!)? y, Tensor(a!)?[] z) -> Tensor(b|a)",
        "(int[2]? a=1, int[2] b=1, SymInt[2] c=1, int[3] d=[1,1], float[2] e=1, int[2] f=[]) -> ()",
        "(float? a=1, Scalar b=1e-05, float c=1e20, float d=-2.0, Scalar e=.5, float f=1e9) -> ()",
        "(ScalarType a=float, ScalarType? b=long, int c=Mean, Layout d=strided) -> ()",
        r"""(str a='"\'\\', str b="\n\t\001", str c="", str d="a, b) -> c") -> ()""",
        "(Dict(str, Tensor(a))(b) x, (int, Tensor)[] y, Future(t)? z) -> ((int, t))",
        "( Tensor  x ,*,bool[3] mask )->( Tensor a , Tensor ( a ) [ ] b )",
        "(Tensor x, ...) -> (int, ...)",
        "(int x=9223372036854775807, int y=-9223372036854775807) -> ...",
    ],
)
def test_rare_forms_are_read_as_torch_does(rest):
    assert_read_as_torch_does(f"test::f.g{rest}")
    printed = schemas.read(f"test::f.g{rest}")[0]
    assert schemas.read(printed)[0] == printed


def test_types_and_constants_of_a_later_torch_are_kept():
    text = "aten::f(Mesh? mesh=None, Rounding mode=nearest_even) -> Mesh"
    assert schemas.read(text)[0] == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected an operator's name but found the end at column 1"),
        ("f(Tensor) -> ()", 'expected an argument\'s name but found ") -> ()" at column 9'),
        ("f(Tensor x,) -> ()", "expected a type"),
        ("f(Tensor x)", "expected '->'"),
        ("f(Tensor x -> ()", "expected ')'"),
        ("f() -> () g", "expected the end"),
        ("f() -> ()\0", "expected the end"),
        ("f(..., int x) -> ()", "expected ')'"),
        ("f.default() -> ()", "cannot be named 'default'"),
        ("f(str x='a) -> ()", "not closed"),
        ("f(str x='\\", "unknown escape"),
        ("f(int x=99999999999999999999) -> ()", "out of range"),
        ("f(int x=[1]) -> ()", "expected a number"),
        ("f(int[1000000000] x=1) -> ()", "from 0 to 256"),
        ("f(int[2][] x) -> ()", "outermost list"),
        ("f(Dict(int) x) -> ()", "Dict takes 2 types"),
        ("f(Tensor é) -> ()", r"\303\251"),
        pytest.param("f(" + "(" * 60000, "nest more than 16", id="tuples"),
        pytest.param("f(int" + "?[]" * 20000, "nest more than 16", id="lists"),
        pytest.param("f(" + "int x, " * 2000, "more than 1024", id="arguments"),
        pytest.param("f(" + " " * 70000, "may have 65536 bytes", id="bytes"),
    ],
)
def test_bad_schemas_are_refused(text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        schemas.read(text)


@pytest.mark.skipif(not HEADER.exists(), reason="this torch has no headers")
def test_native_functions_yield_the_header_that_torch_generated():
    """Every schema, those of `autogen` included, and every C++ signature."""
    ours, theirs = (forms.read_file(str(path)).operators for path in (YAML, HEADER))
    assert len(ours) > 3000
    assert ours == theirs


P, G, C = "python", "saved_graphs", "cpp_kernels"
CHANGES = [
    ("(int a)", "(int a, int b=0)", [("argument_added", "b", C)]),
    ("(int a)", "(int a, int b)", [("argument_added", "b", P, G, C)]),
    ("(int a, int c=1)", "(int a, int b=0, int c=1)", [("argument_added", "b", P, G, C)]),
    ("(*, Tensor(a!) out)", "(int b=0, *, Tensor(a!) out)", [("argument_added", "b", C)]),
    ("(*, int c=1)", "(*, int b=0, int c=1)", [("argument_added", "b", C)]),
    ("(int a)", "(int a, *, int b)", [("argument_added", "b", P, G, C)]),
    ("(int a, int b=0)", "(int a)", [("argument_removed", "b", P, G, C)]),
    ("(int a, ...)", "(int a)", [("argument_removed", "...", P, G, C)]),
    ("(int a, int b)", "(int a, int c)", [("argument_renamed", "c", P, G)]),
    (
        "(int a, int b)",
        "(bool x, int a, SymInt c)",
        [
            ("argument_renamed", "c", P, G),
            ("int_to_symint", "c", C),
            ("argument_added", "x", P, G, C),
        ],
    ),
    ("(int a)", "(str b)", [("argument_removed", "a", P, G, C), ("argument_added", "b", P, G, C)]),
    ("(int a, int b)", "(int b, int a)", [("arguments_reordered", "", P, G, C)]),
    ("(*, int a, int b)", "(*, int b, int a)", [("arguments_reordered", "", C)]),
    ("(int[1] a)", "(int[1]? a)", [("made_optional", "a", C)]),
    ("(Tensor a)", "(Tensor? a=None)", [("made_optional", "a", C), ("default_added", "a")]),
    ("(float a=1)", "(float? a=1)", [("made_optional", "a", C)]),
    ("(int[2] a=1)", "(int[2]? a=1)", [("made_optional", "a", C)]),
    ("(int? a)", "(int a)", [("made_required", "a", P, G, C)]),
    ("(int a=0)", "(*, int a=0)", [("made_keyword_only", "a", P, G)]),
    ("(*, int a=0)", "(int a=0)", [("made_positional", "a")]),
    ("(int[2] a=1)", "(SymInt[2] a=[1, 1])", [("int_to_symint", "a", C)]),
    ("(int a)", "(SymInt? a)", [("made_optional", "a", C), ("int_to_symint", "a", C)]),
    ("(SymInt[]? a)", "(int[]? a)", [("symint_to_int", "a", G, C)]),
    ("(float a)", "(Scalar a)", [("type_changed", "a", C)]),
    ("(int a)", "(int[1] a)", [("type_changed", "a", C)]),
    ("(int[] a)", "(int[1] a)", [("type_changed", "a")]),
    ("(Tensor[] a)", "(Tensor?[] a)", [("type_changed", "a", C)]),
    ("(int[1] a)", "(int[] a)", [("type_changed", "a", P, G)]),
    ("(bool[2] a)", "(bool[3] a)", [("type_changed", "a", P, G, C)]),
    ("(Scalar a)", "(Tensor a)", [("type_changed", "a", P, G, C)]),
    ("(int a=0)", "(int a=1)", [("default_changed", "a", P, G)]),
    ("(Scalar a=1)", "(Scalar a=1.0)", [("default_changed", "a", P, G)]),
    ("(int a=0)", "(int a)", [("default_removed", "a", P, G)]),
    ("(Tensor a)", "(Tensor(a!) a)", [("aliasing_changed", "a", P, G, C)]),
    ("(Tensor[] a)", "(Tensor(a!)[] a)", [("aliasing_changed", "a", P, G)]),
    (
        "(Tensor a) -> Tensor",
        "(Tensor(a) a) -> Tensor(a)",
        [("aliasing_changed", "a", G), ("aliasing_changed", "", G)],
    ),
    (
        "(Tensor(a) a, Tensor(b) b) -> Tensor(a)",
        "(Tensor(a) a, Tensor(b) b) -> Tensor(b)",
        [("aliasing_changed", "a", G), ("aliasing_changed", "b", G), ("aliasing_changed", "", G)],
    ),
    ("() -> Tensor", "() -> (Tensor, Tensor)", [("result_changed", "", P, G, C)]),
    ("() -> Tensor", "() -> Tensor?", [("result_changed", "", P, G, C)]),
    ("() -> int", "() -> SymInt", [("result_changed", "", C)]),
    ("() -> (int a, int b)", "() -> (int a, int c)", [("result_renamed", "", P)]),
    ("() -> (int, int)", "() -> (int a, int b)", [("result_renamed", "")]),
    ("(Tensor(a!) a) -> Tensor(a!)", "(Tensor(z!) a) -> Tensor(z!)", []),
    ("(Tensor! a)", "(Tensor(a!) a)", []),
    ("(int a=Mean, float b=1e-5, Dimname c='x')", '(int a=1, float b=0.00001, str c="x")', []),
]


@pytest.mark.parametrize(("before", "after", "expected"), CHANGES)
def test_changes_are_classified(before, after, expected):
    texts = [f"aten::f{each}" + " -> ()" * (" -> " not in each) for each in (before, after)]
    found = [
        (change.kind, change.argument, *itertools.compress((P, G, C), change.breaks))
        for change in schemas.compare(*texts)
    ]
    assert found == expected


def test_the_verdict_on_kernels_follows_their_signatures():
    """Neighbouring overloads stand in for two versions of one operator."""
    texts = sorted(snapshots.schemas("2.6").values())
    differing = 0
    for pair in itertools.pairwise(text for text in texts if text.startswith("aten::")):
        if not schemas.same_cpp_types(*(schemas.read(text)[1] for text in pair)):
            differing += 1
            assert any(change.breaks.cpp_kernels for change in schemas.compare(*pair)), pair
    assert differing > 1000
