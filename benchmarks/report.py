"""Results as Markdown, which reads well in a terminal and goes into the manual as it is."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.ops import slowdown

_MAIN = ("eager", "inductor", "dynaxla")
_PEERS = ("onnxruntime", "openvino")
_MEANS = ("transformers", "convnets")


def figure(row: dict, contender: str, *path: str):
    """One figure of a contender, or None if it was not measured or the contender failed."""
    found = row["contenders"].get(contender, {})
    if "failure" in found:
        return None
    for key in path:
        found = (found or {}).get(key)
    return found


def ratio(row: dict, above: str, below: str, *path: str) -> float | None:
    a, b = figure(row, above, *path), figure(row, below, *path)
    return a / b if a is not None and b else None


def failures(row: dict) -> list[str]:
    parts = {"": row, **{f", {name}": result for name, result in row["contenders"].items()}}
    return [f"{row['name']}{name}: {p['failure']}" for name, p in parts.items() if "failure" in p]


def _show(value: float | None, form: str = "{:.2f}") -> str:
    return "" if value is None else form.format(value)


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def _time(row: dict, contender: str) -> str:
    if (median := figure(row, contender, "median")) is None:
        return "failed" if "failure" in row["contenders"].get(contender, {}) else ""
    low, high = figure(row, contender, "quartiles")
    value = f"{row['tokens'] / median:.3g} tokens/s" if row["tokens"] else _duration(median)
    return f"{value} ±{(high - low) / 2 / median:.0%}"


def _table(title: str, header: list[str], lines: list[list[str]]) -> str:
    lines = [line for line in lines if any(line[1:])]
    if not lines:
        return ""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    cells = list(zip(*columns, strict=True))
    cells.insert(1, tuple("-" * width for width in widths))
    text = [" | ".join(map(str.ljust, line, widths)) for line in cells]
    return f"{title}\n\n" + "\n".join(f"| {line} |" for line in text)


def _mean(values) -> float | None:
    """Over all the rows or not at all, so that a failure cannot improve it."""
    values = list(values)
    return geometric_mean(values) if len(values) > 1 and all(values) else None


def _speed(rows: list[dict], peak_gflops: float) -> str:
    names = [*_MAIN, "dynaxla-pure", "inductor-tuned"]
    rivals = ["eager", "inductor", "inductor-tuned"]
    lines = []
    for row in rows:
        median = figure(row, "dynaxla", "median")
        rate = row["flops"] / median / 1e9 if median and row["flops"] else None
        lines.append(
            [row["title"], *(_time(row, name) for name in names)]
            + [_show(ratio(row, rival, "dynaxla", "median")) for rival in rivals]
            + [f"{rate:.0f} ({rate / peak_gflops:.0%})" if rate else ""]
            + [_show(figure(row, "dynaxla", "page_faults"), "{:.0f}")]
        )
    for group in _MEANS:
        members = [row for row in rows if row["group"] == group]
        means = [_mean(ratio(row, r, "dynaxla", "median") for row in members) for r in rivals]
        title = f"Geometric mean of {len(members)} {group}"
        lines.append([title, *[""] * len(names), *map(_show, means), "", ""])
    header = ["", *names, *(f"speed / {rival}" for rival in rivals), "GFLOP/s (of best matmul)"]
    header.append("page faults")
    return _table("Warm calls: median ± half the interquartile range", header, lines)


def _first_calls(rows: list[dict]) -> str:
    lines = []
    for row in rows:
        line = [row["title"]]
        for caches in ("cold", "warm"):
            line += [_show(figure(row, name, caches, "seconds"), "{:.1f}") for name in _MAIN[1:]]
            line.append(_show(ratio(row, "dynaxla", "inductor", caches, "seconds")))
        lines.append(line)
    both = [row for row in rows if figure(row, "dynaxla", "warm")]
    cold, warm = (
        _show(_mean(ratio(row, "dynaxla", "inductor", caches, "seconds") for row in both))
        for caches in ("cold", "warm")
    )
    lines.append([f"Geometric mean of the {len(both)} with both", "", "", cold, "", "", warm])
    header = [f"{name}, {c}" for c in ("empty", "warm") for name in (*_MAIN[1:], "ratio")]
    return _table("First call in seconds, from empty and warm caches", ["", *header], lines)


def _memory(rows: list[dict]) -> str:
    def cell(row: dict, name: str) -> str:
        added, peak = figure(row, name, "added_bytes"), figure(row, name, "peak_bytes")
        return f"{peak / 2**20:.0f} (+{added / 2**20:.0f})" if peak else ""

    lines = [
        [row["title"], *(cell(row, name) for name in _MAIN)]
        + [_show(ratio(row, "dynaxla", rival, "peak_bytes")) for rival in _MAIN[:2]]
        + [_show(ratio(row, "dynaxla", "eager", "added_bytes"))]
        for row in rows
        if row["group"] == "training" or row["name"] == "attention"
    ]
    header = ["", *_MAIN, "peak / eager", "peak / inductor", "added / eager"]
    return _table("Peak resident MiB of the process in a warm call (+ the call's)", header, lines)


def _comparisons(rows: list[dict]) -> str:
    lines = []
    for row in rows:
        for other in [name for name in row["contenders"] if name not in _MAIN]:
            if other in ("dynaxla-pure", "inductor-tuned", "dynaxla-tuned", *_PEERS):
                continue
            if times := ratio(row, "dynaxla", other, "median"):
                mine, theirs = (figure(row, name, "each_call") for name in ("dynaxla", other))
                worst = max(a / b for a, b in zip(mine, theirs, strict=True))
                cells = [_time(row, "dynaxla"), _time(row, other), _show(times)]
                lines.append([row["title"], other, *cells, _show(worst if mine[1:] else None)])
            elif times := ratio(row, "dynaxla", other, "cold", "seconds"):
                cells = [_duration(figure(row, n, "cold", "seconds")) for n in ("dynaxla", other)]
                lines.append([row["title"], other, *cells, _show(times), ""])
    header = ["", "against", "dynaxla", "the other", "time ratio", "at the worst size"]
    return _table("dynaxla against itself", header, lines)


def _against_peers(rows: list[dict]) -> str:
    names, lines, speeds = ("dynaxla-tuned", *_PEERS), [], []
    for row in (row for row in rows if "dynaxla-tuned" in row["contenders"]):
        ratios = [ratio(row, peer, "dynaxla-tuned", "median") for peer in _PEERS]
        speeds.append(min(filter(None, ratios), default=None))
        lines.append([row["title"], *(_time(row, name) for name in names), _show(speeds[-1])])
    lines.append(["Geometric mean", *[""] * len(names), _show(_mean(speeds))])
    return _table("With freeze and max_autotune", ["", *names, "speed / the better peer"], lines)


def _bandwidth(rows: list[dict], machine: dict) -> str:
    lines = [
        [row["title"], name, f"{rate:.1f} ({rate / machine['read_gigabytes']:.0%})"]
        for row in rows
        for name in row["contenders"]
        if (
            rate := (figure(row, name, "bytes_read") or 0)
            / (figure(row, name, "median") or 1)
            / 1e9
        )
    ]
    return _table(
        "Weights read, the prompt's time included", ["", "by", "GB/s (of a plain read)"], lines
    )


def _context(rows: list[dict]) -> str:
    lines = [
        [row["title"], *map(_duration, each), _show(each[1] / each[0])]
        for row in rows
        if row["group"] == "context" and (each := figure(row, "dynaxla", "each_call"))
    ]
    return _table("Decoding by the length of the cache", ["", "short", "long", "ratio"], lines)


def _single_ops(measured: list[dict]) -> Iterator[str]:
    for group in dict.fromkeys(op["group"] for op in measured):
        members = sorted(
            (op for op in measured if op["group"] == group), key=slowdown, reverse=True
        )
        slow, very = (sum(slowdown(op) > limit for op in members) for limit in (2, 5))
        lines = [
            [
                op["name"],
                _duration(op["eager"]),
                _duration(op["dynaxla"]),
                _show(slowdown(op)),
                op["ran"],
            ]
            for op in members[:slow]
        ]
        title = f"{group}: {slow} of {len(members)} over twice eager's time, {very} over 5 times"
        yield _table(title, ["", "eager", "dynaxla", "time / eager", "ran"], lines) or title


def _counters(rows: list[dict]) -> str:
    lines = []
    for row in rows:
        if first := figure(row, "dynaxla", "cold"):
            ops = [
                ", ".join(f"{op} x{count}" for op, count in first[kind].items()) or "none"
                for kind in ("fallback_ops", "delegated_ops")
            ]
            counts = [str(first[key]) for key in ("graphs", "xla_compiles", "executions")]
            lines.append([row["title"], f"{first['error']:.1e}", *counts, *ops])
    header = ["", "error", "graphs", "compilations", "executions", "fallback", "delegated"]
    return _table("dynaxla's first call", header, lines)


def one_line(row: dict) -> str:
    def describe(name: str) -> str:
        return _time(row, name) or f"first call {_show(figure(row, name, 'cold', 'seconds'))} s"

    return f"{row['name']}: " + ", ".join(f"{n} {describe(n)}" for n in row["contenders"])


def render(results: dict) -> str:
    machine, rows = results["machine"], results["rows"]
    rates = machine["matmul_gflops"]
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    parts = [
        f"{machine['cpu']}, {machine['instructions']}, {machine['threads']} threads; {versions}\n"
        f"float32 matmul: torch {rates['torch']:.0f} GFLOP/s, XLA {rates['xla']:.0f} GFLOP/s"
        + _show(machine.get("read_gigabytes"), "; memory is read at {:.0f} GB/s"),
        _speed(
            [r for r in rows if r["group"] not in ("shapes", "scaling", "context")],
            max(rates.values()),
        ),
        _against_peers(rows),
        _comparisons(rows),
        _bandwidth(rows, machine),
        _context(rows),
        *_single_ops(results.get("ops", [])),
        _first_calls([row for row in rows if row["group"] != "scaling"]),
        _memory(rows),
        _counters(rows),
        *(f"FAILED {failure}" for row in rows for failure in failures(row)),
    ]
    return "\n\n".join(filter(None, parts))
