"""A report as plain data, and as versioned JSON."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from dynaxla import bounded_json

FORMAT = "dynaxla-report"
VERSION = 3
"""Each field that an earlier version lacks has a default."""
MAX_MIB = 512


class UnreadableReport(Exception):
    """The message is one line that names the file and the cause."""


@dataclass(frozen=True)
class Guard:
    kind: str
    """tensor, shape or value; or else parameter, state or boilerplate."""
    text: str


@dataclass(frozen=True)
class Break:
    reason: str
    source: str


@dataclass
class Fallback:
    op: str
    reason: str
    source: str
    calls: int
    delegated: bool = False
    """It has a rule, but is faster in ATen."""


@dataclass
class Symbol:
    name: str
    origin: str
    sizes: list[str]
    """The sizes and buckets that have an executable."""
    exact_because: str


@dataclass
class Executable:
    sizes: str
    origin: str
    """compiled, or disk."""
    started: float
    seconds: float
    runs: int
    key: str
    miss: str
    cause: str
    remedy: str
    is_warm_up: bool = False


@dataclass
class Segment:
    name: str
    ops: int
    symbols: list[Symbol]
    executables: list[Executable]
    served_in_aten: int = 0
    served_by_larger_bucket: int = 0
    queued: int = 0
    """Executables that are still to come from the background."""


@dataclass
class Graph:
    """One guard set of one function."""

    id: str
    function: str
    file: str
    line: int
    options: str
    trigger: str
    remedy: str
    started: float
    seconds: float
    plan_cache: str
    calls: int
    guards: list[Guard]
    specialized_floats: list[str]
    breaks: list[Break]
    segments: list[Segment]
    fallbacks: list[Fallback]
    is_warm_up: bool = False

    @property
    def executables(self) -> list[Executable]:
        return [executable for segment in self.segments for executable in segment.executables]


@dataclass
class EagerModule:
    """A module that ran outside XLA, for about so long."""

    name: str
    source: str
    seconds: float


@dataclass
class Report:
    complete: bool
    """False if the process died, and this is what it had saved by then."""
    graphs: list[Graph]
    breaks: list[Break]
    failure: str = ""
    """If graphs were received but there is none above: the error of the last."""
    command: list[str] = field(default_factory=list)
    """The program. Its arguments may hold secrets, so only reports up to 0.2.0 have them."""
    started: float = 0.0
    exit_status: int = 0
    other_seconds: float = 0.0
    """Spent by Dynamo on frames that gave no graph."""
    seconds: float | None = None
    """That the whole program took."""
    eager_modules: list[EagerModule] = field(default_factory=list)
    to_paste: dict[str, str] = field(default_factory=dict)
    """What would spare compilations, by function. The one that spent the most comes first."""


def dumps(report: Report) -> bytes:
    return json.dumps({"format": FORMAT, "version": VERSION, **vars(report)}, default=vars).encode()


def load(path: Path) -> Report:
    try:
        document = bounded_json.read(path, FORMAT, MAX_MIB)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise UnreadableReport(f"{path} is not a report of `dynaxla run`")
        if (version := document.get("version")) not in range(1, VERSION + 1):
            shown = f"{path} has format {version!r:.20}"
            raise UnreadableReport(f"{shown}; this dynaxla reads up to {VERSION}")
        return msgspec.convert(document, Report)
    except FileNotFoundError:
        raise UnreadableReport(f"no report at {path}; `dynaxla run SCRIPT` makes one") from None
    except OSError as error:
        raise UnreadableReport(f"cannot read the report {path}: {error.strerror}") from None
    except msgspec.ValidationError as problem:
        raise UnreadableReport(f"the report {path} is damaged: {problem}") from None
    except ValueError as problem:
        raise UnreadableReport(f"cannot read the report {path}: it {problem}") from None
