"""The entries that are known to differ from eager on a CPU, as strict expected failures."""

import torch

from tests.conformance.judge import FAILURES
from tests.conformance.suites import SUITES

_INEXACT_IN_EAGER = "Eager's is up to 1e-6 from SciPy's value, and dynaxla's within 1e-13."
_OTHER_STRIDES = "The device has the strides of torch's shape function, or dense ones."
_STRIDED = (
    "nonzero_static",
    "nn.functional.max_unpool2d",
    "nn.functional.max_unpool2d.grad",
    "linalg.lstsq",
    "linalg.lstsq.grad_oriented",
)
CAUSES = {
    **{
        (suite, entry): _OTHER_STRIDES
        for suite in ("device", "device-gradients")
        for entry in _STRIDED
    },
    ("dynamic", "mode"): "The most frequent value occurs twice, and dynaxla gives its other index.",
    **{("float64", f"special.bessel_{kind}"): _INEXACT_IN_EAGER for kind in ("j0", "j1", "y1")},
}
"""By suite and entry. Each excuses a wrong value or else wrong strides, and never an error."""
# With AVX2 it stays within the bound.
if torch.backends.cpu.get_cpu_capability() == "AVX512":
    CAUSES["device-gradients", "linalg.householder_product"] = (
        "Each op agrees with eager, but their rounding adds up to 2.1 times eager's error."
    )


def surprise(suite, entry, verdict, device="cpu"):
    """Why this verdict fails the sweep, or None."""
    if device != "cpu" or (suite, entry) not in CAUSES:
        return f"{verdict.status}, without a known cause" if verdict.status in FAILURES else None
    kind = "strides" if CAUSES[suite, entry] is _OTHER_STRIDES else "wrong"
    if verdict.status == kind:
        return None
    # A quick look may leave out the sample that differs.
    if verdict.status in FAILURES or verdict.cap >= SUITES[suite].cap:
        return f"{verdict.status}, but tests/conformance/expected.py expects {kind}"
    return None
