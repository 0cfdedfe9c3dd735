"""``dynaxla run``."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click

from dynaxla import files
from dynaxla.cache import folder
from dynaxla.cli.output import json_option, print_json, say, short_path
from dynaxla.diagnostics import report as reports
from dynaxla.diagnostics import text, timeline
from dynaxla.diagnostics.report import Report
from dynaxla.diagnostics.timings import Profile

_LINES_SHOWN = 5


def last_report() -> Path:
    return folder.location() / "dynaxla-last-run.json"


def _wait(command: list[str]) -> int:
    """The exit status, as a shell would give it."""
    with subprocess.Popen(command, close_fds=False) as child:

        def pass_on(number: int, _frame: object) -> None:
            """Outlive the child, to save its report. A terminal sends it Ctrl-C already."""
            if number != signal.SIGINT or not any(map(os.isatty, (0, 1, 2))):
                child.send_signal(number)

        before = {n: signal.signal(n, pass_on) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            status = child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _record(kind: str, command: list[str], profiled: bool) -> tuple[Report, Profile]:
    started, report = time.time(), Report(complete=False, graphs=[], breaks=[])
    with tempfile.TemporaryDirectory(prefix="dynaxla-") as scratch:
        path = Path(scratch, "report.json")
        profile, timings = Profile(), Path(scratch, "profile.json")
        outputs = str(path), str(timings) if profiled else ""
        status = _wait([sys.executable, "-P", "-m", "dynaxla.cli.child", *outputs, kind, *command])
        with contextlib.suppress(OSError, ValueError):
            profile = Profile.load(timings)
        with contextlib.suppress(reports.UnreadableReport):
            report = reports.load(path)
    report.command, report.started, report.exit_status = command[:1], started, status
    report.seconds = time.time() - started
    return report, profile


def _save(report: Report, profile: Profile, copy: Path | None, trace: Path | None) -> Iterator[str]:
    """Yields what went wrong: the program's exit status matters more than its report."""
    data = reports.dumps(report)
    try:
        last = last_report()
        last.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write_atomically(last, data)
    except OSError as error:
        yield f"the report could not be saved in the cache folder: {error}"
    for path in filter(None, (copy, trace)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.create_private(path) as file:
                file.write(data if path is copy else profile.chrome_trace())
        except OSError as error:
            yield f"{path} could not be saved: {error.strerror}"


def _check_replaceable(path: Path | None, option: str, marker: str) -> None:
    """`--report train.py data.csv`, which lacks the report's name, must not replace train.py."""
    if path and path.is_file() and path.stat().st_size:
        with open(path, "rb") as file:
            start = file.read(64)
        if not start.startswith(b"{") or f'"{marker}"'.encode() not in start:
            message = f"{short_path(str(path))!r} exists and is no {option[2:]}; name another file"
            raise click.BadParameter(message, param_hint=option)


def _some(lines: list[str]) -> list[str]:
    lines = [line.replace(os.getcwd() + os.sep, "") for line in dict.fromkeys(lines)]
    rest = len(lines) - _LINES_SHOWN
    return lines[:_LINES_SHOWN] + [f"and {rest} more like that"] * (rest > 0)


def _summary(report: Report) -> Iterator[str]:
    totals = timeline.totals(report)
    counts = [
        text.counted(totals["graphs"], "graph"),
        text.counted(totals["xla_compiles"], "XLA compilation"),
        text.counted(totals["disk_hits"], "disk hit"),
        text.counted(totals["executions"], "execution"),
    ]
    yield f"{', '.join(counts)}; {totals['compile_seconds']:.2f} s spent compiling"
    if not report.complete:
        yield "the program ended abruptly, so the report may lack its last events"
    elif totals["note"]:
        yield totals["note"]
    if note := text.of_stand_ins(s for graph in report.graphs for s in graph.segments):
        yield note
    yield from _some([text.of_fallback(f) for graph in report.graphs for f in graph.fallbacks])
    yield from _some([text.of_break(found) for found in report.breaks])
    for module in report.eager_modules if report.graphs else ():
        where = f"{module.name} ({short_path(module.source)})"
        advice = "compile it too, as dynaxla.optimize does"
        yield f"{where} ran in eager for about {module.seconds:.1f} s: {advice}"
    if totals["recompiles"]:
        yield f"{text.counted(totals['recompiles'], 'recompilation')}: see `dynaxla recompiles`"
    elif report.graphs:
        yield "no recompilations"


def _to_paste(report: Report) -> Iterator[str]:
    for function, words in list(report.to_paste.items())[:1]:
        how = "in place of compiling" if words.startswith("dynaxla.") else "add to torch.compile of"
        yield f"{how} {function}: {words}"


@click.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@click.option("-m", "as_module", is_flag=True, help="PROGRAM is a module, as with `python -m`.")
@click.option(
    "--report",
    "report_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also save the report in this file.",
)
@click.option("--profile", "profiled", is_flag=True, help="Also show the time by line and by op.")
@click.option(
    "--trace",
    "trace_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Profile, and save a Chrome trace in this file.",
)
@json_option
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    as_module: bool,
    report_path: Path | None,
    profiled: bool,
    trace_path: Path | None,
    as_json: bool,
    program: str,
    args: tuple[str, ...],
) -> None:
    """Run a Python program unchanged, and record what dynaxla compiles.

    Everything after PROGRAM is passed to it. The summary goes to stderr, the report is saved even
    if the program fails, and the exit status is the program's.

    \b
      dynaxla run train.py --epochs 2
      dynaxla run --report before.json -m package.module
    """
    if program.startswith("-"):
        raise click.NoSuchOption(program)
    if not as_module and not os.path.exists(program):
        raise click.BadParameter(f"{program!r} does not exist", param_hint="PROGRAM")
    _check_replaceable(report_path, "--report", reports.FORMAT)
    _check_replaceable(trace_path, "--trace", "traceEvents")
    profiled = profiled or trace_path is not None
    report, profile = _record("module" if as_module else "script", [program, *args], profiled)
    problems = list(_save(report, profile, report_path, trace_path))
    if as_json:
        timed = {name: getattr(profile, name) for name in ("seconds", "shares", "lines", "ops")}
        extra = {"problems": problems, "profile": timed} if profiled else {"problems": problems}
        print_json(timeline.totals(report) | extra, err=True)
    else:
        say(*(f"dynaxla: {line}" for line in [*_summary(report), *problems]), err=True)
        if profiled:
            say("", *profile.text_lines(), err=True)
        for line in _to_paste(report):
            say(f"dynaxla: {line}", err=True)
    sys.exit(report.exit_status)
