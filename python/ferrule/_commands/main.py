"""Chooses a command, and turns its failures into messages and exit statuses."""

import argparse
import os
import sys
from collections.abc import Sequence

from ferrule._commands import bench, compile, doctor, inspect, ops, prefix, run
from ferrule._commands.tables import printable_lines
from ferrule._commands.usage import BAD_USAGE, FAILURE, UsageError
from ferrule._errors import Error, summary

# Each module has SUMMARY, add_arguments(parser) and main(options), which returns the exit status.
COMMANDS = {
    "compile": compile,
    "inspect": inspect,
    "run": run,
    "bench": bench,
    "ops": ops,
    "doctor": doctor,
    "prefix": prefix,
}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
        return status
    except UsageError as error:
        return _complain(str(error), BAD_USAGE)
    except KeyboardInterrupt:
        return _complain("interrupted", _INTERRUPTED)
    except BrokenPipeError:
        # Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILURE
    except MemoryError:
        return _complain("out of memory", FAILURE)
    except (Error, OSError) as error:
        return _complain(str(error), FAILURE)
    except Exception as error:
        if os.environ.get("FERRULE_TRACEBACK"):
            raise
        return _complain(f"{summary(error)}\nSet FERRULE_TRACEBACK=1 to see where.", FAILURE)


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["run"]:  # argparse would take some of its options for its own
        return run.main(argparse.Namespace(arguments=arguments[1:]))
    parser = argparse.ArgumentParser(prog="ferrule", description="Compiles and runs models.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    parsers = {}
    for name, command in COMMANDS.items():
        parsers[name] = commands.add_parser(name, help=command.SUMMARY, description=command.__doc__)
        command.add_arguments(parsers[name])
    try:
        if arguments[:1] == ["ops"]:  # its actions have parsers of their own
            options = parsers["ops"].parse_args(arguments[1:])
        elif arguments and arguments[0] in COMMANDS:  # only this way may options split the operands
            own = (
                compile.with_budgets(arguments[1:]) if arguments[0] == "compile" else arguments[1:]
            )
            options = parsers[arguments[0]].parse_intermixed_args(own)
        elif parser.parse_args(arguments).version:
            return _print_version()
        else:
            parser.error(f"choose a command: {', '.join(COMMANDS)}")
    except SystemExit as stop:
        return BAD_USAGE if stop.code else 0
    return int(COMMANDS[arguments[0]].main(options))


def _print_version() -> int:
    from importlib import metadata

    print(f"ferrule {metadata.version('ferrule')}")
    return 0


def _complain(message: str, status: int) -> int:
    print(f"ferrule: {printable_lines(message)}", file=sys.stderr)
    return status
