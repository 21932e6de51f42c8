"""Compiles a program of torch.export to a .ferrule file.

Loading a .pt2 can run code from it, as loading a pickle can, so compile only files that you trust.
"""

import argparse
import contextlib
import importlib.util
import os

from ferrule._commands.usage import UsageError
from ferrule._errors import Error, UnsupportedError, describe

SUMMARY = "compile a .pt2 file of torch.export to a .ferrule file"
_INSTRUCTION_SETS = ("avx2", "avx512", "neon")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.pt2")
    parser.add_argument("-o", "--output", metavar="PATH", help="by default, MODEL.ferrule")
    parser.add_argument(
        "--isa",
        metavar="NAME[,NAME]",
        type=_instruction_sets,
        action="extend",
        help=f"of {', '.join(_INSTRUCTION_SETS)}; by default, all of this architecture",
    )
    parser.add_argument(
        "--target",
        default="cpu",
        help="cpu, opencl or cuda, or one device such as opencl:1; beside a GPU's code, the file "
        "holds the CPU's only with --isa",
    )
    parser.add_argument(
        "--precision",
        choices=("bf16", "int8"),
        help="of the products with weights; by default, the model's own",
    )
    parser.add_argument(
        "--tune",
        metavar="SECONDS",
        nargs="?",
        type=_seconds,
        const=True,
        default=False,
        help="measure other schedules on this machine and keep the fastest, within this budget",
    )


def with_budgets(arguments: list[str]) -> list[str]:
    """In `--tune model.pt2`, argparse would take the file for the budget."""
    return [
        "--tune=inf"
        if own == "--tune" and (after.endswith(".pt2") or os.path.isfile(after))
        else own
        for own, after in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def main(options: argparse.Namespace) -> int:
    source = options.model
    output = os.path.splitext(source)[0] + ".ferrule" if options.output is None else options.output
    _check_paths(source, output)
    if importlib.util.find_spec("torch") is None:
        raise Error("compiling needs PyTorch, which is not installed")
    from ferrule._commands import exported
    from ferrule._module import optimize

    program = exported.load(source, runs_example=bool(options.tune))
    try:
        fast = optimize(
            program,
            *program.example_inputs,
            target=options.target,
            precision=options.precision,
            tune=options.tune,
        )
    except UnsupportedError as error:  # its advice is about arguments of `optimize`
        raise Error(f"{source}: {describe(error._causes)}") from None
    fast.save(output, instruction_sets=options.isa and list(dict.fromkeys(options.isa)))
    return 0


def _instruction_sets(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in _INSTRUCTION_SETS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {_INSTRUCTION_SETS}")
    return names


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _check_paths(source: str, output: str) -> None:
    """Before the compile, which may be long."""
    if not os.path.isfile(source):
        raise Error(f"{source} {'is not a file' if os.path.exists(source) else 'does not exist'}")
    if not output:
        raise UsageError("the output's path is empty")
    if os.path.exists(output) and os.path.samefile(source, output):
        raise UsageError(f"the output would replace {source}; choose another with -o")
    if os.path.isdir(output):
        raise Error(f"{output} is a folder; name a file in it")
    if not os.path.isdir(folder := os.path.dirname(output) or "."):
        raise Error(f"cannot write {output}: the folder {folder} does not exist")
