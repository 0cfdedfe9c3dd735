import re
from pathlib import Path

import pytest
import torch

import dynaxla
from dynaxla import options
from dynaxla.cache import folder
from dynaxla.options import Options, resolve
from tests.helpers import check, on_xla


def test_an_option_beats_its_variable_which_beats_the_default(monkeypatch):
    assert resolve() == Options()
    monkeypatch.setenv("DYNAXLA_FALLBACK", "error")
    monkeypatch.setenv("DYNAXLA_BUCKETS", "128, 32")
    monkeypatch.setenv("DYNAXLA_VERIFY", "1")
    monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", "1")
    assert resolve({"fallback": "allow"}) == Options(
        buckets=(32, 128), verify=True, functionalize=False
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"bucket": [8]}, "did you mean 'buckets'"),
        ({"fallback": "warn"}, "'allow' or 'error', not 'warn'"),
        ({"buckets": [0]}, "positive integers"),
        ({"buckets": 8}, "a list"),
        ({"cache": "/some/folder"}, "True or False"),
        ({"VERIFY ": True}, "did you mean 'verify'"),
        (["verify"], "must be a dict"),
        ({"repro_dir": "~no-such-user/out"}, "names no user's home"),
        ({"repro_dir": True}, "path of a folder"),
        ({"shapes": "exact", "buckets": [8]}, "contradicts"),
    ],
)
def test_a_bad_option_says_what_is_wanted(given, message):
    with pytest.raises(dynaxla.OptionError, match=message):
        resolve(given)


@pytest.mark.parametrize(
    "name", ["DYNAXLA_SHAPES", "DYNAXLA_CACHE", "DYNAXLA_CACHE_SIZE", "DYNAXLA_MAX_EXECUTABLES"]
)
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "-1")
    with pytest.raises(Exception, match=f"{name} must be"):
        on_xla(torch.neg)(torch.ones(2))


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("1500", 1500), ("2G", 2 << 30), (" 1.5 MiB", 3 << 19)]
)
def test_sizes_take_units(text, size):
    assert options.parse_bytes(text) == size


def test_case_and_blanks_do_not_matter(monkeypatch, tmp_path):
    given = {"FALLBACK": "Error", "RANDOM": " EAGER\n", "VERIFY": " On ", "BUCKETS": "[8, 4]\n"}
    given |= {"SHAPES": " ", "CACHE": "", "CACHE_SIZE": " ", "CACHE_DIR": f" {tmp_path} "}
    for name, text in given.items():
        monkeypatch.setenv(f"DYNAXLA_{name}", text)
    assert resolve() == Options(fallback="error", random="eager", verify=True, buckets=(4, 8))
    assert resolve({"shapes": "Exact "}, mode="Default").shapes == "exact"
    assert options.cache_size_limit() == options.DEFAULT_CACHE_SIZE
    assert folder.location() == tmp_path


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("DYNAXLA_VERFY", "DYNAXLA_VERIFY"),
        ("dynaxla_cache", "DYNAXLA_CACHE"),
        ("DYNAXL_CACHE_DIR", "DYNAXLA_CACHE_DIR"),
        ("XLA_DISABLE_FUNCTIONALISATION", "XLA_DISABLE_FUNCTIONALIZATION"),
    ],
)
def test_a_mistyped_variable_warns_once(monkeypatch, typo, meant):
    monkeypatch.setenv(typo, "1")
    monkeypatch.setenv("XLA_CACHE_DIR", "another project's")
    options.forget_said()
    with pytest.warns(dynaxla.DynaxlaWarning, match=f"{typo}; did you mean {meant}[?]") as caught:
        assert resolve() == resolve() == Options()
    assert len(caught) == 1


def test_every_documented_variable_is_known(monkeypatch):
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    for name in re.findall(r"DYNAXLA_[A-Z_]+", "".join(page.read_text() for page in pages)):
        monkeypatch.setenv(name, "")
    assert not options.mistyped_variables()


def test_a_cache_folder_under_an_unknown_home_only_warns(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DYNAXLA_CACHE_DIR", "~no-such-user/cache")
    with pytest.warns(dynaxla.DynaxlaWarning, match="DYNAXLA_CACHE_DIR.*names no user's home"):
        check(torch.neg, torch.ones(2))
    assert not list(tmp_path.glob("~*"))


def test_torchs_modes_are_accepted():
    compiled = torch.compile(torch.neg, backend="dynaxla", mode="max-autotune")
    assert compiled(torch.ones(1)).item() == -1
    assert dynaxla.stats().executions == 1
    with pytest.raises(dynaxla.OptionError, match="unknown mode"):
        resolve(mode="fastest")
