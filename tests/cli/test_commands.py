import hashlib
import json
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from dynaxla import events
from dynaxla.cache import folder
from dynaxla.cache.store import Store
from dynaxla.cli import output
from dynaxla.cli.main import main
from dynaxla.cli.run import last_report
from dynaxla.diagnostics import report, timeline
from dynaxla.diagnostics.recorder import Recorder
from tests.cache.test_store import made_up
from tests.helpers import on_xla

HOSTILE = "[bold red]f\x1b[2J\x9b\n"


def command(*words, status=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def as_json(*words, status=0):
    return json.loads(command(*words, "--json", status=status))


@pytest.fixture
def recorded():
    """A report and a cache, of a function whose name tries to be markup."""

    def scale(x, k):
        return x.sum(0) * k

    scale.__code__ = scale.__code__.replace(co_qualname=HOSTILE)
    folder.location().mkdir(mode=0o700)
    events.listeners.append(recorder := Recorder(last_report()))
    try:
        compiled = on_xla(scale, buckets=[8, 32])
        for length in (2, 2, 2, 5, 20, 21):
            compiled(torch.ones(length), 3)
        with torch.no_grad():
            compiled(torch.ones(5), 3)
        torch._dynamo.reset()
        recorder.save(complete=True)
    finally:
        events.listeners.remove(recorder)


def test_guards(recorded):
    static, dynamic, _ = as_json("guards")
    assert [guard["text"] for guard in static["guards"]] == [
        "x: float32[2], stride [1]",
        "k == 3",
        "grad_mode == True",
    ]
    assert (static["calls"], dynamic["calls"]) == (3, 3)
    assert [e["runs"] for e in dynamic["segments"][0]["executables"]] == [1, 2]
    assert "axis 0 of x: bucket 32" in command("guards")
    assert "CURRENT_DEVICE" in command("guards", "--all")
    assert "CURRENT_DEVICE" not in command("guards")
    difference = command("guards", "--diff", "0/1", "0/2").splitlines()[1:]
    assert difference == ["- grad_mode == True", "+ grad_mode == False"]
    assert "0/0, 0/1, 0/2" in command("guards", "--diff", "0/0", "7", status=1)
    command("guards", "--function", "absent", status=1)


def test_recompiles(recorded):
    first, size, bucket, mode = as_json("recompiles", str(last_report()))
    assert first["trigger"] == "" and first["seconds"] > 0
    assert "mark_dynamic(x, 0)" in size["remedy"]
    assert bucket["level"] == "executable" and "'buckets'" not in bucket["remedy"]
    assert "grad_mode" in mode["remedy"]
    assert "3 recompilations" in command("recompiles", "--check", status=1)


def test_cache(recorded):
    entries = as_json("cache", "ls")
    assert {entry["shapes"] for entry in entries} == {
        f"x: float32[{size}]" for size in ("2", "<=8", "<=32")
    }
    key = entries[0]["key"]
    shown = as_json("cache", "show", key[:10])
    assert {"graph", "signature", "options", "dynaxla", "torch", "jaxlib", "cpu", "XLA_FLAGS"} <= {
        *shown["parts"]
    }
    assert command("cache", "show", key, "--stablehlo") == shown["stablehlo"]
    assert "0 entries for 'zz'" in command("cache", "show", "zz", status=1)
    assert as_json("cache", "ls", "absent") == []

    command("cache", "verify")
    store = Store(folder.location())
    store.path(key).write_bytes(b"?")
    assert "(damaged)" in command("cache", "ls")
    assert "damaged" in command("cache", "show", key, status=1)
    assert list(as_json("cache", "verify", status=1)["damaged"]) == [key]
    command("cache", "verify", "--remove")

    os.utime(store.path(entries[1]["key"]), (0, 0))
    assert as_json("cache", "prune")["removed"] == 0
    assert as_json("cache", "prune", "--unused-for", "30d")["removed"] == 1
    assert "500M" in command("cache", "prune", "--max-size", "lots", status=2)
    assert as_json("cache", "clear")["removed"] == len(entries) - 2
    assert list(store.root.iterdir()) == [last_report()]


def test_names_stay_text(recorded, capsys, monkeypatch):
    key = as_json("cache", "ls")[0]["key"]
    for words in (["guards"], ["recompiles"], ["cache", "ls"], ["cache", "show", key]):
        text = CliRunner().invoke(main, words, color=True, env={"NO_COLOR": "1"}).output
        assert r"[bold red]f\x1b[2J\x9b\n" in text and "\x1b" not in text

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", "1")
    output.table(["name"], [[HOSTILE]])
    text = capsys.readouterr().out
    assert r"[bold red]f\x1b[2J" in text and "\x1b" not in text


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        b"\xff\xfe{",
        b"[]",
        b'{"format": "dynaxla-report", "version": 3}',
        b'{"format": "dynaxla-report", "version": 1, "graphs": [3]}',
        b'{"format": "dynaxla-report", "version": 1}',
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_a_missing_or_damaged_report_gets_one_line(tmp_path, content):
    path = tmp_path / "report.json"
    if content is not None:
        path.write_bytes(content)
    for name in ("guards", "recompiles"):
        [line] = command(name, str(path), status=1).splitlines()
        assert str(path) in line


@pytest.mark.parametrize(
    ("start", "cause"), [(b"", "does not begin as"), (b'{"format": "dynaxla-report"', "512 MiB")]
)
def test_a_huge_report_is_refused_unread(tmp_path, start, cause):
    (path := tmp_path / "report.json").write_bytes(start)
    os.truncate(path, 3 << 30)  # Sparse.
    assert cause in command("guards", str(path), status=1)


def test_a_report_with_too_many_values_is_refused_unparsed(tmp_path):
    path = tmp_path / "report.json"
    path.write_bytes(b'{"format": "dynaxla-report", "graphs": [' + b"[]," * 8_000_000)
    assert "limit of 16,000,000 values" in command("guards", str(path), status=1)


def test_a_report_of_version_2_opens_whole():
    """Written by 0.2.0, and never regenerated."""
    path = Path(__file__).parent / "version-2" / "report.json"
    stored, read = json.loads(path.read_text()), json.loads(report.dumps(report.load(path)))
    assert stored["version"] == 2 and stored["command"] == ["train.py", "--epochs", "2"]

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], item) for key, item in old.items() if key != "version")
        return (
            all(map(holds, new, old)) and len(new) == len(old) if type(old) is list else new == old
        )

    assert holds(read, stored)
    assert "asked for by dynaxla.warmup" in command("recompiles", "--check", str(path))
    assert "axis 0 of x: bucket 8" in command("guards", str(path))


def test_run_stores_no_arguments_and_replaces_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty.py").write_text("")
    Path("config.json").write_text('{"mine": 1}')
    for option in ("--report", "--trace"):
        assert "exists and is no" in command("run", option, "config.json", "empty.py", status=2)
    assert Path("config.json").read_text() == '{"mine": 1}'
    for _ in range(2):
        command("run", "--report", "r.json", "--trace", "t.json", "empty.py", "--token", "secret")
    for path in (Path("r.json"), Path("t.json"), last_report()):
        assert "secret" not in path.read_text() and path.stat().st_mode & 0o777 == 0o600
    assert report.load(Path("r.json")).command == ["empty.py"]


@pytest.mark.parametrize("typed", ["120s", "2m", "2 mins", "2 Minutes", "120 secs", "120 seconds"])
def test_a_duration_as_people_type_it(typed):
    store = Store(folder.location())
    for age in (100, 140):
        store.save(*(made := made_up(age)), 1 << 20)
        os.utime(store.path(made[0]), (time.time() - age,) * 2)
    assert as_json("cache", "prune", "--unused-for", typed)["removed"] == 1
    command("cache", "prune", "--unused-for", "2 months", status=2)


def test_files_of_the_first_release_open_list_and_prune():
    """They are never regenerated: every later release must read them."""
    old = Path(__file__).parent / "version-1"
    static, dynamic = as_json("guards", str(old / "report.json"))
    assert (static["function"], static["file"], static["calls"]) == ("scale", "train.py", 1)
    assert dynamic["fallbacks"][0]["op"] == "aten.linalg_inv_ex.default"
    assert "1 recompilation" in command("recompiles", str(old / "report.json"))

    [file] = old.glob("*.dxla")
    store = Store(folder.location())
    store.save(file.stem, file.read_bytes(), limit=1 << 20)
    [listed] = as_json("cache", "ls")
    assert (listed["key"], listed["name"]) == (file.stem, "scale/0")
    assert listed["shapes"] == "x: float32[3, 2], rows: int64[2]"
    assert "stablehlo.gather" in command("cache", "show", "scale", "--stablehlo")
    assert as_json("cache", "verify")["damaged"] == {}
    assert as_json("cache", "prune", "--max-size", "1K")["removed"] == 1
    assert not store.files()


def test_a_report_keeps_names_that_are_not_unicode(tmp_path):
    written = report.Report(True, [], [], command=[os.fsdecode(b"na\xefve.py")])
    (tmp_path / "report.json").write_bytes(report.dumps(written))
    assert report.load(tmp_path / "report.json") == written


def test_a_deeply_nested_cache_header_is_damage():
    key, data = made_up(1)
    header = b"[" * 100_000
    body = struct.pack("<IQQ", len(header), 0, 0) + header
    Store(folder.location()).save(key, data[:12] + hashlib.sha256(body).digest() + body, 1 << 20)
    assert "(damaged)" in command("cache", "ls")
    assert "nested more than 256 levels" in command("cache", "verify", status=1)


def test_a_graph_that_failed_is_not_taken_for_none(monkeypatch, tmp_path):
    monkeypatch.setenv("DYNAXLA_SHAPES", "round")
    monkeypatch.setattr(events, "last_failure", "")
    with pytest.raises(Exception, match="DYNAXLA_SHAPES must be"):
        on_xla(torch.neg)(torch.ones(2))
    Recorder(path := tmp_path / "report.json").save(complete=True)
    summary = timeline.totals(report.load(path))["note"]
    for text in (summary, command("guards", str(path)), command("recompiles", str(path))):
        assert "failed with OptionError: DYNAXLA_SHAPES must be" in text


def test_commands_name_a_bad_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("DYNAXLA_CACHE_DIR", "~no-such-user")
    for words in (["cache", "ls"], ["guards"]):
        [line] = command(*words, status=1).splitlines()
        assert "DYNAXLA_CACHE_DIR must be" in line
    (tmp_path / "empty.py").write_text("")
    assert "DYNAXLA_CACHE_DIR must be" in command("run", str(tmp_path / "empty.py"))
    monkeypatch.setenv("DYNAXLA_CACHEDIR", "elsewhere")
    assert "did you mean DYNAXLA_CACHE_DIR" in command("cache", "ls", status=1)


def test_reading_imports_neither_torch_nor_jax(recorded):
    store = Store(folder.location())
    for number in range(10_000):
        key, data = made_up(number, size=8)
        store.path(key).write_bytes(data)
    probe = """
import sys
from dynaxla.cli.main import main
for words in (["guards"], ["recompiles"], ["cache", "ls"], ["cache", "prune"], ["--help"]):
    main(words, standalone_mode=False)
assert not {"torch", "jax", "jaxlib", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True)
    assert done.stdout.count("x: float32[2]\n") >= 10_000


def test_ops():
    def statuses(name):
        return {each["status"] for each in as_json("ops", name)}

    assert statuses("aten::add.Tensor") == statuses("torch.sin") == statuses("sin_") == {"lowered"}
    assert statuses("torch.nn.functional.linear") == {"decomposed"}
    assert statuses("torch.linalg.eig") == statuses("lstm") == statuses("ctc_loss") == {"aten"}
    assert "did you mean softmax" in command("ops", "sofmax", status=1)
    assert {each["status"] for each in as_json("ops")} == {"lowered", "decomposed"}


def test_doctor():
    assert all(check["ok"] for check in as_json("doctor"))
    folder.location().chmod(0o777)
    assert [c["check"] for c in as_json("doctor", status=1) if not c["ok"]] == ["cache"]


def run(folder_, *words):
    words = [sys.executable, "-m", "dynaxla", "run", *words]
    return subprocess.run(words, cwd=folder_, capture_output=True, text=True, timeout=300)


def test_run_leaves_the_program_as_it_is(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/beside.py").write_text("")
    (tmp_path / "sub/show.py").write_text(
        "import sys, beside\nprint(__name__, sys.argv, 'torch' in sys.modules)\nsys.exit(3)"
    )
    done = run(tmp_path, "sub/show.py", "--json", "-m", "--help")
    assert done.stdout == "__main__ ['sub/show.py', '--json', '-m', '--help'] False\n"
    assert done.returncode == 3 and "XLA never ran" in done.stderr and "generate" in done.stderr

    (tmp_path / "fails.py").write_text("import sys\nraise KeyError(sys.argv[1])")
    done = run(tmp_path, "--json", "-m", "fails", "why")
    *traceback, summary = done.stderr.splitlines()
    assert "fails.py" in traceback[1] and traceback[-1] == "KeyError: 'why'"
    assert done.returncode == json.loads(summary)["exit_status"] == 1
    assert run(tmp_path, "absent.py").returncode == 2


def test_run_passes_on_a_signal(tmp_path):
    (tmp_path / "waits.py").write_text("print(flush=True)\ninput()")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    words = [sys.executable, "-m", "dynaxla", "run", "waits.py"]
    with subprocess.Popen(words, cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(timeout=100) == 128 + signal.SIGTERM
    assert json.loads(last_report().read_text())["exit_status"] == 128 + signal.SIGTERM


@pytest.mark.slow
def test_run_keeps_the_report_of_a_program_that_is_killed(tmp_path):
    (tmp_path / "dies.py").write_text(
        "import os, torch\n"
        "torch.compile(lambda x: torch.linalg.eigvals(x + 1), backend='dynaxla')(torch.eye(2))\n"
        "os.kill(os.getpid(), 9)"
    )
    done = run(tmp_path, "--report", "saved.json", "dies.py")
    assert done.returncode == 137
    assert "ended abruptly" in done.stderr and "runs in ATen because" in done.stderr
    [graph] = as_json("guards", str(tmp_path / "saved.json"))
    assert graph["function"] == "<lambda>"
