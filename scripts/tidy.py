"""Runs clang-tidy on the given sources of the build, several at a time.

Two thirds of a source's time go to its headers, so the sources of a component are joined. If
anything is found there, or they do not compile together, each is checked alone. One finding can
hide this way: an unused using-declaration whose name a later source uses.

Usage: tidy.py PRECOMPILED_HEADER JOBS SOURCE...
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

BUILD = Path("build").resolve()
MOST_SOURCES = 16

# clang-format leaves the contents of namespaces unindented.
_DEFINED = re.compile(
    r"^(?:struct|class|enum class|enum) (\w+)|^(?!namespace)\w[^(={\n]*?[ *&](\w+) ?[(={\[]",
    re.MULTILINE,
)
# MLIR's generated headers have no guards, and an operator hides those of outer namespaces.
_UNJOINABLE = re.compile(r"\.inc>|^std::ostream& operator<<", re.MULTILINE)


@dataclass
class Batch:
    flags: list[str]
    component: tuple[str, ...] | None
    sources: list[Path] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def flags_by_source() -> dict[Path, list[str]]:
    """Without the output, and without GCC's precompiled header, which clang cannot read."""
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    unwanted = r" -include \S*cmake_pch\.hxx| -o .*"
    return {
        Path(entry["file"]): shlex.split(re.sub(unwanted, "", entry["command"]))[1:]
        for entry in commands
    }


def batches(sources: list[Path]) -> list[Batch]:
    """Sources that define the same name, each for itself, go in different batches."""
    known, found = flags_by_source(), []
    for source in sources:
        if source not in known:
            sys.exit(f"{source} is not part of the build. Run: cmake build")
        text = source.read_text()
        names = {kind or other for kind, other in _DEFINED.findall(text)}
        component = None if _UNJOINABLE.search(text) else source.relative_to(BUILD.parent).parts[:2]
        for batch in found:
            alike = component and (batch.component, batch.flags) == (component, known[source])
            if alike and len(batch.sources) < MOST_SOURCES and not batch.names & names:
                break
        else:
            found.append(batch := Batch(known[source], component))
        batch.sources.append(source)
        batch.names |= names
    return sorted(found, key=lambda batch: -len(batch.sources))


def findings(source: Path, flags: list[str]) -> str:
    command = ["clang-tidy-22", "--quiet", "--config-file=.clang-tidy", source, "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    return f"{result.stdout}{result.stderr}{source} failed\n" if result.returncode else ""


def check(batch: Batch, header: str) -> str:
    flags = [*batch.flags, "-Xclang", "-fno-validate-pch", "-include-pch", header]
    if len(batch.sources) > 1:
        folders = [f"-iquote{source.parent}" for source in batch.sources]
        with tempfile.NamedTemporaryFile("w", suffix=".cpp", dir=BUILD) as joined:
            # Some checks look only at the main file, so the texts are joined and not included.
            # After a macro changes, an #include no longer counts as a duplicate.
            separator = "\n#define FERRULE_NEXT_SOURCE\n#undef FERRULE_NEXT_SOURCE\n"
            joined.write(separator.join(source.read_text() for source in batch.sources))
            joined.flush()
            if not findings(Path(joined.name), [*flags, *folders]):
                return ""
        print(f"Checking one by one: {' '.join(source.name for source in batch.sources)}")
    return "".join(findings(source, flags) for source in batch.sources)


def main(header: str, jobs: str, *sources: str) -> int:
    work = batches([Path(source).resolve() for source in sources])
    with ThreadPoolExecutor(int(jobs)) as pool:
        report = "".join(pool.map(lambda batch: check(batch, header), work))
    print(report, end="")
    return int(bool(report))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
