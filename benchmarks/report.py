"""Results as Markdown, which reads well in a terminal and goes into the manual as it is."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.ops import slowdown

_MAIN = ("eager", "inductor", "dynaxla")
_PEERS = ("onnxruntime", "openvino")
_OURS = ("dynaxla", "dynaxla-frozen", "dynaxla-tuned")
_SHOWN_ELSEWHERE = ("dynaxla-pure", "dynaxla-other", "eager-channels-last")
_MEANS = ("transformers", "convnets")
UNRATED = ("shapes", "scaling", "context")
"""The groups that the table of warm calls leaves out."""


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


def shows_memory(name: str, group: str) -> bool:
    return group == "training" or name == "attention"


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


def _rate(row: dict, contender: str, machine: dict) -> str:
    """Results that were stored without a peak have the better matmul in its place."""
    if not row["flops"] or not (median := figure(row, contender, "median")):
        return ""
    peaks = machine.get("peak_gflops") or {"f32": max(machine["matmul_gflops"].values())}
    rate = row["flops"] / median / 1e9
    return f"{rate:.0f} ({rate / peaks.get(row.get('arithmetic'), peaks['f32']):.0%})"


def _rate_header(machine: dict) -> str:
    return f"GFLOP/s (of {'the peak' if machine.get('peak_gflops') else 'best matmul'})"


def _speed(rows: list[dict], machine: dict) -> str:
    names = [*_MAIN, "dynaxla-pure", "inductor-tuned", "eager-channels-last"]
    rivals = ["eager", "inductor", "inductor-tuned", "eager-channels-last"]
    lines = []
    for row in rows:
        lines.append(
            [row["title"], *(_time(row, name) for name in names)]
            + [_show(ratio(row, rival, "dynaxla", "median")) for rival in rivals]
            + [_rate(row, "dynaxla", machine)]
            + [_show(figure(row, "dynaxla", "page_faults"), "{:.0f}")]
        )
    for group in _MEANS:
        members = [row for row in rows if row["group"] == group]
        means = [_mean(ratio(row, r, "dynaxla", "median") for row in members) for r in rivals]
        title = f"Geometric mean of {len(members)} {group}"
        lines.append([title, *[""] * len(names), *map(_show, means), "", ""])
    header = ["", *names, *(f"speed / {rival}" for rival in rivals), _rate_header(machine)]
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
        if shows_memory(row["name"], row["group"])
    ]
    header = ["", *_MAIN, "peak / eager", "peak / inductor", "added / eager"]
    return _table("Peak resident MiB of the process in a warm call (+ the call's)", header, lines)


def _comparisons(rows: list[dict]) -> str:
    lines = []
    for row in rows:
        for other in [name for name in row["contenders"] if name not in _MAIN]:
            if other.startswith(("llama.cpp", "inductor", *_PEERS)) or other in _SHOWN_ELSEWHERE:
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


def _against_checkout(rows: list[dict]) -> str:
    names, lines = ("dynaxla", "dynaxla-other"), []
    for row in (row for row in rows if "dynaxla-other" in row["contenders"]):
        lines.append(
            [row["title"], *(_time(row, name) for name in names)]
            + [_show(ratio(row, *reversed(names), "median"))]
            + [_show(figure(row, name, "cold", "seconds"), "{:.1f} s") for name in names]
            + [_show(ratio(row, *names, "cold", "seconds"))]
        )
    header = ["", "this", "the other", "speed / the other"]
    header += ["first call", "the other's", "time / the other's"]
    return _table("Against the other checkout: warm, and from empty caches", header, lines)


def _against_peers(rows: list[dict], machine: dict) -> str:
    def speed(row: dict, ours: str) -> float | None:
        """A peer that failed might have been the better one."""
        ratios = [ratio(row, peer, ours, "median") for peer in _PEERS if peer in row["contenders"]]
        return min(ratios) if all(ratios) else None

    rows = [row for row in rows if row["contenders"].keys() & _PEERS]
    names = (*_OURS, *_PEERS)
    lines = [
        [row["title"], *(_time(row, name) for name in names)]
        + [_show(speed(row, ours)) for ours in _OURS]
        + [_rate(row, "dynaxla-tuned", machine)]
        for row in rows
    ]
    for group in _MEANS:
        members = [row for row in rows if row["group"] == group]
        means = [_show(_mean(speed(row, ours) for row in members)) for ours in _OURS]
        lines.append([f"Geometric mean of {len(members)} {group}", *[""] * len(names), *means, ""])
    header = ["", *names, *(f"{ours} / the better" for ours in _OURS)]
    header.append(f"tuned, {_rate_header(machine)}")
    return _table("Against ONNX Runtime and OpenVINO, as a ratio of speeds", header, lines)


def _against_llama_cpp(rows: list[dict]) -> str:
    lines = [
        [row["title"], ours, _time(row, ours), peer, _time(row, peer)]
        + [_show(ratio(row, peer, ours, key)) for key in ("median", "step_seconds")]
        for row in rows
        for ours in row["contenders"]
        for peer in row["contenders"]
        if ours in _OURS and peer.startswith("llama.cpp")
    ]
    header = ["", "by", "ours", "against", "theirs", "speed / theirs", "in the steps alone"]
    return _table("Against llama.cpp, the prompt's time included", header, lines)


def _bandwidth(rows: list[dict], machine: dict) -> str:
    lines = []
    for row in rows:
        for name in (name for name in row["contenders"] if figure(row, name, "bytes_read")):
            size = figure(row, name, "bytes_read") / row["tokens"]
            step = figure(row, name, "step_seconds")
            rates = [
                f"{size / s / 1e9:.1f} ({size / s / 1e9 / machine['read_gigabytes']:.0%})"
                if s
                else ""
                for s in (step, figure(row, name, "median") / row["tokens"])
            ]
            cells = [f"{size / 1e6:.0f}", _duration(step) if step else "", *rates]
            lines.append([row["title"], name, *cells])
    header = ["", "by", "MB a step", "a step", "GB/s in the steps", "GB/s with the prompt"]
    return _table("Weights read in decoding (share of the memory's bandwidth)", header, lines)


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
        first = figure(row, name, "cold", "seconds")
        return _time(row, name) or _show(first, "first call {:.1f} s") or "not timed"

    return f"{row['name']}: " + ", ".join(f"{n} {describe(n)}" for n in row["contenders"])


def render(results: dict) -> str:
    machine, rows = results["machine"], results["rows"]
    rates = machine["matmul_gflops"]
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    peaks = ", ".join(f"{name} {n:.0f}" for name, n in machine.get("peak_gflops", {}).items())
    parts = [
        f"{machine['cpu']}, {machine['instructions']}, {machine['threads']} threads; {versions}\n"
        f"float32 matmul: torch {rates['torch']:.0f} GFLOP/s, XLA {rates['xla']:.0f} GFLOP/s"
        + _show(machine.get("read_gigabytes"), "; memory is read at {:.0f} GB/s")
        + (f"\npeak of multiply-adds, in GFLOP/s: {peaks}" if peaks else ""),
        _speed([row for row in rows if row["group"] not in UNRATED], machine),
        _against_peers(rows, machine),
        _against_llama_cpp(rows),
        _against_checkout(rows),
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
