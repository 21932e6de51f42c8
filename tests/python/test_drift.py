"""A torch that Ferrule has never seen, made by altering the installed or the known schemas."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, via_backend, via_optimize

import ferrule
from ferrule import _compat, _drift, _rewrites
from ferrule._commands.main import main

aten = torch.ops.aten


def forget():
    for function in (_drift.of, _drift.added_arguments, _compat.parameters):
        function.cache_clear()


@pytest.fixture(autouse=True)
def fresh_conclusions():
    forget()
    yield
    forget()


def replaced(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


@pytest.fixture
def was(monkeypatch):
    """Makes Ferrule know only an altered schema of an operator. Returns that and the real one."""

    def alter(operator, old, new):
        real = _compat.schema_text(operator)
        known = replaced(real, old, new)
        monkeypatch.setitem(_drift._known(), real.partition("(")[0], [known])
        return known, real

    return alter


@pytest.fixture
def becomes(monkeypatch):
    """Makes torch report an altered schema for an operator."""
    texts, schema_text, parameters = {}, _compat.schema_text, _compat.parameters

    class Altered:
        def __init__(self, text):
            self._schema = torch._C.parse_schema(text)

    def alter(operator, old, new):
        texts[operator] = Altered(replaced(schema_text(operator), old, new))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compat, "schema_text", lambda x: schema_text(texts.get(x, x)))
        patch.setattr(_compat, "parameters", lambda x: parameters(texts.get(x, x)))
        yield alter


def test_the_installed_torch_is_a_known_one():
    assert _drift.survey()[0] == {}


def busy(x, w):
    y = F.conv2d(x, w, padding=1).relu()
    y[:, 0] += y.as_strided([2, 5, 5], [100, 5, 1], 25).clone()
    flat = F.layer_norm(y.flatten(1), [100])
    return flat.softmax(1).cumsum(1).sum(0), flat[flat > 0].sort().values, flat.expand(3, 2, 100)


def test_a_new_argument_of_every_operator_changes_nothing(becomes, captures):
    for name in _drift._known():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(aten, packet, None), overload or "default", None)
        text = _compat.schema_text(operator) if isinstance(operator, _compat.Operator) else ""
        if text and "()" not in text.partition(" -> ")[0] and "..." not in text:
            becomes(operator, ") -> ", f", {'' if '*,' in text else '*, '}bool novel=False) -> ")
    args = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3)
    assert_matches(ferrule.optimize(busy, args)(*args), busy(*args))
    assert 'schema aten.relu.default "aten::relu(Tensor self) -> Tensor"' in captures[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("int dim", "SymInt dim"),
        ("int dim", "int? dim"),
        ("int dim", "int dim=0"),
        ("int dim", "Scalar dim"),
        ("Tensor self", "Any self"),
        ("-> Tensor", "-> Tensor result"),
        ("dtype=None", "dtype=None, str order='forward'"),
    ],
)
def test_a_compatible_change_just_works(becomes, captures, old, new):
    becomes(aten.cumsum.default, old, new)
    x = torch.randn(3, 4)
    assert_matches(ferrule.optimize(lambda x: x.cumsum(1), (x,))(x), x.cumsum(1))
    assert "schema aten.cumsum.default" in captures[0]


def test_a_rule_gets_an_argument_that_has_gained_a_default(was, monkeypatch):
    was(aten.cat.default, "int dim=0", "int dim")
    was(aten.add.Tensor, "Scalar alpha=1", "Scalar alpha")
    seen, rewrite = {}, _rewrites.rewrite

    def watch(recorder, operator, args, kwargs):
        seen[operator] = args[1:], kwargs
        return rewrite(recorder, operator, args, kwargs)

    monkeypatch.setattr(_rewrites, "rewrite", watch)
    x = torch.randn(3, 4)
    fast = ferrule.optimize(lambda x: torch.cat([x, x], 0) + 2, (x,))
    assert_matches(fast(x), torch.cat([x, x]) + 2)
    assert seen[aten.cat.default] == ([0], {})
    assert seen[aten.add.Tensor] == ([2], {"alpha": 1})


def running(x):
    return x.sin().cumsum(1).exp()


@pytest.mark.parametrize("entry", [via_optimize, via_backend])
@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("int dim", "int axis", "argument axis was renamed to dim"),
        ("Tensor self, int dim", "int dim, Tensor self", "arguments were reordered"),
        ("int dim", "int dim, bool exclusive=False", "argument exclusive was removed"),
        (", int dim", "", "argument dim was added without a default"),
        ("int dim", "float dim", "argument dim changed its type"),
        ("dtype=None", "dtype=6", "argument dtype changed its default"),
        ("*, ", "", "argument dtype was made keyword-only"),
        ("Tensor self", "Tensor(a!) self", "argument self changed its aliasing"),
        ("-> Tensor", "-> (Tensor, Tensor)", "the number of results changed"),
        ("int dim", "int<64> dim", "in a way that Ferrule cannot read"),
    ],
)
def test_an_incompatible_change_refuses_that_operator_alone(was, entry, old, new, change):
    known, real = was(aten.cumsum.default, old, new)
    x = torch.randn(3, 4)
    with pytest.raises(Exception, match="1 operator cannot be compiled") as raised:
        entry(running, (x,))(x)
    row, before, after = str(raised.value).partition("aten.cumsum  ")[2].splitlines()[:3]
    assert "test_drift.py" in row and change in row
    assert (before, after) == (f"    was: {known}", f"    now: {real}")
    assert_matches(entry(lambda x: x.sin().exp(), (x,))(x), x.sin().exp())


def test_only_the_changed_operator_falls_back(was):
    was(aten.cumsum.default, "int dim", "int axis")
    x = torch.randn(3, 4)
    with pytest.warns(UserWarning, match="(?s)part of the graph.*1 operator.*was: aten::cumsum"):
        assert_matches(ferrule.optimize(running, (x,), fallback=True)(x), running(x))


def test_a_lowering_of_the_user_stands_in(was):
    was(aten.cumsum.default, "int dim", "int axis")
    ferrule.register_lowering(aten.cumsum.default)(lambda x, dim: x @ torch.ones(4, 4).triu())
    x = torch.randn(3, 4)
    assert_matches(ferrule.optimize(running, (x,))(x), running(x))


@pytest.mark.parametrize(
    ("old", "new", "unusual"),
    [
        (", *, ScalarType? dtype=None", "", lambda x: x.sum([0], dtype=torch.float64)),
        ("int[1]? dim", "int[1] dim", lambda x: aten.sum.dim_IntList(x, None)),
    ],
)
def test_only_calls_that_use_what_is_new_are_refused(was, old, new, unusual):
    was(aten.sum.dim_IntList, old, new)
    x = torch.randn(3, 4)
    assert_matches(ferrule.optimize(lambda x: x.sum([0]), (x,))(x), x.sum([0]))
    with pytest.raises(ferrule.UnsupportedError, match=r"(?s)aten.sum.dim_IntList.*was: .*now: "):
        ferrule.optimize(unusual, (x,))


@pytest.mark.parametrize(
    ("operator", "old", "new", "usual", "unusual"),
    [
        (aten.pow.Tensor_Scalar, "Scalar", "float", lambda x: x**2.0, lambda x: x**2),
        (aten.pow.Tensor_Scalar, "Scalar", "int", lambda x: x**2, lambda x: x**True),
        (
            aten.index.Tensor,
            "Tensor?[]",
            "Tensor[]",
            lambda x: x[torch.arange(2)],
            lambda x: x[:, torch.arange(2)],
        ),
    ],
)
def test_a_wider_type_works_for_the_values_of_the_old_one(was, operator, old, new, usual, unusual):
    was(operator, f", {old} ", f", {new} ")
    x = torch.randn(3, 4)
    assert_matches(ferrule.optimize(usual, (x,))(x), usual(x))
    with pytest.raises(ferrule.UnsupportedError, match=r"(?s)has a wider type.*was: .*now: "):
        ferrule.optimize(unusual, (x,))


def test_the_order_of_keywords_does_not_matter(was):
    was(aten.addmm.default, "Scalar beta=1, Scalar alpha=1", "Scalar alpha=1, Scalar beta=1")

    def scaled(x):
        return torch.addmm(x, x, x, beta=2, alpha=3)

    x = torch.randn(4, 4)
    assert_matches(ferrule.optimize(scaled, (x,))(x), scaled(x))


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        (aten.mul_.Tensor, lambda x: x.clone().mul_(x)),
        (aten.transpose.int, lambda x: x.transpose(0, 1) + 1),
        (aten.nonzero.default, lambda x: x.nonzero()),
        (aten.nonzero.default, lambda x: x[x > 0]),  # a rule of Ferrule's calls it
        (aten.view.default, lambda x: x.expand(3, 4) + 1),  # a rule records it
        (aten.matmul.default, lambda x: x.to_sparse_csr() @ x.T),
    ],
)
def test_no_rule_of_capture_sees_a_changed_operator(was, operator, function):
    was(operator, "(Tensor", "(bool first, Tensor")
    x = torch.randn(3, 4)
    with pytest.raises(ferrule.UnsupportedError, match=r"(?s)first was removed.*was: .*now: "):
        ferrule.optimize(function, (x,))
    with pytest.warns(UserWarning, match="whole graph"):
        assert_matches(ferrule.optimize(function, (x,), fallback=True)(x), function(x))


def test_an_unknown_overload_gets_no_sparse_rule(monkeypatch):
    from ferrule._sparse import dispatch

    monkeypatch.delitem(_drift._known(), "aten::sum")
    monkeypatch.setattr(dispatch, "_name", dispatch._name.__wrapped__)
    with pytest.raises(ferrule.UnsupportedError, match="not supported for sparse tensors"):
        ferrule.optimize(torch.sum, (torch.eye(3).to_sparse_csr(),))


def test_doctor_lists_what_has_drifted(was, capsys):
    was(aten.sum.dim_IntList, "int[1]? dim", "int[1] dim")
    assert main(["doctor", "--json"]) == 0
    [entry] = [x for x in json.loads(capsys.readouterr().out)["drift"] if x["effect"] != "removed"]
    assert (entry["operator"], entry["effect"]) == ("aten::sum.dim_IntList", "works")

    known, real = was(aten.cumsum.default, "int dim", "int axis")
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    change = "aten::cumsum (refused): argument axis was renamed to dim"
    assert f"{change}\n  was: {known}\n  now: {real}\n" in text
    assert "Problem: 1 operator cannot be compiled" in text
