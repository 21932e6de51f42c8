"""The cells of the compatibility matrix, and the Python environment of each."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import asdict, dataclass
from pathlib import Path

import tomllib

CHECKOUT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Cell:
    torch: str
    torchvision: str
    python: str
    transformers: str
    on_conda_forge: bool = True  # whose builds for the CPU are a tenth the size of PyPI's


# Oldest first.
CELLS = (
    Cell("2.6", "0.21", python="3.10", transformers="4.50"),
    Cell("2.8", "0.23", python="3.11", transformers="4.57"),
    Cell("2.10", "0.25", python="3.12", transformers="5.2"),
    Cell("2.13", "0.28", python="3.12", transformers="5.9"),
    Cell("2.16", "0.29", python="3.13", transformers="5.27", on_conda_forge=False),
)

_VERSIONS = """
import json, platform
from importlib.metadata import version
print(json.dumps([version("torch"), platform.python_version(), version("transformers")]))
"""


@dataclass(frozen=True)
class Environment:
    place: Path

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def python(self) -> Path:
        return self.place / "bin/python"

    def ask(self, program: str) -> str:
        return subprocess.check_output([self.python, "-I", "-c", program], text=True).strip()

    def versions(self) -> list[str]:
        """Those of torch, Python and transformers."""
        return [version.partition("+")[0] for version in json.loads(self.ask(_VERSIONS))]

    def install(self, *arguments: str | Path) -> None:
        _uv("pip", "install", "--python", self.python, *arguments)


def prepare(cell: Cell, folder: Path) -> Environment:
    """Creates the cell's environment in the folder, or completes the one that is there."""
    environment = Environment(folder / f"torch-{cell.torch}")
    # Each stamp is written last, so an interrupted step is done again.
    stamp = environment.place / "ferrule-base.json"
    wanted = json.dumps(asdict(cell) | {"transformers": None})
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Creating {environment.place}", flush=True)
        stamp.unlink(missing_ok=True)
        _create(cell, environment.place)
        stamp.write_text(wanted)

    stamp = environment.place / "ferrule-requirements.json"
    requirements = _requirements(cell)
    if not stamp.exists() or stamp.read_text() != json.dumps(requirements):
        environment.install(*requirements)
        stamp.write_text(json.dumps(requirements))
    return environment


def borrow_this_environment(folder: Path) -> Environment:
    """An environment with the packages of the running one, except for the checkout's Ferrule."""
    environment = Environment(folder / "borrowed")
    _uv("venv", "--clear", "--python", sys.executable, environment.place)
    packages = environment.ask("import sysconfig; print(sysconfig.get_path('purelib'))")
    # A folder named in a .pth file has its own .pth files ignored, so the checkout stays hidden.
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return environment


def _create(cell: Cell, place: Path) -> None:
    if place.exists():
        shutil.rmtree(place)
    if shutil.which("micromamba"):
        packages = [f"python={cell.python}", "libstdcxx"]  # one that also runs on glibc 2.28
        if cell.on_conda_forge:
            packages += [f"pytorch={cell.torch}.*=cpu*", f"torchvision={cell.torchvision}.*=cpu*"]
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, "--prefix", place, *packages], check=True)
        return
    print("micromamba is not on PATH, so torch comes from PyPI: about 5 GB", flush=True)
    try:
        _uv("venv", "--python", cell.python, place)
    except subprocess.CalledProcessError:
        print(f"Python {cell.python} cannot be had, so {place.name} gets this one", flush=True)
        _uv("venv", "--python", sys.executable, place)
    Environment(place).install("setuptools")  # Triton 3.2 imports it, and does not require it


def _requirements(cell: Cell) -> list[str]:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    return [
        *project["dependencies"],
        *project["optional-dependencies"]["test"],
        f"torch=={cell.torch}.*",
        f"torchvision=={cell.torchvision}.*",
        f"transformers=={cell.transformers}.*",
    ]


def _uv(*arguments: str | Path) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True, env=variables)
