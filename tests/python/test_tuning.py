"""Tuning, on a made-up clock: which schedule is faster is the test's choice."""

import copy
import math

import pytest
import torch
from support import assert_matches, via_backend
from torch import nn

import ferrule
from ferrule import _native
from ferrule._tuning import knobs, trials


class Machine:
    """Programs run for real. `seconds(choices)` says how long each of their steps takes."""

    def __init__(self, monkeypatch):
        self.seconds = lambda choices: 1.0
        self.compiled = []
        self.corrupts = lambda choices: False
        self._choices = {}
        compile, program = _native.compile, _native.Program

        def noting_compile(graph, isa, *, choices="", **options):
            self.compiled.append(choices)
            if self.corrupts(choices):
                graph = graph.replace("aten.relu.", "aten.neg.")
            code = compile(graph, isa, choices=choices, **options)
            self._latest = choices
            return code

        def compare(own, old, new, seconds):
            steps = len(old.profile(own._fresh(), 1))
            runs = ([[self.seconds(self._choices[x])] * steps] * 5 for x in (old, new))
            return trials.Pairs(*runs)

        def noting_program(code, store):
            made = program(code, store)
            self._choices[made] = self._latest
            return made

        tuner = type("Native", (), {**vars(_native), "Program": noting_program})
        tuner.compile = noting_compile
        monkeypatch.setattr("ferrule._tuning.tuner._native", tuner)
        monkeypatch.setattr(trials.Trials, "compare", compare)


@pytest.fixture(autouse=True)
def empty_records(monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


X = torch.randn(20, 40)


def layer(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(40, 70), activation()).eval()


def likes_in_line(choices):
    return 0.5 if "\tin line\t1\n" in choices else 1.0


def chosen(fast):
    return "".join(fast._specializer.variants[0].choices.values())


def test_the_faster_schedule_is_kept_reported_copied_and_saved(machine, capsys, tmp_path):
    machine.seconds, model = likes_in_line, layer()
    fast = ferrule.optimize(model, (X,), tune=True)
    [result] = fast.tuning_results()
    assert (result.gain, result.is_complete, result.rejected) == (pytest.approx(2), True, 0)
    assert "tuning gained 2.00x" in capsys.readouterr().err
    assert [line.split("\t")[1:] for line in chosen(fast).splitlines()] == [["in line", "1"]]
    assert chosen(copy.deepcopy(fast)) == chosen(fast)
    fast.save(tmp_path / "tuned.ferrule")
    [code] = fast._specializer.variants[0].code.values()
    assert code in (tmp_path / "tuned.ferrule").read_bytes()
    assert code not in ferrule.optimize(model, (X,))._specializer.variants[0].code.values()
    assert_matches([fast(X), ferrule.load(tmp_path / "tuned.ferrule")(X)], [model(X)] * 2)


def test_records_serve_another_model_unless_it_would_be_slower(machine):
    machine.seconds = likes_in_line
    first = ferrule.optimize(layer(), (X,), tune=True)
    second = ferrule.optimize(layer(nn.Tanh), (X,), tune=True)
    assert second.tuning_results()[0].measured == 0 and chosen(second) == chosen(first)
    machine.seconds = lambda choices: 1 / likes_in_line(choices)
    third = ferrule.optimize(layer(nn.Sigmoid), (X,), tune=True)
    assert (chosen(third), third.tuning_results()[0].gain) == ("", 1)


def test_a_candidate_with_other_results_is_rejected(machine):
    machine.seconds, machine.corrupts = likes_in_line, lambda choices: likes_in_line(choices) < 1
    fast = ferrule.optimize(layer(), (X,), tune=True)
    assert (chosen(fast), fast.tuning_results()[0].rejected) == ("", 1)


def test_ctrl_c_keeps_the_finished_rounds(machine, monkeypatch, tmp_path):
    def interrupt(choices):
        if len(set(machine.compiled)) > 3:
            raise KeyboardInterrupt
        return 1.0

    machine.seconds = interrupt
    with pytest.raises(KeyboardInterrupt):
        ferrule.optimize(layer(), (X,), tune=True)
    machine.seconds = lambda choices: 1.0
    [resumed] = ferrule.optimize(layer(), (X,), tune=True).tuning_results()
    [record] = (tmp_path / "cache").glob("*.tuning")
    record.write_bytes(record.read_bytes()[:-9])
    [again] = ferrule.optimize(layer(), (X,), tune=True).tuning_results()
    assert resumed.measured == again.measured - 2


def test_a_budget_ends_the_search_and_tuning_leaves_state_alone():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(40))

        def forward(self, x):
            self.total += x.mul_(2).sum(0)
            return self.total + torch.rand(40)

    x, generator = X.clone(), torch.get_rng_state()
    fast = ferrule.optimize(Counting().eval(), (x,), tune=1e-6)
    [result] = fast.tuning_results()
    assert (result.measured, result.is_complete, result.gain) == (0, False, 1)
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), generator)
    assert not fast.total.any()


def test_sparse_kernels_are_tuned(machine):
    machine.seconds = lambda choices: 0.5 if "\ttile vectors\t" in choices else 1.0
    matrix, dense = torch.randn(30, 20).relu().to_sparse_csr(), torch.randn(20, 200)
    fast = ferrule.optimize(torch.matmul, (matrix, dense), tune=True)
    assert "tile vectors" in chosen(fast)
    assert_matches(fast(matrix, dense), matrix @ dense)


def test_the_backend_and_accelerate_tune_at_the_first_call(machine, capsys):
    model = layer()
    with torch.no_grad():
        expected = model(X)
        assert_matches(via_backend(model, tune=1e-6)(X), expected)
        assert_matches(ferrule.accelerate(model, tune=1e-6)(X), expected)
    assert capsys.readouterr().err.count("tuning gained") == 2


def test_what_cannot_be_measured_says_so(capsys):
    with pytest.warns(UserWarning, match="in PyTorch"):
        ferrule.optimize(lambda x: torch.linalg.svdvals(x + 1), (X,), fallback=True, tune=True)
    with torch.device("meta"):
        empty = layer()
    assert ferrule.optimize(empty, (X,), tune=True).tuning_results() == []
    messages = capsys.readouterr().err
    assert "part of it runs in PyTorch" in messages and "no values yet" in messages


def test_a_written_argument_may_be_expanded():
    x = torch.zeros(1, 40).expand(3, 40)
    fast = ferrule.optimize(lambda x: x.fill_(2) * 2, (x,), tune=1e-6)
    assert_matches(fast(x), torch.full((3, 40), 4.0))


@pytest.mark.parametrize("budget", [-1, math.nan, "yes", None])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ferrule.Error, match="use True, False or a number of seconds"):
        ferrule.optimize(torch.relu, (X,), tune=budget)


def test_noise_is_not_taken_for_a_gain():
    def pairs(*new):
        return trials.Pairs([[1.0]] * len(new), [[x] for x in new])

    assert pairs(0.9, 0.9, 0.9, 0.9, 3).is_faster()
    assert not pairs(0.5, 0.5, 0.5, 1.1, 1.1).is_faster()
    assert not pairs(*[0.995] * 5).is_faster()


def test_the_compiler_ignores_a_value_that_it_did_not_offer():
    text = ferrule.optimize(layer(), (X,))._specializer.variants[0].recipe.text
    isa = _native.instruction_sets()[0]
    wild = knobs.encode({(x.site, x.knob): -7 for x in knobs.offers(text, isa, {})})
    assert wild and _native.compile(text, isa, choices=wild) == _native.compile(text, isa)
    with pytest.raises(_native.InvalidInput, match="a site, a knob and a number"):
        _native.compile(text, isa, choices="depth 3\n")
