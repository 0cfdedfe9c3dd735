"""A fixed slice of the sweep, and tests that the sweep can tell right from wrong."""

import pytest
import torch

from dynaxla import hlo
from dynaxla.frontend.decompositions import decompositions
from dynaxla.lowering.rules.reductions import trace
from dynaxla.lowering.table import RULES, Rule
from tests.conformance.compare import Mismatch, compare
from tests.conformance.core_aten import WITHOUT_RULE, core_ops
from tests.conformance.expected import CAUSES, surprise
from tests.conformance.judge import Verdict
from tests.conformance.suites import SUITES
from tests.helpers import slow_except

SLICE = {
    "float32": """
        add div.floor_rounding sum var_mean cummax logcumsumexp sort topk nanmedian mode
        searchsorted index_put masked_scatter scatter_reduce.mean roll diag_embed linspace
        fft.irfft2 fft.fftn histc special.legendre_polynomial_p multinomial
        nn.functional.pixel_shuffle nn.functional.max_unpool2d
    """,
    "gradients": """
        cdist index_reduce.amax take nn.functional.grid_sample nn.functional.embedding_bag
        nn.functional.adaptive_avg_pool2d nn.functional.adaptive_max_pool2d nn.functional.avg_pool2d
        nn.functional.max_pool2d nn.functional.fractional_max_pool2d nn.functional.pad.reflect
        _upsample_bilinear2d_aa nn.functional.batch_norm nn.functional.group_norm
        nn.functional.cross_entropy nn.functional.huber_loss nn.functional.binary_cross_entropy
        nn.functional.glu nn.functional.prelu nn.functional.unfold
    """,
    "int64": "gcd pow remainder median isin",
    "errors": "gather index_add",
    "dynamic": "sort topk roll cumsum scatter_reduce.sum",
    "export": "topk fft.rfft nn.functional.conv2d",
    "modules": "nn.Bilinear nn.GRUCell",
    "optimizers": "AdamW",
    "bool": "cummax scatter_add",
    "bfloat16": "nn.functional.layer_norm topk",
    "float64": "polygamma.polygamma_n_2",
    "complex64": "std",
    "float16": "nextafter",
}
ENTRIES = [(suite, name) for suite, names in SLICE.items() for name in names.split()]
QUICK = [(suite, name) for suite, names in SLICE.items() for name in names.split()[:3]]
# The host answers these from the tensor's metadata, or reads the scalar.
HOST_QUERIES = ("aten.sym_", "aten._local_scalar_dense.")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("suite", "entry"), slow_except(ENTRIES, *QUICK))
def test_entry_matches_eager_wholly_on_xla(suite, entry):
    verdict = SUITES[suite].run(entry, cap=1 if suite == "optimizers" else 2)
    # A malformed call is handed to ATen, which raises.
    assert verdict.status in (("xla", "aten") if suite == "errors" else ("xla",)), verdict


def test_only_explained_entries_may_fail_and_they_must():
    assert all(entry in SUITES[suite].entries for suite, entry in CAUSES)
    known = "dynamic", "mode"
    assert not surprise(*known, Verdict("wrong"))
    assert not surprise(*known, Verdict("xla", cap=2))
    assert not surprise("float32", "add", Verdict("xla"))
    assert surprise(*known, Verdict("xla"))
    assert surprise(*known, Verdict("crash", cap=2))
    assert surprise(*known, Verdict("wrong"), "cuda")
    assert surprise("float32", "add", Verdict("wrong"))


def test_core_aten_is_covered():
    def is_covered(op):
        splits_itself = op._can_decompose()
        # `nonzero` is counted first, and then lowered as `nonzero_static`.
        name = str(op).replace("nonzero.", "nonzero_static.")
        return name in RULES or op in decompositions() or splits_itself

    missing = {str(op) for op in core_ops() if not is_covered(op)}
    assert {name for name in missing if not name.startswith(HOST_QUERIES)} == set(WITHOUT_RULE)
    assert len(core_ops()) > 150 and len(WITHOUT_RULE) <= 10


def test_the_sweep_sees_a_wrong_rule_and_a_missing_one(monkeypatch):
    monkeypatch.setitem(RULES, "aten.sin.default", Rule(lambda op, x: x, frozenset(), False))
    monkeypatch.delitem(RULES, "aten.cos.default")
    assert SUITES["float32"].run("sin").status == "wrong"
    assert SUITES["float32"].run("cos").fallbacks == ["aten.cos.default"]


def test_the_dynamic_suite_sees_padding_that_leaks(monkeypatch):
    def leaky_trace(op, x):
        return hlo.reduce_sum(x.buffer, [0, 1]) * 0 + trace(op, x)

    monkeypatch.setitem(RULES, "aten.trace.default", Rule(leaky_trace, frozenset(), False))
    assert SUITES["dynamic"].run("trace").status == "wrong"


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda x: x * 1.001, "wrong"),
        (lambda x: x.where(x < 5, torch.nan), "wrong"),
        (lambda x: x.double(), "wrong"),
        (lambda x: x.t().contiguous().t(), "strides"),
    ],
)
def test_a_small_difference_is_a_mismatch(change, kind):
    x = torch.arange(6.0).view(2, 3)
    with pytest.raises(Mismatch) as caught:
        compare({"result": change(x)}, {"result": x}, lambda: {"result": x.double()})
    assert caught.value.kind == kind
