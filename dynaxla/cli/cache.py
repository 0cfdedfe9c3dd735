"""``dynaxla cache``."""

import re
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click

from dynaxla import options
from dynaxla.cache import archive, folder
from dynaxla.cache.entry import Damaged, Header
from dynaxla.cache.store import File, Store
from dynaxla.cli.output import (
    Failure,
    age_text,
    heading,
    json_option,
    print_json,
    say,
    size_text,
    table,
)
from dynaxla.diagnostics.text import counted
from dynaxla.files import Untrusted

_KEY_SHOWN = 12
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}


def _duration(text: str) -> float:
    if found := re.fullmatch(r"(\d*\.?\d+)\s*([a-z]+?)s?", text.strip().lower()):
        for unit, seconds in _SECONDS.items():
            if unit.startswith(found[2]) and not found[0].endswith("ms"):
                return float(found[1]) * seconds
    raise ValueError("expected a time such as 12h or 30d")


def _size(text: str) -> int:
    try:
        return options.parse_bytes(text)
    except ValueError as expected:
        raise ValueError(f"expected {expected}") from None


def _store() -> Store:
    return Store(folder.location())


def _total(files: list[File]) -> str:
    return f"{counted(len(files), 'entry', 'entries')}, {size_text(sum(f.size for f in files))}"


def _facts(file: File, header: Header | None) -> dict[str, Any]:
    return {
        "key": file.key,
        "name": header and header.name,
        "shapes": header and header.shapes,
        "size": file.size,
        "created": header and header.created,
        "last_used": file.last_used,
    }


def _print_removed(files: list[File], as_json: bool) -> None:
    if as_json:
        print_json({"removed": len(files), "bytes": sum(file.size for file in files)})
    else:
        say(f"removed {_total(files)}")


@click.group()
def cache() -> None:
    """Inspect, tidy and move the disk cache of executables.

    It lives in DYNAXLA_CACHE_DIR, or else in your user cache folder.
    """
    # With a mistyped folder, `clear` would empty another cache than the user meant.
    for sentence in options.mistyped_variables():
        say(sentence, err=True)


@cache.command()
@click.argument("name", default="", metavar="[NAME]")
@click.option("-n", "--limit", type=click.IntRange(min=1), help="Show only this many.")
@json_option
def ls(name: str, limit: int | None, as_json: bool) -> None:
    """List entries, most recently used first; with NAME, of matching functions only."""
    store, now = _store(), time.time()
    found = [(file, store.peek(file.key)) for file in store.files()[: None if name else limit]]
    if name:
        found = [pair for pair in found if pair[1] and name in pair[1].name][:limit]
    if as_json:
        print_json([_facts(file, header) for file, header in found])
        return
    rows = [
        [
            file.key[:_KEY_SHOWN],
            header.name if header else "(damaged)",
            size_text(file.size),
            age_text(now - header.created) if header else "",
            f"{age_text(now - file.last_used)} ago",
            header.shapes if header else "",
        ]
        for file, header in found
    ]
    if rows:
        table(["key", "function", "size", "age", "last use", "shapes"], rows)
    say(f"{_total([file for file, _ in found])} in {store.root}")


def _find(store: Store, wanted: str) -> File:
    files = store.files()
    matches = [file for file in files if file.key.startswith(wanted)] or [
        file
        for file in files
        if (header := store.peek(file.key)) and wanted in (header.name, header.name.split("/")[0])
    ]
    if len(matches) != 1:
        count = counted(len(matches), "entry", "entries")
        raise Failure(f"{count} for {wanted!r}; `dynaxla cache ls` lists the keys")
    return matches[0]


@cache.command()
@click.argument("key")
@click.option("--stablehlo", "only_module", is_flag=True, help="Print the StableHLO alone.")
@json_option
def show(key: str, only_module: bool, as_json: bool) -> None:
    """Show the parts of an entry's key, and its StableHLO.

    KEY is the start of a key, or the name of a function that has one entry.
    """
    store = _store()
    file = _find(store, key)
    try:
        entry = store.read(file.key)
    except Damaged as damage:
        raise Failure(f"entry {file.key[:_KEY_SHOWN]} is damaged: {damage}") from None
    header = entry.header
    if as_json:
        print_json(_facts(file, header) | vars(header) | {"stablehlo": entry.stablehlo})
        return
    if not only_module:
        heading(f"{header.name}: {header.shapes}")
        age = age_text(time.time() - header.created)
        say(f"key {file.key}", f"{size_text(file.size)}, compiled {age} ago", "")
        table(["part", "value"], list(header.parts.items()))
        say("")
    say(*entry.stablehlo.splitlines())


@cache.command()
@click.option("--remove", is_flag=True, help="Delete the damaged entries.")
@json_option
def verify(remove: bool, as_json: bool) -> None:
    """Test every checksum, and that the folder is private. Exits with 1 if a fault remains."""
    store = _store()
    files, damaged, exposed = store.files(), {}, ""
    for file in files:
        try:
            store.check(file.key)
        except FileNotFoundError:
            continue
        except (Damaged, OSError) as damage:
            damaged[file] = str(damage)
    try:
        if store.root.exists():
            store.require_private()
    except Untrusted as error:
        exposed = f"nothing is loaded from here, because {error}"
    if remove:
        store.remove(damaged)
    if as_json:
        faults = {file.key: reason for file, reason in damaged.items()}
        print_json({"checked": len(files), "damaged": faults, "untrusted": exposed})
    else:
        lines = [f"{file.key[:_KEY_SHOWN]}: {reason}" for file, reason in damaged.items()]
        outcome = f"{len(damaged)} damaged" + " and removed" * bool(remove and damaged)
        say(*lines, f"{_total(files)}: {outcome}", *filter(None, [exposed]))
    if exposed or (damaged and not remove):
        raise SystemExit(1)


@cache.command()
@click.option("--max-size", type=_size, metavar="SIZE", help="Such as 500M. [default: the limit]")
@click.option("--unused-for", type=_duration, metavar="TIME", help="Such as 12h or 30d.")
@json_option
def prune(max_size: int | None, unused_for: float | None, as_json: bool) -> None:
    """Delete the least recently used entries, down to a size or an age."""
    limit = options.cache_size_limit() if max_size is None else max_size
    _print_removed(
        _store().prune(limit, float("inf") if unused_for is None else unused_for), as_json
    )


@cache.command()
@json_option
def clear(as_json: bool) -> None:
    """Delete every entry. Other files in the folder are left alone."""
    _print_removed(_store().clear(), as_json)


def _print_outcome(verb: str, outcome: archive.Outcome, as_json: bool) -> None:
    if as_json:
        print_json({verb: len(outcome.moved), "skipped": outcome.skipped})
        return
    say(f"{verb} {counted(len(outcome.moved), 'entry', 'entries')}")
    for reason, count in Counter(outcome.skipped.values()).items():
        say(f"skipped {counted(count, 'entry', 'entries')}: {reason}")


@cache.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def export(file: Path, as_json: bool) -> None:
    """Write every sound entry to FILE, for `dynaxla cache import` on another machine.

    FILE is new, or an earlier archive. An empty cache is an error.
    """
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        outcome = archive.pack(_store(), file)
    finally:
        signal.signal(signal.SIGTERM, before)
    _print_outcome("exported", outcome, as_json)


@cache.command(name="import")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def import_(file: Path, as_json: bool) -> None:
    """Add the entries of FILE that suit this machine. A damaged file is refused whole.

    Entries are native code: import only files that you trust.
    """

    def objection(header: Header) -> str:
        from dynaxla.cache import fitness  # Imports torch, so only once the file is checked.

        return fitness.objection(header)

    outcome = archive.unpack(file, _store(), options.cache_size_limit(), objection)
    _print_outcome("imported", outcome, as_json)
