"""Reports versions, the CPU, devices, the cache, and operators whose schemas have drifted."""

import argparse
import json
import os
import platform
from collections.abc import Callable, Iterator
from importlib import util
from pathlib import Path
from typing import Any

from ferrule import _cache, _native
from ferrule._commands.tables import printable_lines, size_text, table
from ferrule._commands.usage import FAILURE
from ferrule._errors import summary
from ferrule._ops import snapshots

SUMMARY = "check this installation"

# The start of each flag of /proc/cpuinfo that concerns arithmetic on vectors.
_FEATURES = ("avx", "amx", "fma", "f16c", "asimd", "sve", "bf16", "i8mm")
Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(options: argparse.Namespace) -> int:
    report = _examine()
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        print(printable_lines("\n\n".join(_paragraphs(report))))
    return FAILURE if report["problems"] else 0


def _examine() -> Report:
    """A part that fails is None, and adds to the problems."""
    problems: list[str] = []

    def attempt(subject: str, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as error:
            problems.append(f"{subject} failed with {summary(error)}")
            return None

    report: Report = {"versions": _versions(), "cpu": _cpu(), "devices": ["cpu"]}
    report.update(cache=attempt("reading the cache", _cache.status), compiles=False, drift=None)
    if not report["cpu"]["instruction_sets"]:
        problems.append("this CPU has none of AVX2, AVX-512 and NEON, and Ferrule needs one")
    if report["cache"] and report["cache"]["limit"] and not report["cache"]["writable"]:
        problems.append("the cache cannot be written; set FERRULE_CACHE_DIR to another folder")
    report["absent_targets"] = {}
    for api in ("opencl", "cuda"):
        report["devices"] += _gpus(api, report["absent_targets"])
    if util.find_spec("torch") is not None:
        report["compiles"] = bool(attempt("compiling a small model", _compile_something))
        report["drift"] = attempt("comparing the operators", _drifted)
    if refused := sum(item["effect"] == "refused" for item in report["drift"] or ()):
        problems.append(
            f"{refused} operator{'s' * (refused != 1)} cannot be compiled on this torch; "
            "upgrade Ferrule, install a supported torch, or pass fallback=True"
        )
    return {**report, "problems": problems}


def _versions() -> Report:
    from importlib import metadata  # slow to import, and every command imports this module

    def installed(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            # Nightly builds of torch bring Triton under other names, such as pytorch-triton.
            others = util.find_spec(package) and metadata.packages_distributions().get(package)
            return metadata.version(others[0]) if others else None

    return {
        **{name: installed(name) for name in ("ferrule", "torch", "transformers", "triton")},
        "python": platform.python_version(),
        "libc": " ".join(platform.libc_ver()).strip() or None,
    }


def _cpu() -> Report:
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError:
        lines = []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    return {
        "name": fields.get("model name", platform.machine()),
        "processors": len(os.sched_getaffinity(0)),
        "features": sorted(flag for flag in flags if flag.startswith(_FEATURES)),
        "instruction_sets": _native.instruction_sets(),
    }


def _gpus(api: str, absent: dict[str, str]) -> list[str]:
    """The label of each device. If there is none, `absent` gets the reason."""
    labels: list[str] = []
    try:
        while True:
            labels.append(_native.device(api, len(labels))[0])
    except _native.Error as error:
        if not labels:
            absent[api] = str(error)
    return labels


def _compile_something() -> bool:
    from unittest import mock

    import torch

    from ferrule._module import optimize

    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.ReLU()).eval()
    example = torch.randn(7, 24)
    with mock.patch.dict(os.environ, FERRULE_CACHE_BYTES="0"), torch.no_grad():
        torch.testing.assert_close(optimize(model, (example,))(example), model(example))
    return True


def _drifted() -> list[Report]:
    from ferrule import _drift

    def entry(name: str, effect: str, changes: list[str], old: str, new: str | None) -> Report:
        return {
            "operator": name,
            "effect": effect,
            "changes": changes,
            "known": old,
            "installed": new,
        }

    drifted, removed = _drift.survey()
    return [
        entry(
            name,
            "works" if drift.compatible else "refused",
            [change.description for change in drift.changes],
            drift.known,
            drift.installed,
        )
        for name, drift in drifted.items()
    ] + [entry(name, "removed", ["torch lacks it"], old, None) for name, old in removed.items()]


def _paragraphs(report: Report) -> Iterator[str]:
    releases, cpu, cache = snapshots.releases(), report["cpu"], report["cache"]
    versions = {name: value or "not installed" for name, value in report["versions"].items()}
    versions["torch"] += f" (Ferrule knows {releases[0]} to {releases[-1]})"
    yield table([[name, version] for name, version in versions.items()])
    rows = [
        ["CPU", f"{cpu['name']}, {cpu['processors']} available"],
        ["features", " ".join(cpu["features"])],
        ["instruction sets", ", ".join(cpu["instruction_sets"]) or "none"],
        *(["device", label] for label in report["devices"]),
        *(["no device", reason] for reason in report["absent_targets"].values()),
    ]
    if cache is not None:
        count = cache["programs"]
        used = f"{count} program{'s' * (count != 1)}, {size_text(cache['bytes'])}"
        state = f"{used} of {size_text(cache['limit'])}" if cache["limit"] else "turned off"
        rows.append(["cache", f"{cache['folder']}: {state}"])
    rows.append(["compiler", "works" if report["compiles"] else "did not run"])
    drifted = report["drift"]
    rows.append(["drifted operators", "not checked" if drifted is None else str(len(drifted))])
    yield table(rows)
    for item in drifted or ():
        heading = f"{item['operator']} ({item['effect']}): {'; '.join(item['changes'])}"
        yield f"{heading}\n  was: {item['known']}\n  now: {item['installed'] or 'absent'}"
    yield "\n".join(f"Problem: {text}" for text in report["problems"]) or "No problems found."
