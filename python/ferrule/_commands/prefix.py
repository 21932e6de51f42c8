"""Prints the folder with the C runtime's headers, libraries, and CMake and pkg-config files."""

import argparse
from pathlib import Path

from ferrule._errors import Error

SUMMARY = "print where the C runtime is installed"
PACKAGE = Path(__file__).parent.parent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(options: argparse.Namespace) -> int:
    if not (PACKAGE / "include" / "ferrule" / "runtime.h").exists():
        raise Error(
            "this checkout has no installed headers; run: cmake --install build --prefix PREFIX"
        )
    print(PACKAGE)
    return 0
