"""`dynaxla cache export` and `import`."""

import dataclasses
import hashlib
import io
import zipfile

import pytest
import torch

import dynaxla
from dynaxla.cache import entry, folder
from dynaxla.cache.store import Store
from tests.cli.test_commands import as_json, command
from tests.helpers import check


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """An archive of one real entry and two foreign ones. The cache folder is then a new one."""
    check(torch.sin, torch.ones(3))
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


def test_an_imported_cache_is_warm_and_foreign_entries_are_skipped(exported, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DYNAXLA_CACHE_SIZE", "1")
        assert "skipped 3 entries: it does not fit" in command("cache", "import", str(exported))
    output = command("cache", "import", str(exported))
    assert "imported 1 entry" in output
    assert "another CPU (elsewhere; here" in output and "another version of jaxlib" in output
    torch._dynamo.reset()
    check(torch.sin, torch.ones(3))
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits) == (1, 1)


def with_member(data, name, content):
    """With a checksum that is right again."""
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as archive:
        archive.writestr(name, content)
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
    assert "cannot write" in command("cache", "export", str(tmp_path / "new" / "x"), status=1)
