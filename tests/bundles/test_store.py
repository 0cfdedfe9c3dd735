import fcntl
import functools
import json
import math
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import dynaxla
from dynaxla.bundles import replanning, store
from tests.helpers import fails_on_oldest_torch, latest_executable

VERSION_1 = Path(__file__).parent / "version-1"
"""Written by the first release. It is never regenerated: every later release must run it."""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "bundle")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def strictly_read(folder):
    return json.loads((folder / "signature.json").read_text(), parse_constant=pytest.fail)


def test_a_bundle_of_version_1_still_runs():
    bundle = dynaxla.load(VERSION_1)
    table = torch.arange(12.0).view(4, 3) / 10 - 0.5
    for calls, length in enumerate((1, 3, 7), 1):
        tokens = torch.arange(length) % 4
        got = bundle(tokens, scale=2.0)
        rows = table[tokens].erf() * 2
        torch.testing.assert_close(got["joined"], torch.cat([rows, rows.mean(0, keepdim=True)]))
        assert (got["length"], got["calls"].item()) == (length, calls)
    with pytest.raises(IndexError):
        bundle(torch.tensor([4]), scale=2.0)


def test_a_bundle_of_version_1_with_infinity_still_runs(tmp_path):
    path = VERSION_1.with_name("version-1-infinity")
    assert "-Infinity" in (path / "signature.json").read_text()
    dynaxla.load(path).save(tmp_path)
    assert strictly_read(tmp_path)["version"] == 3
    x = torch.randn(3)
    for bundle in map(dynaxla.load, (path, tmp_path)):
        torch.testing.assert_close(bundle(x, -math.inf), (x * 2, math.inf))


def test_a_bundle_of_version_2_still_runs():
    """Written by 0.2.0, and never regenerated."""
    path = VERSION_1.with_name("version-2")
    assert strictly_read(path)["version"] == 2
    bundle, table = dynaxla.load(path), torch.arange(8.0).view(4, 2)
    for rows in (torch.tensor([3, 1]), torch.arange(7) % 4):
        torch.testing.assert_close(bundle(rows, -math.inf), (table[rows] * 2, math.inf))
    with pytest.raises(IndexError):
        bundle(torch.tensor([4, 0]), -math.inf)


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_bundle_of_version_3_runs_by_its_graph_or_else_by_its_programs(is_readable, monkeypatch):
    """Written by 0.3.0, and never regenerated."""
    path = VERSION_1.with_name("version-3")
    assert strictly_read(path)["version"] == 3
    if not is_readable:
        monkeypatch.setattr(replanning, "plan_of", lambda *_: None)
    bundle, weight = dynaxla.load(path), torch.arange(12.0).view(3, 4)
    for rows in (2, 7):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(bundle(x), (x @ weight.T).relu())
    assert (bundle._native is not None) == is_readable and dynaxla.stats().executions == 2


@pytest.mark.slow
def test_a_restart_neither_traces_nor_compiles_and_calls_our_kernels(tmp_path):
    # This brings a rule that the second process lacks, and that no bundle can use.
    dynaxla.from_jax(lambda x: x)
    dynaxla.export(torch.nn.Linear(256, 256), (torch.ones(64, 256),)).save(tmp_path / "bundle")
    before, x = contents(tmp_path / "bundle"), torch.ones(64, 256)
    bundle = dynaxla.load(tmp_path / "bundle")
    bundle(x)
    assert "dynaxla_" in latest_executable().hlo_modules()[0].to_string()
    assert contents(tmp_path / "bundle") == before
    code = (
        "import sys, torch, dynaxla; dynaxla.load(sys.argv[1])(torch.ones(64, 256));"
        "print(dynaxla.stats().xla_compiles, 'torch._dynamo' in sys.modules)"
    )
    command = [sys.executable, "-c", code, tmp_path / "bundle"]
    assert subprocess.check_output(command, text=True).split() == ["0", "False"]


@fails_on_oldest_torch("cannot export a NaN argument")
def test_a_signature_is_json_whatever_its_constants(folder, tmp_path):
    def fill(x, low, missing):
        return x.clamp(min=low).where(x > 0, missing), math.inf, -math.inf, "inf"

    x = torch.randn(5)
    exported = dynaxla.export(fill, (x, -math.inf, math.nan))
    json.dumps(exported.signature, allow_nan=False)
    exported.save(tmp_path / "new")
    assert strictly_read(tmp_path / "new")["version"] == 3
    for bundle in (exported, dynaxla.load(tmp_path / "new")):
        *got, text = bundle(x, -math.inf, math.nan)
        torch.testing.assert_close(got, fill(x, -math.inf, math.nan)[:3], equal_nan=True)
        assert text == "inf"
        with pytest.raises(dynaxla.DynaxlaError, match="low was fixed at -inf"):
            bundle(x, math.inf, math.nan)
        with pytest.raises(dynaxla.DynaxlaError, match="missing was fixed at nan"):
            bundle(x, -math.inf, 0.0)
    dynaxla.load(folder).save(folder)
    assert strictly_read(folder)["version"] == 3


@pytest.mark.parametrize("depth", [256, 900, 100_000])
def test_deep_nesting_is_refused(folder, depth):
    bundle, path = dynaxla.load(folder), folder / "signature.json"
    path.write_text(path.read_text().replace("{", f'{{"deep": {"[" * depth}{"]" * depth},', 1))
    with pytest.raises(dynaxla.DynaxlaError, match="json is nested more than 256 levels"):
        dynaxla.load(folder)
    with pytest.raises(dynaxla.DynaxlaError, match="which saving would delete"):
        bundle.save(folder)


def test_a_bundle_too_deep_to_load_is_not_exported():
    def nest(x):
        return functools.reduce(lambda inner, _: {"in": inner}, range(90), x + 1)

    with pytest.raises(dynaxla.DynaxlaError, match="signature is nested more than 256 levels"):
        dynaxla.export(nest, (torch.ones(2),))


def test_an_unknown_home_is_named(folder):
    for use in (dynaxla.load, dynaxla.load(folder).save):
        with pytest.raises(dynaxla.DynaxlaError, match="~no-such-user names no user's home"):
            use("~no-such-user/bundle")


def test_any_damage_is_reported(folder):
    rng = random.Random(0)
    for name, whole in contents(folder).items():
        position = rng.randrange(len(whole))
        flipped = whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :]
        for damaged in (b"", whole[: len(whole) // 2], flipped):
            (folder / name).write_bytes(damaged)
            with pytest.raises(dynaxla.DynaxlaError, match=f"damaged: {name}"):
                dynaxla.load(folder)
        (folder / name).unlink()
        with pytest.raises(dynaxla.DynaxlaError, match=name):
            dynaxla.load(folder)
        (folder / name).write_bytes(whole)
    assert dynaxla.load(folder).signature["sizes"]["length"]["buckets"] == [4, 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "format version 4, .* install a newer dynaxla"),
        ({"sizes": {}}, "signature.json does not match its checksum"),
        ({"format": "other"}, "is not a bundle"),
    ],
)
def test_a_changed_signature_is_refused(folder, change, message):
    path = folder / "signature.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(dynaxla.DynaxlaError, match=message):
        dynaxla.load(folder)


def test_a_missing_bundle_is_named(tmp_path):
    with pytest.raises(dynaxla.DynaxlaError, match="nothing is not a bundle: there is no such"):
        dynaxla.load(tmp_path / "nothing")


@pytest.mark.parametrize("step", ["write", "rename"])
def test_a_failed_save_leaves_what_was_there(folder, tmp_path, monkeypatch, step):
    bundle, before = dynaxla.load(folder), contents(folder)
    rename = Path.rename

    def fail(*arguments):
        raise OSError("No space left on device")

    def fail_at_the_last_rename(path, target):
        return fail() if path.suffix == ".partial" else rename(path, target)

    if step == "write":
        monkeypatch.setattr(safetensors.torch, "save_file", fail)
    else:
        monkeypatch.setattr(Path, "rename", fail_at_the_last_rename)
    for target in (folder, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            bundle.save(target)
    assert contents(folder) == before
    assert os.listdir(tmp_path) == ["bundle"]


def test_saving_replaces_a_bundle_and_nothing_else(folder, tmp_path):
    bundle = dynaxla.export(torch.nn.Tanh(), (torch.ones(2),))
    (folder / "notes.txt").write_text("mine")
    for target, message in [(folder, "holds notes.txt"), (folder / "notes.txt", "is a file")]:
        with pytest.raises(dynaxla.DynaxlaError, match=message):
            bundle.save(target)
    assert (folder / "notes.txt").read_text() == "mine"

    (folder / "notes.txt").unlink()
    bundle.save(folder)
    files = ["graph.json", "program-0.mlirbc", "signature.json", "weights.safetensors"]
    assert sorted(contents(folder)) == files
    assert os.listdir(tmp_path) == ["bundle"]
    torch.testing.assert_close(dynaxla.load(folder)(torch.ones(2)), torch.ones(2).tanh())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("signature.json", "limit of 256 MiB"),
        ("program-0.mlirbc", "limit of 2048 MiB"),
        ("weights.safetensors", "cannot be read"),
    ],
)
def test_a_huge_file_is_refused_unread(folder, name, cause):
    os.truncate(folder / name, 3 << 30)  # Sparse.
    with pytest.raises(dynaxla.DynaxlaError, match=f"damaged: {name} .*{cause}"):
        dynaxla.load(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": "2"}, "malformed.*version"),
        ({"inputs": None}, "malformed.*inputs"),
        ({"programs": []}, "does not list its files"),
        ({"files": {"weights.safetensors": ""}}, "does not list its files"),
        ({"operands": [{"weight": "absent"}]}, "lacks absent"),
    ],
)
def test_an_odd_signature_with_the_right_checksum_is_refused(folder, change, cause):
    document = strictly_read(folder) | change
    document["sha256"] = store._own_digest(document)
    (folder / "signature.json").write_text(json.dumps(document))
    with pytest.raises(dynaxla.DynaxlaError, match=cause):
        dynaxla.load(folder)


def test_a_bad_limit_is_named_on_loading(monkeypatch):
    monkeypatch.setenv("DYNAXLA_POOL_SIZE", "lots")
    with pytest.raises(dynaxla.OptionError, match="DYNAXLA_POOL_SIZE must be"):
        dynaxla.load(VERSION_1)


def test_saving_works_where_only_writable_files_can_be_synced(folder, monkeypatch):
    """As on Windows."""
    synced = []

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(9, "Bad file descriptor")
        synced.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    dynaxla.load(folder).save(folder)
    assert len(synced) == len(contents(folder)) and dynaxla.load(folder)


def test_saving_keeps_a_folder_private_and_removes_what_a_killed_save_left(folder, tmp_path):
    (tmp_path / ".bundle.abcd1234.dxla-tmp").mkdir(0o700)
    folder.chmod(0o700)
    dynaxla.load(folder).save(folder)
    assert os.listdir(tmp_path) == ["bundle"] and folder.stat().st_mode & 0o777 == 0o700
