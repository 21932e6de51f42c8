"""The operators of one torch, in whatever form they were read."""

from typing import NamedTuple

from ferrule._ops import schemas

# Where an operator is declared.
NATIVE = "native"  # in native_functions.yaml
LIBRARY = "library"  # with the dispatcher, through TORCH_LIBRARY or torch.library
SCRIPT = "script"  # in TorchScript's interpreter alone, so that it has no kernels
ORIGINS = (NATIVE, LIBRARY, SCRIPT)


class Operator(NamedTuple):
    # As torch prints it.
    schema: str
    origin: str
    # The C++ signature. May be left out where it follows from the schema.
    declared: str | None = None

    def cpp_signature(self) -> str | None:
        if self.origin == SCRIPT:
            return None
        return self.declared or schemas.read(self.schema)[1]


class Catalog(NamedTuple):
    # How reports name it.
    label: str
    operators: dict[str, Operator]
    # Whether its form can hold only native operators.
    native_only: bool = False
    # What a reader of a report should know about it.
    notes: tuple[str, ...] = ()

    def namespaces(self) -> set[str]:
        return set(map(namespace_of, self.operators))


def namespace_of(name: str) -> str:
    return name.partition("::")[0]


def qualified(text: str, namespace: str = "aten") -> str:
    """An operator's name or schema, with a namespace."""
    return text if "::" in schemas.name_of(text) else f"{namespace}::{text}"


def add(operators: dict[str, Operator], operator: Operator) -> None:
    name = schemas.name_of(operator.schema)
    if name in operators:
        raise schemas.BadInput(f"{name} is declared twice")
    operators[name] = operator
