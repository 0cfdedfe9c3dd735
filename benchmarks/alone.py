"""Run part of a row in a new process, and the command that prints such rows."""

import json
import os
import tempfile
import time
import warnings
from pathlib import Path

import click
import torch
import transformers

from benchmarks.measure import process


def _prepare(caches: Path) -> None:
    caches.mkdir(parents=True, exist_ok=True, mode=0o700)
    os.environ["DYNAXLA_CACHE_DIR"] = str(caches / "dynaxla")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = str(caches)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)


def alone(caches: Path, function, *arguments):
    with process() as call:
        call(_prepare, caches)
        return call(function, *arguments)


def timed(function, *arguments, **keywords) -> float:
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def in_turns(contenders: dict, calls) -> dict[str, float]:
    """The seconds that each takes for all `calls`, which are dicts of keywords."""
    seconds = dict.fromkeys(contenders, 0.0)
    for keywords in calls:
        for name, contender in contenders.items():
            # Idle threads spin for a while, and would take cores from the next contender.
            time.sleep(0.02)
            seconds[name] += timed(contender, **keywords)
    return seconds


def command(*functions):
    """Each takes a scratch folder and `tiny`, and returns its figures."""
    rows = {row.__name__: row for row in functions}

    @click.command(context_settings={"help_option_names": ["-h", "--help"]})
    @click.argument("names", nargs=-1, type=click.Choice(rows))
    @click.option("--tiny", is_flag=True, help="Use tiny models, to check that the rows run.")
    def main(names, tiny):
        """Measure the rows called NAMES, or all. Each prints a line of JSON; times are seconds."""
        for name in names or rows:
            with tempfile.TemporaryDirectory(prefix="dynaxla-bench-") as scratch:
                click.echo(json.dumps({"row": name} | rows[name](Path(scratch), tiny)))

    return main
