"""`dynaxla cache export` and `import`."""

import dataclasses
import hashlib
import io
import os
import signal
import stat
import subprocess
import sys
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import pytest
import torch

import dynaxla
from dynaxla import files
from dynaxla.cache import archive, entry, fitness, folder
from dynaxla.cache.store import Store
from tests.cache.test_store import ROOMY, made_up
from tests.cli.test_commands import as_json, command
from tests.helpers import check


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """An archive of one real entry and two foreign ones. The cache folder is then a new one."""
    check(torch.sin, torch.ones(3), options={"cache": True})
    store = Store(folder.location())
    [file] = store.files()
    real = store.read(file.key)
    for part in ("cpu", "jaxlib"):
        header = dataclasses.replace(real.header, parts=real.header.parts | {part: "elsewhere"})
        data = entry.encode(dataclasses.replace(real, header=header))
        store.save(entry.key_of(header.parts), data, 1 << 20)
    store.save("0" * 64, b"?", 1 << 20)
    outcome = as_json("cache", "export", str(path := tmp_path / "warm.zip"))
    assert (outcome["exported"], list(outcome["skipped"])) == (3, ["0" * 64])
    monkeypatch.setenv("DYNAXLA_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return path


def test_a_tpus_entry_is_imported_without_starting_the_tpu():
    check(torch.sin, torch.ones(3), options={"cache": True, "device": "cpu"})
    store = Store(folder.location())
    header = store.read(store.files()[0].key).header
    parts = {part: value for part, value in header.parts.items() if part != "cpu"}
    parts["device"] = "tpu TPU v5e libtpu"
    assert not fitness.objection(dataclasses.replace(header, parts=parts))
    older = dataclasses.replace(header, parts=parts | {"jaxlib": "0.1"})
    assert "another version of jaxlib" in fitness.objection(older)


def test_an_imported_cache_is_warm_and_foreign_entries_are_skipped(exported, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DYNAXLA_CACHE_SIZE", "1")
        assert "skipped 3 entries: it does not fit" in command("cache", "import", str(exported))
    output = command("cache", "import", str(exported))
    assert "imported 1 entry" in output
    assert "another CPU (elsewhere; here" in output and "another version of jaxlib" in output
    torch._dynamo.reset()
    check(torch.sin, torch.ones(3), options={"cache": True})
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits) == (1, 1)


def with_member(data, name, content):
    """With a checksum that is right again."""
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as zipped:
        zipped.writestr(name, content)
    body = file.getvalue()[:-64]
    return body + hashlib.sha256(body).hexdigest().encode()


def test_a_damaged_archive_is_refused_whole(exported, tmp_path):
    data = exported.read_bytes()
    flips = [data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in range(0, len(data), 997)]
    names = [f"../{'1' * 64}.dxla", str(tmp_path / "new" / "absolute"), f"{'1' * 64}.dxla"]
    for damaged in [
        b"",
        data[:-1],
        data + b"x",
        *flips,
        *(with_member(data, n, "?") for n in names),
    ]:
        exported.write_bytes(damaged)
        [line] = command("cache", "import", str(exported), status=1).splitlines()
        assert f"nothing was imported from {exported}" in line
        assert not (tmp_path / "new").exists()
    assert "absent" in command("cache", "import", str(tmp_path / "absent"), status=1)
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "not a plain file" in command("cache", "import", str(pipe), status=1)


MEMBER, LISTING = b"PK\3\4", b"PK\1\2"
KEY, DATA = made_up(1)
SOUND, JUNK = [(KEY, DATA)], [("1" * 64, bytes(range(256)) * 9)]


def sealed(members, method=zipfile.ZIP_DEFLATED, patch=(MEMBER, 0, b""), zip64=False):
    """An archive whose own checksum is right. `patch` is a zip record, an offset and bytes."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as zipped, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a duplicate.
        zipped.comment = b"dynaxla-cache 1 " + b"0" * 64
        for key, data in members:
            with zipped.open(f"{key}.dxla", "w", force_zip64=zip64) as member:
                member.write(data)
    body, (record, offset, data) = bytearray(file.getvalue()[:-64]), patch
    at = body.rindex(record) + offset
    body[at : at + len(data)] = data
    return body + hashlib.sha256(body).hexdigest().encode()


def padded_with_zeros(lengths_at):
    """A sound start, whose header or whose code is said to take 32 MiB more."""
    length = int.from_bytes(DATA[lengths_at : lengths_at + 4], "little") + (32 << 20)
    start = DATA[:lengths_at] + length.to_bytes(4, "little") + DATA[lengths_at + 4 :]
    return sealed([(KEY, start + bytes(32 << 20))])


def with_huge_directory():
    body = sealed(SOUND)[:-64]
    start, end = body.rindex(LISTING), body.rindex(b"PK\5\6")
    body[start:end] *= 100_000
    return body + hashlib.sha256(body).hexdigest().encode()


ODD = {
    "zeros": (lambda: sealed([(KEY, bytes(32 << 20))]), "does not begin like an entry"),
    "a huge header": (lambda: padded_with_zeros(44), "header is larger than 2 MiB"),
    "huge code": (lambda: padded_with_zeros(56), "checksum does not match"),
    "bzip2": (lambda: sealed(SOUND, zipfile.ZIP_BZIP2), "compression method 12"),
    "lzma": (lambda: sealed(SOUND, zipfile.ZIP_LZMA), "compression method 14"),
    "an unknown method": (lambda: sealed(SOUND, patch=(LISTING, 10, b"c")), "method 99"),
    "encrypted": (lambda: sealed(SOUND, patch=(MEMBER, 6, b"\1")), "is encrypted"),
    "listed as encrypted": (lambda: sealed(SOUND, patch=(LISTING, 8, b"\1")), "is encrypted"),
    "bad deflate": (lambda: sealed(SOUND, patch=(MEMBER, 99, b"\xff")), "cannot be inflated"),
    "junk listed as 4 GB": (lambda: sealed(JUNK, patch=(LISTING, 27, b"\xff")), "does not begin"),
    "listed as 4 GB": (lambda: sealed(SOUND, patch=(LISTING, 27, b"\xff")), "misstates"),
    "claims 4 GB": (lambda: sealed(SOUND, patch=(MEMBER, 25, b"\xff")), "and should have"),
    "no zip64 sizes": (lambda: sealed(SOUND, patch=(MEMBER, 22, b"\xff" * 4)), "cut short"),
    "a duplicate": (lambda: sealed(SOUND * 2), "twice"),
    "many members": (lambda: sealed([(f"{n:064}", b"") for n in range(2000)]), "cut short"),
    "a huge directory": (with_huge_directory, "more than its entries"),
    "junk after an entry": (lambda: sealed(SOUND + JUNK), "does not begin"),
}


@pytest.mark.parametrize(("make", "cause"), ODD.values(), ids=ODD)
def test_an_odd_archive_is_refused_in_little_memory(make, cause, tmp_path):
    (path := tmp_path / "warm.zip").write_bytes(make())
    tracemalloc.start()
    try:
        [line] = command("cache", "import", str(path), status=1).splitlines()
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert str(path) in line and cause in line
    assert list(tmp_path.iterdir()) == [path]


def test_zip64_sizes_are_read(tmp_path):
    (path := tmp_path / "large.zip").write_bytes(sealed([made_up(2), *SOUND], zip64=True))
    archive.unpack(path, store := Store(tmp_path / "store"), ROOMY, lambda _: "")
    assert len(store.files()) == 2 and store.path(KEY).read_bytes() == DATA


def test_an_archive_of_version_1_opens_whole():
    """Written by 0.2.0. It is never regenerated: every later release must read it."""
    path, store = Path(__file__).with_name("archive-version-1.zip"), Store(folder.location())
    reasons = as_json("cache", "import", str(path))["skipped"].values()
    assert ["another version of dynaxla" in reason for reason in reasons] == [True] * 2
    outcome = archive.unpack(path, store, ROOMY, lambda _: "")
    with zipfile.ZipFile(path) as zipped:
        want = [zipped.read(member) for member in zipped.infolist()]
    assert [store.path(key).read_bytes() for key in outcome.moved] == want
    assert [each["name"] for each in as_json("cache", "ls")] == ["scale/0"] * 2


@pytest.fixture
def target(tmp_path):
    """Where to export a cache of one entry: alone in its folder."""
    Store(folder.location()).save(KEY, DATA, ROOMY)
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "warm.zip"


def test_export_replaces_only_an_archive(target):
    with zipfile.ZipFile(other := io.BytesIO(), "w") as zipped:
        zipped.writestr("thesis.tex", "mine")
    for content in (b"weights", other.getvalue()):
        target.write_bytes(content)
        assert "not a cache archive" in command("cache", "export", str(target), status=1)
        assert target.read_bytes() == content
    (link := target.with_name("link")).symlink_to(target)
    for content in (b"", sealed(JUNK), sealed(JUNK)[:150]):
        target.write_bytes(content)
        command("cache", "export", str(link))
        assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
        with zipfile.ZipFile(target) as zipped:
            assert zipped.read(f"{KEY}.dxla") == DATA
    assert "cannot write" in command("cache", "export", str(target.parent / "no" / "x"), status=1)


def test_export_never_writes_an_empty_archive(target, tmp_path, monkeypatch):
    command("cache", "export", str(target))
    good = target.read_bytes()
    Store(folder.location()).path(KEY).write_bytes(b"?")
    assert "every entry" in command("cache", "export", str(target), status=1)
    for mistyped in (tmp_path / "absent", tmp_path):
        monkeypatch.setenv("DYNAXLA_CACHE_DIR", str(mistyped))
        assert f"no cache entry in {mistyped}" in command("cache", "export", str(target), status=1)
    assert list(target.parent.iterdir()) == [target] and target.read_bytes() == good


@pytest.mark.parametrize(
    ("step", "number", "left"),
    [
        ("zipfile.ZipFile.close", signal.SIGKILL, 0),
        ("shutil.copyfileobj", signal.SIGTERM, 0),
        ("shutil.copyfileobj", signal.SIGKILL, 1),
    ],
)
def test_a_killed_export_leaves_nothing_for_good(target, step, number, left):
    script = f"""
import shutil, signal, zipfile
from dynaxla.cli.main import main
{step} = lambda *_: signal.raise_signal({number:d})
main(["cache", "export", {str(target)!r}])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode in (-number, 128 + number)
    assert len(list(target.parent.iterdir())) == left and not target.exists()
    command("cache", "export", str(target))
    assert list(target.parent.iterdir()) == [target]


def test_a_living_writers_file_is_not_swept_away(target):
    with files.replacing(target) as new:
        new.write_text("the slower writer's")
        command("cache", "export", str(target))
    assert target.read_text() == "the slower writer's"
