import json
import re
from pathlib import Path

import numpy as np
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
        *(({"buckets": b}, "positive integers") for b in (True, 0, 2.5, "8k", [[8]], iter([8]))),
        ({"buckets": "512,1,024"}, "without a thousands separator"),
        ({"buckets": "{[1]: 2}"}, "a dict from axes"),
        *(({"xla_flags": f}, "a list of flags") for f in (3, [3], {"a": None}, "=1", "'", "{a")),
        *(({"mesh": mesh}, "positive sizes") for mesh in (4, "2x4", "a=0", {"a": 1.5})),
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


FLAGS = {"xla_a": False, "xla_b": "x,y", "xla_c": -3}
SPELLINGS = [
    ("buckets", [8], [8, "8", 8.0, np.int64(8), torch.tensor(8), {8}, "[8]"]),
    ("buckets", [8, 16], [range(8, 17, 8), torch.tensor([16, 8]), "8;16", "8 16,", "{8, 16}"]),
    ("buckets", {"x[1]": [8]}, [{"x[1]": 8}, '{"x[1]": 8}', "{'x[1]': (8,)}"]),
    ("xla_flags", {"xla_a": True}, ["--xla_a", ["xla_a"], {"--xla_a": np.True_}]),
    ("xla_flags", FLAGS, [["--xla_a=false", "--xla_b=x,y", "--xla_c=-3"], [*FLAGS.items()]]),
    ("xla_flags", FLAGS, [json.dumps(FLAGS), repr(FLAGS), "xla_a=False, xla_b=x,y,xla_c = -3,"]),
    ("xla_flags", FLAGS, ["--xla_a false --xla_b 'x,y'\n--xla_c -3"]),
    ("mesh", {"null": 2, "b": 4}, ["null=2,b=4", "{null: 2, b: 4}", '{"null": 2, "b": 4.0}']),
    ("mesh", {"a": 2}, [[("a", 2)], {"a": np.int32(2)}]),
    ("device", "cuda:1", [torch.device("cuda:1"), "GPU:1"]),
    ("freeze", True, [1, np.True_, "Y", "TRUE"]),
]


@pytest.mark.parametrize(("name", "clean", "typed"), SPELLINGS)
def test_an_option_as_people_type_it(monkeypatch, name, clean, typed):
    want = resolve({name: clean})
    assert want != Options()
    assert [resolve({name: value}) for value in typed] == [want] * len(typed)
    for text in (value for value in typed if isinstance(value, str)):
        for quote in ("", '"'):
            monkeypatch.setenv(f"DYNAXLA_{name.upper()}", f"{quote}{text}{quote}\r")
            assert resolve() == want


def test_none_is_a_value_of_every_option(monkeypatch):
    assert resolve(dict.fromkeys(options._PARSERS)) == Options()
    assert resolve({"buckets": [], "xla_flags": "", "shapes": "exact"}) == Options(shapes="exact")
    for name, text in {"CACHE": "0", "BUCKETS": "8", "DEVICE": "None", "REPRO_DIR": "none"}.items():
        monkeypatch.setenv(f"DYNAXLA_{name}", text)
    assert resolve({"cache": None, "buckets": None}) == Options(cache=False)


def test_typed_options_reach_xla():
    typed = {"buckets": 8, "xla_flags": ["--xla_cpu_enable_fast_math=false"], "repro_dir": None}
    fast = on_xla(torch.neg, dynamic=True, **typed, **{"max-autotune": False})
    for length in (3, 7):
        assert fast(torch.ones(length)).tolist() == [-1] * length
    assert dynaxla.stats().xla_compiles == 1


@pytest.mark.parametrize("name", sorted(options._VARIABLES))
def test_a_bad_variable_is_named_before_anything_is_compiled(monkeypatch, name):
    monkeypatch.setenv(name, "~lots!")
    with pytest.raises((dynaxla.OptionError, OSError), match=f"{name} must be"):
        folder.location() if name == "DYNAXLA_CACHE_DIR" else resolve()


@pytest.mark.parametrize(
    ("text", "size"),
    {
        "0": 0,
        "1,500": 1500,
        "1_500": 1500,
        "2e9": 2 * 10**9,
        ".5g": 1 << 29,
        "1.5 MiB": 3 << 19,
    }.items(),
)
def test_sizes_take_units(text, size):
    assert options.parse_bytes(text) == size


@pytest.mark.parametrize("text", ["1,5G", "0,500G", "-1", "G", "1e999", "50%"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(ValueError, match="such as 500M"):
        options.parse_bytes(text)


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
