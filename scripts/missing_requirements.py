"""Prints the requirements of the build, the package and one extra that are not installed."""

import sys
from importlib import metadata
from pathlib import Path

import tomllib
from packaging.requirements import Requirement


def is_satisfied(requirement: Requirement) -> bool:
    if requirement.marker and not requirement.marker.evaluate():
        return True
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def main(extra: str) -> None:
    settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    for line in [
        *settings["build-system"]["requires"],
        *settings["project"]["dependencies"],
        *settings["project"]["optional-dependencies"][extra],
    ]:
        if not is_satisfied(Requirement(line)):
            print(line)


if __name__ == "__main__":
    main(sys.argv[1])
