"""Describes a .ferrule file, for any CPU, without running any of it."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from ferrule._commands import runner
from ferrule._commands.tables import size_text, table
from ferrule._ops.files import printable

SUMMARY = "describe a .ferrule file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.ferrule")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument("--weights", action="store_true", help="list every weight")
    parser.add_argument("--graph", action="store_true", help="add the graph text of each variant")


def main(options: argparse.Namespace) -> int:
    description = runner.describe(options.model)
    if options.graph:
        _add_graphs(options.model, description)
    if options.json:
        print(json.dumps(description, indent=2))
    else:
        print("\n\n".join(_paragraphs(description, options.weights)))
    return 0


def type_text(tensor: Any) -> str:
    sizes = ", ".join("?" if size < 0 else str(size) for size in tensor["shape"])
    return f"{tensor['dtype']}[{sizes}]"


def _add_graphs(path: str, description: Any) -> None:
    with open(path, "rb") as file:
        for graph in (variant["graph"] for variant in description["variants"]):
            file.seek(graph["offset"])
            graph["text"] = file.read(graph["bytes"]).decode(errors="replace")


def _paragraphs(description: Any, every_weight: bool) -> Iterator[str]:
    variants = description["variants"]
    yield table(
        [
            ["format", f"{description['format']}, written by {description['producer']}"],
            ["instruction sets", ", ".join(description["instruction_sets"])],
            ["variants", str(len(variants))],
        ]
    )
    if ports := [
        [role, port["name"], type_text(port), "written" * (role == "input" and port["written"])]
        for role, key in [("input", "inputs"), ("output", "outputs"), ("state", "state")]
        for port in description[key]
    ]:
        yield table(ports)
    yield table([[name, size_text(count)] for name, count in _sizes(description)])
    stored = [*description["weights"], *description["state"]]
    if listed := [tensor for tensor in stored if every_weight or tensor["reserved"]]:
        yield table([["weight", "type", "strides", "offset", "bytes", ""], *map(_row, listed)])
    for number, variant in enumerate(variants, 1):
        if (text := variant["graph"].get("text")) is not None:
            yield "\n".join([f"# variant {number}", *map(printable, text.splitlines())])


def _sizes(description: Any) -> Iterator[tuple[str, int]]:
    variants, weights = description["variants"], description["weights"]
    code = [item for variant in variants for item in variant["code"]]
    parts = {
        "packed weights": description["packings"],
        "plain weights": [weight for weight in weights if not weight["reserved"]],
        "reserved for weights": [weight for weight in weights if weight["reserved"]],
        "state": description["state"],
        **{
            f"code for {isa}": [item for item in code if item["isa"] == isa]
            for isa in description["instruction_sets"]
        },
        "graphs": [variant["graph"] for variant in variants],
    }
    yield "file", description["bytes"]
    for name, sections in parts.items():
        if sections:
            yield f"  {name}", sum(section["bytes"] for section in sections)


def _row(tensor: Any) -> list[str]:
    status = "missing" if tensor["missing"] else "written"
    numbers = (str(tensor[key]) for key in ("strides", "offset", "bytes"))
    note = f"reserved, {status}" if tensor["reserved"] else ""
    return [" = ".join(tensor["names"]), type_text(tensor), *numbers, note]
