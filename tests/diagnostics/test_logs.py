"""What TORCH_LOGS=recompiles adds, the one warning, and the remedies."""

import dataclasses
import logging
import re
import warnings

import pytest
import torch

import dynaxla
from dynaxla.diagnostics import recompiles
from dynaxla.lowering.table import RULES
from tests.helpers import on_xla


@pytest.fixture
def logged():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    torch._logging.set_logs(recompiles=True)
    recompiles.recompiles_log.addHandler(handler)
    yield lines
    recompiles.recompiles_log.removeHandler(handler)
    torch._logging.set_logs()


def pool(tokens):
    return tokens.cos().sum(0)


def test_a_new_bucket_is_logged_in_the_users_terms(logged):
    compiled = on_xla(pool, dynamic=True, buckets=[8, 32])
    for length in (5, 7, 20, 21):
        compiled(torch.ones(length))
    [line] = logged
    assert re.fullmatch(
        r"dynaxla: XLA compiled pool/0 \(.*test_logs.py:\d+\) in [\d.]+ s, "
        r"for axis 0 of tokens: bucket 8 -> bucket 32 \(size 20\)",
        line,
    )


def test_the_log_says_why_a_symbol_stays_exact(logged, monkeypatch):
    rule = RULES["aten.cos.default"]

    def asks_the_size(op, x):
        int(op.shape[0])
        return rule.function(op, x)

    monkeypatch.setitem(
        RULES, "aten.cos.default", dataclasses.replace(rule, function=asks_the_size)
    )
    compiled = on_xla(pool, dynamic=True)
    compiled(torch.ones(5)), compiled(torch.ones(6))
    [line] = logged
    assert re.search(r"size 5 -> size 6 \(stays exact: aten.cos.*tokens.cos\(\)", line)


def test_only_endless_recompiling_is_heard_and_only_once(capfd):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        padded = on_xla(pool, dynamic=True)
        for length in range(2, 300, 7):
            padded(torch.ones(length))
        assert not [w for w in caught if w.category is dynaxla.DynaxlaWarning]
        exact = on_xla(pool, dynamic=True, shapes="exact")
        for length in range(2, 15):
            exact(torch.ones(length))
    [warning] = [w for w in caught if w.category is dynaxla.DynaxlaWarning]
    assert re.match("pool keeps recompiling.*axis 0 of tokens.*'bucket'", str(warning.message))
    assert warning.filename == __file__
    assert capfd.readouterr() == ("", "")


def test_endless_guard_sets_get_advice_too():
    compiled = on_xla(lambda x, label: x + len(label))
    with torch._dynamo.config.patch(recompile_limit=3):
        compiled(torch.ones(1), "a"), compiled(torch.ones(1), "bb")
        with pytest.warns(dynaxla.DynaxlaWarning, match="3 guard sets.*keep label the same"):
            compiled(torch.ones(1), "ccc")


@pytest.mark.parametrize(
    ("second", "remedy"),
    [
        ((torch.ones(5, 3), 2), "mark_dynamic(x, 0)"),
        ((torch.ones(1, 3), 2), "mark_unbacked(x, 0)"),
        ((torch.ones(2, 3).double(), 2), "convert it to float32"),
        ((torch.ones(3, 2).T, 2), "x.contiguous()"),
        ((torch.ones(2, 3, 1), 2), "one number of axes"),
        ((torch.ones(2, 3), 3), "pass n as a tensor"),
    ],
)
def test_dynamos_reasons_get_concrete_remedies(second, remedy):
    compiled = on_xla(lambda x, n: x * n)
    compiled(torch.ones(2, 3), 2)
    [graph] = dynaxla.explain(compiled, *second).graphs
    assert remedy in graph.remedy
