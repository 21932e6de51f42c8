"""Runs the stages of the matrix, and remembers those that passed so that a run can be resumed."""

import hashlib
import json
import os
import shutil
import subprocess
import time
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from scripts.matrix.environments import CHECKOUT, Environment

# What the tests read of the checkout.
_SOURCES = ("benchmarks", "examples", "include", "tests", "pyproject.toml")

_PACKAGES = """
from importlib.metadata import distributions
print(sorted(f"{package.name} {package.version}" for package in distributions()))
"""


@dataclass
class Outcome:
    passed: int = 0
    skipped: int = 0
    failed: list[str] = field(default_factory=list)


class Stages:
    def __init__(self, wheel: Path, folder: Path, *, resume: bool) -> None:
        self._folder = folder
        self._resume = resume
        self._contents = _digest(_wheel_contents(wheel), _source_contents())

    def write_models(self, environment: Environment) -> Outcome:
        def write(place: Path) -> Outcome:
            status = _run(environment, place, ["tests/matrix/write_models.py", str(place)])
            return Outcome(failed=["tests/matrix/write_models.py"]) if status else Outcome(passed=1)

        return self._once(environment, "models", [], write)

    def test_wheel(self, environment: Environment, writers: Sequence[Environment]) -> Outcome:
        stored = os.pathsep.join(str(self._place(writer, "models")) for writer in writers)
        return self._once(
            environment,
            "wheel",
            [self._key(writer, [writer.name]) for writer in writers],
            lambda place: _pytest(environment, place, ["tests/matrix"], FERRULE_TEST_STORED=stored),
        )

    def test_python(self, environment: Environment, selection: list[str], jobs: int) -> Outcome:
        parallel = [f"--numprocesses={jobs}", "--dist=loadfile"] if jobs > 1 else []
        return self._once(
            environment,
            "subset" if selection else "suite",
            [*selection, os.environ.get("FERRULE_TEST_CHECKPOINTS", "")],
            lambda place: _pytest(environment, place, [*parallel, *selection]),
        )

    def _place(self, environment: Environment, stage: str) -> Path:
        return self._folder / environment.name / stage

    def _key(self, environment: Environment, inputs: list[str]) -> str:
        return _digest(self._contents, environment.ask(_PACKAGES), *inputs)

    def _once(
        self,
        environment: Environment,
        stage: str,
        inputs: list[str],
        work: Callable[[Path], Outcome],
    ) -> Outcome:
        place = self._place(environment, stage)
        record = place / f"passed-{self._key(environment, inputs)}.json"
        if self._resume and record.exists():
            outcome, note = Outcome(**json.loads(record.read_text())), "from an earlier run"
        else:
            shutil.rmtree(place, ignore_errors=True)
            place.mkdir(parents=True)
            print(f"{environment.name}, {stage}: writing to {place / 'log'}", flush=True)
            start = time.monotonic()
            outcome = work(place)
            note = f"in {time.monotonic() - start:.0f} s"
            if outcome.failed:
                lines = (place / "log").read_text(errors="replace").splitlines()
                print("\n".join(lines[-100:]))
            else:
                (place / "partial").write_text(json.dumps(asdict(outcome)))
                (place / "partial").rename(record)
        counts = f"{outcome.passed} passed, {outcome.skipped} skipped, {len(outcome.failed)} failed"
        print(f"{environment.name}, {stage}: {counts}, {note}", flush=True)
        return outcome


def _run(environment: Environment, place: Path, arguments: list[str], **variables: str) -> int:
    # PYTHONPATH could put the checkout ahead of the wheel. Without bytecode, each start is slow.
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
    # With a cache of its own, a checkpoint is compiled by the environment that reads it.
    variables |= {"FERRULE_CACHE_DIR": str(place / "cache"), "OMP_WAIT_POLICY": "passive"}
    with (place / "log").open("w") as log:
        return subprocess.call(
            [environment.python, *arguments],
            cwd=CHECKOUT,
            env=inherited | variables,
            stdout=log,
            stderr=subprocess.STDOUT,
        )


def _pytest(
    environment: Environment, place: Path, arguments: list[str], **variables: str
) -> Outcome:
    report = place / "report.xml"
    options = [
        f"--junitxml={report}",
        f"--override-ini=cache_dir={place / 'pytest'}",
        "--tb=short",
        "--continue-on-collection-errors",
    ]
    status = _run(environment, place, ["-m", "pytest", *options, *arguments], **variables)
    outcome = Outcome()
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        if case.find("failure") is not None or case.find("error") is not None:
            outcome.failed.append(f"{case.get('classname')}.{case.get('name')}")
        elif case.find("skipped") is not None:
            outcome.skipped += 1
        else:
            outcome.passed += 1
    if not outcome.failed and (status or not outcome.passed):
        outcome.failed.append(f"pytest, which passed {outcome.passed} and exited with {status}")
    return outcome


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _wheel_contents(wheel: Path) -> str:
    """The same for two builds of one source. METADATA holds the README, and RECORD its hash."""
    with zipfile.ZipFile(wheel) as archive:
        members = [(member.filename, member.CRC, member.file_size) for member in archive.filelist]
    return repr(sorted(m for m in members if not m[0].endswith(("/METADATA", "/RECORD"))))


def _source_contents() -> str:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *_SOURCES]
    names = subprocess.check_output(command, cwd=CHECKOUT, text=True).split("\0")
    files = [name for name in sorted(names) if (CHECKOUT / name).is_file()]
    return repr([(f, hashlib.sha256((CHECKOUT / f).read_bytes()).hexdigest()) for f in files])
