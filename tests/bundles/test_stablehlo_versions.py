"""Rules serialize, each for the oldest StableHLO that has its ops. The sweep covers the rest."""

import torch

import dynaxla
from dynaxla.compat.operators import operator_of
from dynaxla.lowering import all_rules  # noqa: F401
from dynaxla.lowering.table import RULES


def pointwise_calls():
    """Each pointwise overload with a rule that takes tensors alone, with operands that suit it."""
    aten = torch.ops.aten
    for name in sorted(RULES):
        namespace, packet, overload = [*name.split("."), "", ""][:3]
        op = getattr(getattr(aten, packet, None), overload, None) if namespace == "aten" else None
        if op is None or torch.Tag.pointwise not in op.tags:
            continue
        count = sum(parameter.is_operand for parameter in operator_of(op).parameters)
        for dtype in (torch.float32, torch.int64):
            try:
                op(*[torch.ones(2, dtype=dtype)] * min(count, 2))
            except (RuntimeError, TypeError):
                continue
            yield op, dtype, min(count, 2)
            break


def test_every_pointwise_rule_can_be_exported():
    calls = list(pointwise_calls())

    def apply(floats, integers):
        operand = {torch.float32: floats, torch.int64: integers}
        return [op(*[operand[dtype]] * count) for op, dtype, count in calls]

    bundle = dynaxla.export(apply, (torch.ones(2), torch.ones(2, dtype=torch.int64)))
    assert len(bundle.signature["outputs"]) >= len(calls) > 100


def test_a_bundle_needs_the_oldest_version_that_serves(capfd):
    x = torch.randn(5)
    for function, version in ((torch.neg, "1.0.0"), (torch.tan, "1.4.0")):
        bundle = dynaxla.export(function, (x,))
        assert bundle.signature["stablehlo_version"] == version
        torch.testing.assert_close(bundle(x), function(x))
    assert "error" not in capfd.readouterr().err
