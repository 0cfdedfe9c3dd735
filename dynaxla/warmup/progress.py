"""Show how far a warm-up is: as a bar on a terminal, and as lines in a log file."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich import progress
from rich.console import Console

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 5.0


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.TextColumn("dynaxla.warmup: {task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=self._console,
            refresh_per_second=2,
            redirect_stdout=False,
            transient=True,
        )
        self._task, self._said = self._bar.add_task(""), time.monotonic()

    def shown(self) -> contextlib.AbstractContextManager[object]:
        return self._bar if self._console.is_terminal else contextlib.nullcontext()

    def say(self, line: str) -> None:
        self._said = time.monotonic()
        self._console.print(f"dynaxla.warmup: {line}")

    def each(
        self, stage: str, items: Iterable[Item], label: Callable[[Item], str] | None = None
    ) -> Iterator[Item]:
        """With a `label`, a log gets a line for each item."""
        items = list(items)
        self._bar.reset(self._task, description=stage, total=len(items))
        for number, item in enumerate(items, 1):
            is_due = label or time.monotonic() - self._said > _SECONDS_BETWEEN_LINES
            if is_due and not self._console.is_terminal:
                self.say(
                    f"{stage} {number} of {len(items)}" + (f": {label(item)}" if label else "")
                )
            yield item
            self._bar.advance(self._task)
