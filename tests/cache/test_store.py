"""The store by itself: its format, its bounds, and what it survives."""

import os
import random
import signal
import stat
import subprocess
import sys
import time

import pytest

from dynaxla import files
from dynaxla.cache import entry
from dynaxla.cache.entry import Damaged, Entry, Header
from dynaxla.cache.store import Store

ROOMY = 1 << 30


def made_up(number, size=1000):
    parts = {"graph": str(number)}
    header = Header(f"f{number}/0", "x: float32[2]", parts, [], time.time(), 0.1)
    code = random.Random(number).randbytes(size)
    return entry.key_of(parts), entry.encode(Entry.of(header, "module {}", code))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def test_an_entry_comes_back_from_a_private_file(store):
    key, data = made_up(1)
    assert store.load(key) is None
    store.save(key, data, ROOMY)
    found = store.load(key)
    assert (found.header.name, found.stablehlo) == ("f1/0", "module {}")
    assert found.code == random.Random(1).randbytes(1000)
    assert stat.S_IMODE(store.root.stat().st_mode) == 0o700
    assert stat.S_IMODE(store.path(key).stat().st_mode) == 0o600


def test_every_truncation_and_bit_flip_is_noticed():
    key, data = made_up(1, size=40)
    cut = [data[:length] for length in range(len(data))]
    flipped = [
        data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
        for at in range(len(data))
        for bit in range(8)
    ]
    for damaged in [*cut, *flipped, data + b"\0"]:
        with pytest.raises(Damaged):
            entry.decode(damaged, key)


def test_a_damaged_header_can_still_be_listed(store):
    key, data = made_up(1, size=0)
    store.save(key, data, ROOMY)
    seen = set()
    for at in range(len(data)):
        store.path(key).write_bytes(data[:at] + bytes([data[at] ^ 0x90]) + data[at + 1 :])
        seen.add(type(store.peek(key)))
    assert seen == {Header, type(None)}


def test_an_entry_under_another_name_is_refused():
    with pytest.raises(Damaged, match="another key"):
        entry.decode(made_up(1)[1], made_up(2)[0])


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_used(store, mode):
    key, data = made_up(1)
    store.save(key, data, ROOMY)
    store.root.chmod(mode)
    with pytest.raises(files.Untrusted):
        store.load(key)
    with pytest.raises(files.Untrusted):
        store.save(key, data, ROOMY)


def test_a_file_that_others_can_write_to_is_not_loaded(store):
    key, data = made_up(1)
    store.save(key, data, ROOMY)
    store.path(key).chmod(0o666)
    with pytest.raises(Damaged, match="other users"):
        store.load(key)


def test_a_folder_of_another_user_is_not_trusted(tmp_path):
    theirs = os.stat_result((0o40700, 0, 0, 0, os.geteuid() + 1, 0, 0, 0, 0, 0))
    with pytest.raises(files.Untrusted, match="another user"):
        files.require_private(tmp_path, theirs)


def test_the_least_recently_used_entries_go_first(store):
    entries = [made_up(number) for number in range(5)]
    limit = int(4.5 * len(entries[0][1]))
    for age, (key, data) in enumerate(entries[:4]):
        store.save(key, data, limit)
        os.utime(store.path(key), (age, age))
    store.load(entries[0][0])
    store.save(*entries[4], limit)
    assert {file.key for file in store.files()} == {entries[n][0] for n in (0, 2, 3, 4)}
    store.save(*made_up(9, size=limit), limit)
    assert len(store.files()) == 4


@pytest.mark.parametrize("empty", [Store.clear, lambda store: store.prune(0)])
def test_only_our_own_files_are_deleted(store, tmp_path, empty):
    store.save(*made_up(1), ROOMY)
    (tmp_path / "precious").write_text("x")
    store.path("a" * 64).symlink_to(tmp_path / "precious")
    store.path("b" * 64).mkdir()
    for name in ("notes.dxla", "c" * 64, "x.dxla-tmp"):
        (store.root / name).write_text("x")
    others = {path for path in store.root.iterdir() if path != store.path(made_up(1)[0])}
    assert len(empty(store)) == 1
    assert set(store.root.iterdir()) == others


def test_a_writer_killed_midway_leaves_no_entry(store):
    key, data = made_up(1)
    writer = f"""
import pathlib, resource, signal, sys
from dynaxla.cache.store import Store
assert not {{"torch", "jax"}} & set(sys.modules)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
Store(pathlib.Path({str(store.root)!r})).save({key!r}, {data!r}, 10**9)
"""
    assert subprocess.run([sys.executable, "-c", writer]).returncode == -signal.SIGXFSZ
    [half] = store.root.iterdir()
    assert half.stat().st_size == 500
    assert store.load(key) is None

    store.save(key, data, ROOMY)
    assert store.load(key) and half.exists()
    os.utime(half, (0, 0))
    store.prune(ROOMY)
    assert not half.exists()
