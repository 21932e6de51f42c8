"""The names that have been released. Add to these lists, and never take from them."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import ferrule
from ferrule._commands.main import main

# A call in each of the released spellings must still bind, to the same defaults.
FUNCTIONS = {
    "accelerate": lambda model, *, fallback=False, target="cpu", precision=None, tune=False: None,
    "decelerate": lambda model: None,
    "enable_device": lambda: None,
    "explain": lambda model, args, kwargs=None, *, html=None, dump=None, precision=None, target="cpu": None,  # noqa: E501
    "kernel": lambda fn, args, kwargs=None: None,
    "load": lambda path, *, threads=None, weights=None, check_weights=True: None,
    "optimize": lambda model, args, kwargs=None, *, dynamic_shapes=None, fallback=False, target="cpu", precision=None, tune=False: None,  # noqa: E501
    "register_lowering": lambda op: None,
    "verify": lambda model, args, kwargs=None, *, precision=None, target="cpu": None,
    "write_weights": lambda path, weights: None,
    "Kernel.register": lambda self, name: None,
    "LoadedModel.reset": lambda self: None,
    "LoadedModel.seed": lambda self, seed: None,
    "Module.load_weights": lambda self, path, strict=True: None,
    "Module.tuning_results": lambda self: None,
    "Module.save": lambda self, path, *, instruction_sets=None: None,
}  # fmt: skip
OTHERS = """Error UnsupportedError Kernel.writes LoadedModel.state
    SparseArrays.layout SparseArrays.shape SparseArrays.arrays SparseArrays.coalesced
    Tuning.gain"""
OPTIONS = {
    "compile": "-o --output --isa --target --precision --tune",
    "inspect": "--json --weights --graph",
    "run": """-o --output --written --save-state --load-state -w --weights --trust-weights
        -t --threads --seed -r --repeat -d --describe --json --version""",
    "bench": "-s --shape -t --threads --seconds -w --weights --json",
    "ops diff": "--only --scan --namespace --fail-on --format --json -o --output",
    "ops snapshot": "-o --output --import",
    "doctor": "--json",
    "prefix": "--help",
}
C_FUNCTIONS = """abi_version message_free instruction_set tensor_free
    program_load program_free program_input_name program_input_is_written
    store_create store_free store_bind store_prepared_bytes
    instance_create instance_free instance_prepare instance_run
    model_open model_load model_free model_count model_info model_instruction_set
    model_description model_bind
    runner_create runner_free runner_run runner_state runner_reset runner_seed"""


def public(name):
    assert name.partition(".")[0] in ferrule.__all__
    return functools.reduce(getattr, name.split("."), ferrule)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_its_released_arguments(name):
    old, new = (inspect.signature(x).parameters for x in (FUNCTIONS[name], public(name)))
    for position, parameter in enumerate(old.values()):
        assert (new[parameter.name].kind, new[parameter.name].default) == (
            parameter.kind,
            parameter.default,
        )
        assert parameter.kind is parameter.KEYWORD_ONLY or [*new][position] == parameter.name
    assert all(new[added].default is not inspect.Parameter.empty for added in new.keys() - old)


def test_classes_keep_their_members():
    assert all(public(name) is not None for name in OTHERS.split())


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_takes_its_released_options(command, capfd):
    assert main([*command.split(), "--help"]) == 0
    assert set(OPTIONS[command].split()) <= set(re.findall(r"-[\w-]+", capfd.readouterr().out))


def test_the_header_declares_the_released_functions():
    header = (Path(__file__).parents[2] / "include/ferrule/runtime.h").read_text()
    assert set(C_FUNCTIONS.split()) <= set(re.findall(r"\bferrule_(\w+)\(", header))
