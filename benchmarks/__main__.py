"""The command behind ``make bench``."""

import json
import sys
import time
from pathlib import Path

import click

from benchmarks import chart, machine, ops, report
from benchmarks.measure import Settings, measure_row, process
from benchmarks.worker import BACKENDS
from benchmarks.workloads import WORKLOADS, select

_FORMAT = 1
_FILE = click.Path(dir_okay=False, path_type=Path)
_INDUCTOR_CACHE = Path(__file__).parent.parent / ".bench-cache"


def _read(paths: tuple[Path, ...]) -> dict:
    """Of two measurements of a row, the one in the later file counts."""
    rows, single_ops = {}, {}
    for path in paths:
        try:
            results = json.loads(path.read_text())
            if results["format"] != _FORMAT:
                raise ValueError(f"its format is {results['format']}, not {_FORMAT}")
            rows |= {row["name"]: row for row in results["rows"]}
            single_ops |= {(op["group"], op["name"]): op for op in results.get("ops", [])}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise click.ClickException(f"cannot read results from {path}: {error}") from error
    return results | {"rows": list(rows.values()), "ops": list(single_ops.values())}


def _write(path: Path | None, text: str) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", nargs=-1)
@click.option("--list", "list_rows", is_flag=True, help="Show the rows and groups.")
@click.option("-b", "--backend", multiple=True, type=click.Choice(BACKENDS), help="Only these.")
@click.option("--tuned", is_flag=True, help="Add Inductor with freezing and max-autotune.")
@click.option("--peers", is_flag=True, help="Add ONNX Runtime, OpenVINO and llama.cpp.")
@click.option("--against", type=click.Path(True, False, path_type=Path), help="Add this checkout.")
@click.option("--op", "op_names", multiple=True, help="Of single ops, only those named like this.")
@click.option("--seconds", default=5.0, show_default=True, help="Time a row for this long.")
@click.option("--quick", is_flag=True, help="Keep Inductor's cache, and skip the warm starts.")
@click.option("--json", "json_path", type=_FILE, help="Write the results here after every row.")
@click.option("--chart", "chart_path", type=_FILE, help="Write an SVG chart here.")
@click.option("--show", multiple=True, type=_FILE, help="Measure nothing; report these results.")
def main(
    names,
    list_rows,
    backend,
    tuned,
    peers,
    against,
    op_names,
    seconds,
    quick,
    json_path,
    chart_path,
    show,
):
    """Measure the rows or groups called NAMES; without any, all but those on request."""
    if list_rows:
        for name, row in WORKLOADS.items():
            click.echo(f"{row.group:13}{name:23}{row.title}{' (on request)' * row.on_request}")
        click.echo(f"{' and '.join(ops.GROUPS)}: single ops against eager (on request)")
        return
    if against and not (against / "dynaxla" / "__init__.py").exists():
        raise click.UsageError(f"{against} is not a checkout of dynaxla")
    row_names = [name for name in names if name not in ops.GROUPS]
    try:
        rows = [] if show or (names and not row_names) else select(row_names)
    except LookupError as error:
        raise click.UsageError(str(error)) from None
    started = time.monotonic()

    def progress(message: str) -> None:
        minutes, rest = divmod(int(time.monotonic() - started), 60)
        position = f"{len(results['rows']) + 1}/{len(rows)}"
        click.echo(f"[{minutes:2}:{rest:02} row {position}] {message}", err=True)

    if show:
        results = _read(show)
    else:
        with process() as call:
            results = {"format": _FORMAT, "machine": call(machine.describe), "rows": []}
    _write(json_path, json.dumps(results, indent=1))
    cache = _INDUCTOR_CACHE if quick else None
    settings = Settings(backend, tuned, seconds, not quick, cache, peers, against, progress)
    for name in rows:
        row = measure_row(name, settings)
        for line in (report.one_line(row), *report.failures(row)):
            progress(line)
        results["rows"].append(row)
        _write(json_path, json.dumps(results, indent=1))
    for group in (name for name in names if name in ops.GROUPS):
        results["ops"] = results.get("ops", []) + ops.measure(group, op_names, progress)
        _write(json_path, json.dumps(results, indent=1))
    _write(chart_path, chart.draw(results))
    click.echo(report.render(results))
    sys.exit(any(report.failures(row) for row in results["rows"]))


if __name__ == "__main__":
    main()
