"""Words that `explain` and the command line share."""

from collections.abc import Iterable

from dynaxla.diagnostics.report import Break, Executable, Fallback, Graph, Segment

NEVER_COMPILED = (
    "XLA never ran: no graph reached dynaxla. Is anything compiled with backend='dynaxla' and then "
    "called? torch.compile(model) compiles only calls of its result, so that model.generate(...) "
    "and other methods bypass it; use model.compile(backend='dynaxla') for those."
)
NEVER_RAN = "XLA never ran: the graphs that reached dynaxla hold nothing that it could run."
_SIZES_SHOWN = 4


def printable(text: object) -> str:
    """Names and lines come from user code, and must not reach a terminal as control codes."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def why_xla_never_ran(graphs: Iterable[Graph], failure: str = "") -> str:
    """Empty if it did run."""
    if failure:
        return f"XLA never ran: a graph reached dynaxla, and failed with {failure}"
    graphs = list(graphs)
    if any(executable.runs for graph in graphs for executable in graph.executables):
        return ""
    if any(segment.served_in_aten for graph in graphs for segment in graph.segments):
        return "XLA has not run yet: ATen served the calls while XLA compiled in the background."
    if any(graph.segments for graph in graphs):
        return "XLA never ran: no segment was reached, or none could be compiled."
    return NEVER_RAN if graphs else NEVER_COMPILED


def of_sizes(facts: Iterable[tuple[str, str]]) -> str:
    """Each fact is said once, however many axes it holds for: a cache has dozens."""
    origins: dict[str, list[str]] = {}
    for origin, fact in facts:
        origins.setdefault(fact, []).append(origin)
    parts = []
    for fact, own in origins.items():
        named = " and ".join(own) if len(own) <= 2 else f"{min(own)} and {len(own) - 1} more"
        parts.append(f"{named}: {fact}")
    rest = len(parts) - _SIZES_SHOWN
    return "; ".join(parts[:_SIZES_SHOWN] + [f"and {rest} more"] * (rest > 0))


def of_stand_ins(segments: Iterable[Segment]) -> str:
    """How calls were served during background compilation; empty if none had to be."""
    segments = list(segments)
    in_aten = sum(segment.served_in_aten for segment in segments)
    larger = sum(segment.served_by_larger_bucket for segment in segments)
    queued = sum(segment.queued for segment in segments)
    if not (in_aten or larger):
        return ""
    if not in_aten:
        return f"{counted(larger, 'call')} ran on a larger bucket, and so waited for no tighter one"
    return (
        f"while XLA compiled in the background, {counted(in_aten, 'call')} ran in ATen "
        f"and {larger} on a larger bucket" + f"; {queued} still compiling" * bool(queued)
    )


def of_fallback(fallback: Fallback) -> str:
    where = f", at {fallback.source}" if fallback.source else ""
    verb = "is delegated to" if fallback.delegated else "runs in"
    return f"{fallback.op} {verb} ATen because {fallback.reason}{where}"


def of_break(found: Break) -> str:
    return f"graph break: {found.reason}" + (f", at {found.source}" if found.source else "")


def of_origin(executable: Executable) -> str:
    verb = "compiled" if executable.origin == "compiled" else "loaded from disk"
    return f"{verb} in {executable.seconds:.2f} s"
