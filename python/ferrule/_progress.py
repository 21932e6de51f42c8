"""Shows that a long compile is alive, on a terminal only."""

import shutil
import sys
from types import TracebackType
from typing import Any

_DELAY_SECONDS = 2.0


class Progress:
    def __init__(self) -> None:
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        if sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm

            # tqdm shows nothing on a terminal that reports a size of 0.
            columns, rows = shutil.get_terminal_size()
            self._bar = tqdm(
                ncols=columns or 80,
                nrows=rows or 24,
                delay=_DELAY_SECONDS,
                leave=False,
                miniters=0,
                bar_format="ferrule: {desc} [{elapsed}]",
            )
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def traced(self) -> None:
        if self._bar is not None:
            self._show(f"capturing, {self._bar.n + 1} operators", 1)

    def compiled(self, done: int, total: int) -> None:
        if self._bar is not None:
            self._show(f"compiling, {done} of {total} kernels", 0)

    def tuned(self, done: int, total: int) -> None:
        if self._bar is not None:
            self._bar.bar_format = "ferrule: {desc} |{bar}| {n} of {total} candidates [{elapsed}]"
            self._bar.n, self._bar.total, self._bar.last_print_n = done, total, 0
            self._show("tuning", 0)

    def _show(self, text: str, steps: int) -> None:
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(steps)
