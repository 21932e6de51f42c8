"""What tuning has found on this machine, for all models. It is one entry of the disk cache."""

import contextlib
import json
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ferrule import _cache, _native
from ferrule._tuning.knobs import Choices

Candidate = tuple[str, str, int]  # a site, a knob and a value
_KIND = "tuning"
# The oldest go first. This many keep the entry at a few megabytes.
_MOST_RECORDS = 10_000


class Records:
    """By site, the best values and those that were tried; by program, the two measured times."""

    def __init__(self, isa: str, threads: int) -> None:
        self._name = _cache.key(_processor(), isa, str(threads), _native.compiler_id())
        self._records = self._read()
        self._changed: set[str] = set()

    def best(self, sites: Iterable[str]) -> Choices:
        return {
            (site, knob): value for site in sites for knob, value in self._of(site)["best"].items()
        }

    def has_tried(self, site: str, knob: str, value: int) -> bool:
        return f"{knob}={value}" in self._of(site)["tried"]

    def note(self, site: str, knob: str, value: int, *, is_better: bool) -> None:
        record = self._of(site)
        best = record["best"] | {knob: value} if is_better else record["best"]
        self._set(site, {"best": best, "tried": [*record["tried"], f"{knob}={value}"]})

    def times(self, program: str) -> tuple[float, float] | None:
        """The seconds of a call, by default and tuned."""
        times = self._records.get(program, {}).get("times")
        return times and (times[0], times[1])

    def note_times(self, program: str, default: float, tuned: float) -> None:
        self._set(program, {"times": [default, tuned]})

    def save(self) -> None:
        """Keeps what other processes have saved meanwhile."""
        own = {key: self._records[key] for key in self._changed}
        others = {key: value for key, value in self._read().items() if key not in own}
        kept = dict([*others.items(), *own.items()][-_MOST_RECORDS:])
        text = json.dumps(kept)
        _cache.write(self._name, f"{_cache.key(text)}\n{text}".encode(), _KIND)

    def _of(self, site: str) -> dict[str, Any]:
        return self._records.get(site, {"best": {}, "tried": []})

    def _set(self, key: str, record: dict[str, Any]) -> None:
        self._records[key] = record
        self._changed.add(key)

    def _read(self) -> dict[str, dict[str, Any]]:
        """A damaged entry counts as empty."""
        data = (_cache.read(self._name, _KIND) or b"").decode(errors="replace")
        digest, _, text = data.partition("\n")
        return json.loads(text) if digest == _cache.key(text) else {}


def _processor() -> str:
    """A home folder may be shared by machines of several kinds."""
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        fields = "model name|cpu family|model|cache size|CPU implementer|CPU part"
        return "\n".join(re.findall(rf"^(?:{fields})\s*:.*", first, re.MULTILINE))
    return platform.machine()
