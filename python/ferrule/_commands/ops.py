"""Tells which of PyTorch's operators change between two versions, and whom that breaks."""

import argparse
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from ferrule._commands.usage import BAD_USAGE, UsageError
from ferrule._errors import Error, summary
from ferrule._ops.files import printable

if TYPE_CHECKING:
    from ferrule._ops.catalog import Catalog

SUMMARY = "compare the operators of two PyTorch versions"
BREAKING = 1
_WHOM = {"python": "python", "graphs": "saved_graphs", "cpp": "cpp_kernels"}
_SOURCE = (
    "a version such as 2.9, 'installed', a snapshot, a native_functions.yaml, "
    "a checkout of PyTorch or a RegistrationDeclarations.h"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    diff = actions.add_parser(
        "diff",
        help="list what changed from OLD to NEW",
        description=__doc__,
        epilog="The exit status is 1 if a change is breaking, 2 for bad input, and otherwise 0.",
    )
    diff.set_defaults(action=_diff)
    diff.add_argument("old", metavar="OLD", help=_SOURCE)
    diff.add_argument("new", metavar="NEW", help="the same")
    for option, metavar, meaning in [
        ("--only", "FILE", "only the operators that this file lists"),
        ("--scan", "DIR", "only the operators that the source in this folder registers"),
        ("--namespace", "NAME", "only the operators of this namespace"),
    ]:
        diff.add_argument(option, metavar=metavar, action="append", default=[], help=meaning)
    diff.add_argument(
        "--fail-on", choices=_WHOM, action="append", help="exit with 1 only if these break"
    )

    snapshot = actions.add_parser("snapshot", help="record the installed torch's operators")
    snapshot.set_defaults(action=_snapshot)
    snapshot.add_argument(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        default=[],
        help="also record the operators that this module registers",
    )

    history = actions.add_parser("history", help="count the changes in each shipped release")
    history.set_defaults(action=_history)

    for action in (diff, history):
        action.add_argument("--format", choices=("text", "markdown", "json"), default="text")
        action.add_argument(
            "--json", dest="format", action="store_const", const="json", help="--format json"
        )
    for action in (diff, snapshot, history):
        action.add_argument("-o", "--output", metavar="FILE", help="write here, not to stdout")


def main(options: argparse.Namespace) -> int:
    # Status 1 means a breaking change, so no failure may end in it.
    try:
        return int(options.action(options))
    except (Error, OSError) as error:
        raise UsageError(str(error)) from None
    except Exception as error:
        if os.environ.get("FERRULE_TRACEBACK"):
            traceback.print_exc()
            return BAD_USAGE
        raise UsageError(f"{summary(error)}\nSet FERRULE_TRACEBACK=1 to see where.") from None


def _diff(options: argparse.Namespace) -> int:
    from ferrule._ops import diff, reports, sources

    old, new = sources.load(options.old), sources.load(options.new)
    selected, warnings = _select(options, old, new)
    found = diff.diff(old, new, selected)
    if not found.compared:
        raise UsageError("\n".join(["there is no operator to compare", *warnings, *found.notes]))
    found.notes.extend(warnings)
    _write(reports.of_diff(found, options.format) + "\n", options.output)
    if options.output:
        for warning in warnings:
            print(f"ferrule: {printable(warning)}", file=sys.stderr)
    return BREAKING if found.count_breaking(_WHOM[w] for w in options.fail_on or _WHOM) else 0


def _select(
    options: argparse.Namespace, old: "Catalog", new: "Catalog"
) -> tuple[set[str] | None, list[str]]:
    from ferrule._ops import catalog, lists, selection

    if not (options.only or options.scan or options.namespace):
        return None, []
    names = old.operators.keys() | new.operators.keys()
    warnings: list[str] = []
    if options.only or options.scan:
        mentions = [mention for path in options.only for mention in lists.read(path)]
        for folder in options.scan:
            from ferrule._ops.scan import folders

            mentions += folders.scan(folder, warnings)
        names, unknown = selection.resolve(mentions, names)
        warnings += unknown
    if options.namespace:
        if absent := set(options.namespace) - old.namespaces() - new.namespaces():
            raise UsageError(f"neither side has the namespace {min(absent)!r}")
        names = {name for name in names if catalog.namespace_of(name) in options.namespace}
    return names, warnings


def _snapshot(options: argparse.Namespace) -> int:
    from ferrule._ops import installed, snapshot_file

    version, operators = installed.record(options.modules)
    _write(snapshot_file.dump(version, operators), options.output)
    if options.output:
        print(f"Recorded {len(operators)} operators of torch {version}", file=sys.stderr)
    return 0


def _history(options: argparse.Namespace) -> int:
    from ferrule._ops import history, reports

    _write(reports.of_history(history.steps(), options.format) + "\n", options.output)
    return 0


def _write(text: str, path: str | None) -> None:
    if path is None or path == "-":
        try:
            sys.stdout.write(text)
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has seen enough, and the status still holds
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
