"""What a profile holds, and how it prints. The command line reads this without torch."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dynaxla.diagnostics import text

KINDS = {"xla": "XLA", "padding": "padding", "copies": "copies", "aten": "ATen", "python": "Python"}
_ROWS_SHOWN = 12


@dataclass
class Timing:
    """The time of one op at one line of the user's, or a sum of such."""

    op: str
    """In a sum by line, the op that took longest."""
    source: str
    """In a sum by op, the line where it took longest."""
    backward: bool
    in_aten: bool
    calls: int = 0
    """Of `op`."""
    seconds: float = 0.0
    eager_seconds: float = 0.0


def _summed(
    timings: Iterable[Timing], key: Callable[[Timing], Any], count: Callable[..., int]
) -> list[Timing]:
    sums: dict[Any, Timing] = {}
    for each in sorted(timings, key=lambda timing: -timing.seconds):
        total = sums.setdefault(
            key(each), Timing(each.op, each.source, each.backward, each.in_aten)
        )
        total.calls = count([total.calls, each.calls])
        total.seconds += each.seconds
        total.eager_seconds += each.eager_seconds
    return sorted(sums.values(), key=lambda timing: -timing.seconds)


def _table(rows: Sequence[Sequence[str]], numbers: int) -> Iterator[str]:
    """The first `numbers` columns are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        pairs = enumerate(zip(row, widths, strict=True))
        yield "  ".join(c.rjust(w) if i < numbers else c.ljust(w) for i, (c, w) in pairs).rstrip()


def _op_text(timing: Timing) -> str:
    return f"{timing.op} (in ATen)" if timing.in_aten else timing.op


def _line_text(timing: Timing) -> str:
    source = timing.source.removeprefix(os.getcwd() + os.sep) or "(no line recorded)"
    return f"backward of {source}" if timing.backward else source


@dataclass(repr=False)
class Profile:
    """Where the time went. Print it, or read its attributes."""

    timings: list[Timing] = field(default_factory=list)
    seconds_by_kind: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    compiled: bool = False
    """Something was compiled meanwhile. That time is left out."""
    trace_events: list[dict[str, Any]] = field(default_factory=list)
    result: Any = None

    @property
    def seconds(self) -> float:
        return sum(self.seconds_by_kind.values())

    @property
    def shares(self) -> dict[str, float]:
        return {kind: spent / (self.seconds or 1) for kind, spent in self.seconds_by_kind.items()}

    @property
    def ops(self) -> list[Timing]:
        return _summed(self.timings, lambda timing: (timing.op, timing.in_aten), sum)

    @property
    def lines(self) -> list[Timing]:
        return _summed(
            self.timings, lambda timing: (timing.source, timing.backward), lambda n: n[0] or n[1]
        )

    def chrome_trace(self) -> bytes:
        return json.dumps({"traceEvents": self.trace_events}).encode()

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Save a timeline for Perfetto or ``chrome://tracing``."""
        Path(path).write_bytes(self.chrome_trace())

    def _rows(
        self, timings: list[Timing], names: dict[str, Callable[[Timing], str]]
    ) -> Iterator[str]:
        rows = [["ms", "share", "eager ms", "calls", *names]]
        for each in timings[:_ROWS_SHOWN]:
            share = f"{each.seconds / (self.seconds or 1):.0%}"
            times = f"{1e3 * each.seconds:.3f}", share, f"{1e3 * each.eager_seconds:.3f}"
            rows.append([*times, str(each.calls), *(name(each) for name in names.values())])
        yield ""
        yield from _table(rows, numbers=4)
        if rest := timings[_ROWS_SHOWN:]:
            yield f"and {1e3 * sum(each.seconds for each in rest):.3f} ms in {len(rest)} more"

    def text_lines(self) -> Iterator[str]:
        if not self.timings:
            yield "Nothing was profiled: no graph that dynaxla compiled has run an op."
            return
        shares = ", ".join(f"{KINDS[kind]} {share:.0%}" for kind, share in self.shares.items())
        yield f"{1e3 * self.seconds:.3f} ms: {shares}"
        if self.compiled:
            yield "Compilation is left out, but a first run is slower than later ones."
        yield from self._rows(self.lines, {"slowest op": _op_text, "line": _line_text})
        yield from self._rows(self.ops, {"op": _op_text, "slowest at": _line_text})

    def __repr__(self) -> str:
        return "\n".join(map(text.printable, self.text_lines()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(vars(self) | {"result": None}, default=vars))

    @staticmethod
    def load(path: Path) -> "Profile":
        saved = json.loads(path.read_text())
        return Profile(**saved | {"timings": [Timing(**timing) for timing in saved["timings"]]})
