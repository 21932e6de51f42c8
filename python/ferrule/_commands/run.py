"""Runs a .ferrule file on .npy and safetensors files."""

import argparse

from ferrule._commands import runner
from ferrule._commands.usage import BAD_USAGE, FAILURE

SUMMARY = "run a .ferrule file on .npy and safetensors files"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="those of ferrule-run")


def main(options: argparse.Namespace) -> int:
    status = runner.start(options.arguments, capture=False).returncode
    return status if status in (0, BAD_USAGE) else FAILURE
