"""The entries that are known to differ from eager on a CPU, as strict expected failures."""

from tests.conformance.judge import FAILURES
from tests.conformance.suites import SUITES

_INEXACT_IN_EAGER = "Eager's is up to 1e-6 from SciPy's value, and dynaxla's within 1e-13."
CAUSES = {
    ("dynamic", "mode"): "The most frequent value occurs twice, and dynaxla gives its other index.",
    **{("float64", f"special.bessel_{kind}"): _INEXACT_IN_EAGER for kind in ("j0", "j1", "y1")},
}
"""By suite and entry. Each excuses a wrong value, and never an error, a crash or wrong strides."""


def surprise(suite, entry, verdict, device="cpu"):
    """Why this verdict fails the sweep, or None."""
    if device != "cpu" or (suite, entry) not in CAUSES:
        return f"{verdict.status}, without a known cause" if verdict.status in FAILURES else None
    if verdict.status == "wrong":
        return None
    # A quick look may leave out the sample that differs.
    if verdict.status in FAILURES or verdict.cap >= SUITES[suite].cap:
        return f"{verdict.status}, but tests/conformance/expected.py expects a wrong value"
    return None
