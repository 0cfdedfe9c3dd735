"""Words that `explain` and the command line share."""

from collections.abc import Iterable

from dynaxla.diagnostics.report import Break, Executable, Fallback, Graph

NEVER_COMPILED = (
    "XLA never ran: no graph reached dynaxla. Is anything compiled with backend='dynaxla' and then "
    "called? torch.compile(model) compiles only calls of its result, so that model.generate(...) "
    "and other methods bypass it; use model.compile(backend='dynaxla') for those."
)
NEVER_RAN = "XLA never ran: the graphs that reached dynaxla hold nothing that it could run."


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
    if any(graph.segments for graph in graphs):
        return "XLA never ran: no segment was reached, or none could be compiled."
    return NEVER_RAN if graphs else NEVER_COMPILED


def of_fallback(fallback: Fallback) -> str:
    where = f", at {fallback.source}" if fallback.source else ""
    return f"{fallback.op} runs in ATen because {fallback.reason}{where}"


def of_break(found: Break) -> str:
    return f"graph break: {found.reason}" + (f", at {found.source}" if found.source else "")


def of_origin(executable: Executable) -> str:
    verb = "compiled" if executable.origin == "compiled" else "loaded from disk"
    return f"{verb} in {executable.seconds:.2f} s"
