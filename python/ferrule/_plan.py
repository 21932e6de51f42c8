"""Reads the plan that the compiler dumps: its kernels, and the lines and buffers of each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_LABEL = re.compile(r"(\S+ \w+\[.*?\](?: from \[.*?\])?) ?(.*)")


class Use(NamedTuple):
    buffer: str
    size: int  # in bytes
    space: str  # "input", "output" or ""
    position: int  # among the inputs and weights, or among the outputs


@dataclass
class Kernel:
    name: str
    main_source: str
    sources: list[str] = field(default_factory=list)
    reads: list[Use] = field(default_factory=list)
    writes: list[Use] = field(default_factory=list)


class Plan(NamedTuple):
    kernels: list[Kernel]  # those that a call runs, in order
    arena_bytes: int


def read_plan(folder: Path) -> Plan:
    (path,) = folder.glob("*-plan.txt")
    kernels: list[Kernel] = []
    kernel, arena_bytes = Kernel("", ""), 0
    for line in path.read_text(encoding="utf-8").split("\n"):
        word, _, rest = line.strip().partition(" ")
        if word == "arena":
            arena_bytes = int(rest)
        elif word in ("prepare", "kernel"):
            label = _LABEL.fullmatch(rest)
            kernel = Kernel(label[1], label[2]) if label else Kernel(rest, "")
            if word == "kernel":
                kernels.append(kernel)
        elif word == "source":
            kernel.sources.append(rest)
        elif word in ("reads", "writes"):
            (kernel.reads if word == "reads" else kernel.writes).append(_use(*rest.split()))
    return Plan(kernels, arena_bytes)


def _use(buffer: str, size: str, space: str = "", position: str = "0") -> Use:
    return Use(buffer, int(size), space, int(position))
