"""The native ferrule-run, which opens and runs files for the commands that need no torch."""

import json
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ferrule._commands.usage import BAD_USAGE, UsageError
from ferrule._errors import Error

PROGRAM = Path(__file__).parent.parent / "bin" / "ferrule-run"


def start(arguments: Sequence[str], *, capture: bool) -> subprocess.CompletedProcess[str]:
    if not PROGRAM.exists():
        raise Error(f"{PROGRAM} is missing; install Ferrule again, or run `make build`")
    done = subprocess.run(
        [PROGRAM, *arguments], capture_output=capture, encoding="utf-8", errors="replace"
    )
    if done.returncode < 0 and done.returncode != -signal.SIGPIPE:
        raise Error(f"ferrule-run was ended by a signal: {signal.strsignal(-done.returncode)}")
    return done


def output(arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Raises Error with the program's own message if it fails."""
    done = start(arguments, capture=True)
    if done.returncode != 0:
        kind = UsageError if done.returncode == BAD_USAGE else Error
        raise kind(done.stderr.strip().removeprefix("ferrule-run: "))
    return done


def describe(path: str) -> Any:
    """The file may be for any CPU. The checksums of its weights are not read."""
    return json.loads(output(["--json", "--", path]).stdout)
