"""``python -m tests.conformance``: run the sweep and write the manual's coverage page."""

import dataclasses
import fnmatch
import json
import os
import shutil
from pathlib import Path

import click

from tests.conformance import expected, page, workers
from tests.conformance.judge import FAILURES, Verdict
from tests.conformance.suites import SUITES

_ROOT = Path(__file__).parents[2]
_STATUSES = ("xla", "aten", "excluded", "empty", *FAILURES)


def _load(state):
    """The last verdict of each entry. A line that an interrupted run left unfinished is skipped."""
    verdicts = {suite: {} for suite in SUITES}
    for line in state.read_text().splitlines() if state.exists() else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        suite, entry = record.pop("suite"), record.pop("entry")
        if suite in SUITES and entry in SUITES[suite].entries:
            verdicts[suite][entry] = Verdict(**record)
    return verdicts


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--entry", "-e", "patterns", multiple=True, help="Run these entries again (a glob).")
@click.option(
    "--retry",
    multiple=True,
    type=click.Choice([*_STATUSES, "failed"]),
    help="Also run again the entries that have this verdict.",
)
@click.option("--samples", type=click.IntRange(1), help="Fewer samples an entry, for a quick look.")
@click.option("--fresh", is_flag=True, help="Forget all earlier verdicts.")
@click.option("--report", is_flag=True, help="Run nothing; only write the page.")
@click.option("--jobs", "-j", type=click.IntRange(1), default=os.cpu_count() or 1)
@click.option("--device", default="cpu", help="Only the sweep on the CPU writes the page.")
def main(suites, patterns, retry, samples, fresh, report, jobs, device):
    """Run the entries of SUITES (default: all) that have no verdict yet."""
    state = _ROOT / ".conformance" / device / "verdicts-v1.jsonl"
    if fresh:
        shutil.rmtree(state.parent, ignore_errors=True)
    state.parent.mkdir(parents=True, exist_ok=True)
    verdicts, suites = _load(state), suites or list(SUITES)
    again = {*retry, *(FAILURES if "failed" in retry else ())}

    def is_due(suite, entry):
        if patterns:
            return any(fnmatch.fnmatchcase(entry, pattern) for pattern in patterns)
        last = verdicts[suite].get(entry)
        return not last or last.status in again or last.cap < (samples or SUITES[suite].cap)

    tasks = [(s, entry, samples) for s in suites for entry in SUITES[s].entries if is_due(s, entry)]
    if patterns and not tasks:
        raise click.UsageError(f"no entry matches {', '.join(patterns)}")
    with state.open("a", buffering=1) as log:
        for (suite, entry, _), verdict in workers.run([] if report else tasks, jobs, device):
            record = {"suite": suite, "entry": entry} | dataclasses.asdict(verdict)
            log.write(json.dumps(record) + "\n")
            if verdict.status != "empty":
                detail = verdict.detail or " ".join(verdict.fallbacks)
                click.echo(f"{suite} {entry}: {verdict.status} {detail}".rstrip())
    verdicts = _load(state)
    click.echo(page.summary(verdicts))
    if device == "cpu" and not patterns:
        (_ROOT / "docs" / "op-coverage.md").write_text(page.render(verdicts))
    surprises = [
        f"FAILED {suite} {entry}: {reason}"
        for suite in suites
        for entry, verdict in verdicts[suite].items()
        if (not patterns or is_due(suite, entry))
        and (reason := expected.surprise(suite, entry, verdict, device))
    ]
    click.echo("\n".join(surprises) or "No unexpected verdict.")
    raise SystemExit(int(bool(surprises)))


main(prog_name="python -m tests.conformance")
