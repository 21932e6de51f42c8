"""The options that `optimize` and the torch.compile backend share."""

from ferrule._errors import Error
from ferrule._target import Target

_CHOICES: dict[str, tuple[object, ...]] = {
    "fallback": (False, True),
    "freeze": (False, True),
    "target": (),
    "precision": (None, "bf16", "int8"),
    "tune": (False, True),
}


def check(**options: object) -> None:
    for name, value in options.items():
        if name not in _CHOICES:
            raise Error(f"unknown option {name!r}; the options are {', '.join(_CHOICES)}")
        if name == "tune":
            _check_budget(value)
        elif name == "target":
            Target.named(value)
        elif value not in _CHOICES[name]:
            choices = " or ".join(map(repr, _CHOICES[name]))
            raise Error(f"{name}={value!r} is not available in this version; use {choices}")


def _check_budget(value: object) -> None:
    if not (isinstance(value, int | float) and value >= 0):
        raise Error(f"tune={value!r} is not valid; use True, False or a number of seconds")
