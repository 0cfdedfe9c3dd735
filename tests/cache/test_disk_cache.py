"""Compiled functions and the store. Resetting Dynamo stands in for a new process."""

import errno
import os
import platform
import warnings

import pytest
import torch

import dynaxla
from dynaxla.cache import folder, keys
from dynaxla.cache.store import Store
from dynaxla.compat import serialized
from dynaxla.compiler import disk
from dynaxla.targets.cpu import host
from tests.helpers import on_xla

X = torch.linspace(-1, 1, 6).view(2, 3)


def double(x):
    return x.sin() * 2


def afresh(fn=double, *args, **options):
    """Compile and check `fn` as a new process would, and return (compilations, disk hits)."""
    torch._dynamo.reset()
    dynaxla.reset_stats()
    args = args or (X,)
    torch.testing.assert_close(on_xla(fn, **options)(*args), fn(*args), equal_nan=True)
    return dynaxla.stats().xla_compiles, dynaxla.stats().disk_hits


def only_entry():
    store = Store(folder.location())
    [file] = store.files()
    return store.path(file.key)


def test_names_and_lines_are_not_part_of_the_key():
    assert afresh() == (1, 0)
    assert afresh(lambda other: other.sin() * 2) == (0, 1)
    assert afresh(verify=True) == (0, 1)


def test_whatever_changes_the_code_is_part_of_the_key():
    square = torch.rand(3, 3)
    variants = [
        (lambda x: 1 / (x * 0.0), X),
        (lambda x: 1 / (x * -0.0), X),
        (lambda x: 1 / (x * 0.0), X.double()),
        (lambda x: x.sum(0), square),
        (lambda x: x.sum(1), square),
        (lambda x: x.sum(1), square.T),
        (lambda x: x.sin() - x, X),
        (lambda x: x - x.sin(), X),
    ]
    assert [afresh(*variant) for variant in variants] == [(1, 0)] * len(variants)


def test_a_literal_inside_a_branch_is_part_of_the_key():
    def with_literal(last):
        def branchy(x):
            return torch.cond(
                x.sum() > -1, lambda y: y + torch.tensor([1, 2, last]), torch.neg, [x]
            )

        return branchy

    assert afresh(with_literal(3.0)) == afresh(with_literal(4.0)) == (1, 0)


def test_a_stored_executable_still_raises():
    def pick(x, index):
        return x[index]

    afresh(pick, X, torch.tensor([1]))
    assert afresh(pick, X, torch.tensor([1])) == (0, 1)
    with pytest.raises(IndexError):
        on_xla(pick)(X, torch.tensor([7]))


@pytest.mark.parametrize(
    ("part", "target", "name", "value"),
    [
        ("dynaxla", keys, "SOURCE", "other"),
        ("XLA_FLAGS", keys, "_xla_flags", lambda: "--xla_cpu_max_isa=AVX"),
        ("cpu", host, "identity", lambda: "other"),
        ("jaxlib", serialized, "JAXLIB_VERSION", "0.0"),
    ],
)
def test_a_miss_names_the_part_that_differs(monkeypatch, part, target, name, value):
    afresh()
    torch._dynamo.reset()
    monkeypatch.setattr(target, name, value)
    assert f"the nearest entry differs in {part}\n" in f"{dynaxla.explain(on_xla(double), X)}\n"


def test_a_damaged_entry_is_rebuilt():
    afresh()
    whole = only_entry().read_bytes()
    for damaged in (whole[:-1], whole[:-99] + bytes([whole[-99] ^ 4]) + whole[-98:], b""):
        only_entry().write_bytes(damaged)
        assert afresh() == (1, 0)
    assert afresh() == (0, 1)


def test_the_cache_can_be_turned_off(monkeypatch, tmp_path):
    assert afresh(cache=False) == (1, 0)
    with torch.compiler.config.patch(force_disable_caches=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert afresh() == (1, 0)
    monkeypatch.setenv("DYNAXLA_CACHE", "0")
    assert afresh() == (1, 0)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("DYNAXLA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert folder.location().name == "dynaxla"
    assert folder.location().is_relative_to(tmp_path)


def test_the_size_limit_holds(monkeypatch):
    afresh()
    monkeypatch.setenv("DYNAXLA_CACHE_SIZE", str(int(1.5 * only_entry().stat().st_size)))
    assert afresh(lambda x: x.sin() * 3) == (1, 0)
    assert only_entry()
    assert afresh(lambda x: x.sin() * 3) == (0, 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_one_warning(monkeypatch, code):
    afresh()
    replace = os.replace

    def refuse(source, target):
        if str(target).endswith(".dxla"):
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(dynaxla.DynaxlaWarning, match=os.strerror(code)) as caught:
        assert afresh(lambda x: x + 1) == afresh(lambda x: x + 2) == (1, 0)
        assert afresh() == (0, 1)
    assert len(caught) == 1
    assert list(folder.location().iterdir()) == [only_entry()]


def test_a_file_in_the_folders_place_costs_one_warning():
    folder.location().write_text("mine")
    with pytest.warns(dynaxla.DynaxlaWarning) as caught:
        assert afresh() == afresh() == (1, 0)
    assert len(caught) == 1
    assert folder.location().read_text() == "mine"


def test_nothing_is_loaded_from_a_shared_folder():
    afresh()
    folder.location().chmod(0o777)
    with pytest.warns(dynaxla.DynaxlaWarning, match="other users can write") as caught:
        assert afresh() == (1, 0)
    assert len(caught) == 1


def test_delivered_artifacts_are_checked_like_any_entry(monkeypatch, tmp_path):
    torch.compiler._cache.CacheArtifactManager.clear()
    afresh()
    archive, _ = torch.compiler.save_cache_artifacts()
    disk.current().store.clear()
    torch.compiler.load_cache_artifacts(archive)
    [delivered] = tmp_path.glob("torch-cache/aotautograd/dynaxla-*/*")
    delivered.parent.chmod(0o777)
    assert afresh() == (1, 0)

    disk.current().store.clear()
    delivered.parent.chmod(0o700)
    delivered.write_bytes(delivered.read_bytes()[:-1])
    assert afresh() == (1, 0)


def test_without_cpuinfo_the_key_names_the_processor_and_not_the_host(monkeypatch):
    def absent(*_, **__):
        raise FileNotFoundError

    def facts(name, capabilities):
        monkeypatch.setattr(platform, "node", lambda: name)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
        return host._facts.__wrapped__()

    monkeypatch.setattr(host, "open", absent, raising=False)
    m1 = {"cpu_name": "Apple M1", "neon": True, "bf16": False, "num_logical_cores": 8}
    assert facts("one", m1) == facts("other", m1 | {"num_logical_cores": 4})
    assert facts("one", m1) != facts("one", m1 | {"bf16": True})
