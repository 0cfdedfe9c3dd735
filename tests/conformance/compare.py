"""What it takes to match eager."""

import torch
from torch.utils._pytree import tree_leaves

from tests.helpers import significant_strides

# (rtol, atol). float32 has those of Inductor's sweep of op_db, the others torch.testing's.
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-5, 1.5e-5),
    torch.float64: (1e-7, 1e-7),
}
ERROR_RATIO = 2
"""Beyond the tolerance, a result may be this many times as far from float64 as eager's is."""


class Mismatch(Exception):
    def __init__(self, kind, detail):
        super().__init__(detail)
        self.kind = kind


def _dense(tensor):
    tensor = tensor.detach()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _as_accurate(got, want, exact, rtol, atol):
    if not isinstance(exact, torch.Tensor) or exact.shape != want.shape:
        return False
    wide = torch.complex128 if want.is_complex() else torch.float64
    got, want, exact = (_dense(t).to(wide) for t in (got, want, exact))
    eager_error = (want - exact).abs().nan_to_num(0, 0, 0).max().item()
    near_eager = torch.isclose(got, want, rtol, atol, equal_nan=True)
    near_exact = torch.isclose(got, exact, rtol, atol + ERROR_RATIO * eager_error)
    return bool((near_eager | near_exact).all())


def _compare_values(got, want, exact):
    rtol, atol = TOLERANCES.get(want.dtype.to_real(), (0, 0))
    try:
        torch.testing.assert_close(_dense(got), _dense(want), rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        if not rtol or not _as_accurate(got, want, exact(), rtol, atol):
            raise Mismatch("wrong", " ".join(str(error).split())) from None


def compare(got, want, in_double, values=True, strides=True):
    """Compare two observations of a call. `in_double` observes it in float64, if need be."""
    for part in want:
        ours, theirs = tree_leaves(got[part]), tree_leaves(want[part])
        if len(ours) != len(theirs):
            raise Mismatch("wrong", f"{len(ours)} leaves in {part}, not {len(theirs)}")
        for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):

            def exact(part=part, position=position):
                observed = in_double()
                return tree_leaves(observed[part])[position] if observed else None

            try:
                _compare_leaf(a, b, exact, values, strides and part != "gradients")
            except Mismatch as mismatch:
                raise Mismatch(mismatch.kind, f"{part}[{position}]: {mismatch}") from None


def _compare_leaf(got, want, exact, values, strides):
    if not isinstance(want, torch.Tensor):
        if not isinstance(want, float | complex):
            if got != want:
                raise Mismatch("wrong", f"{got!r}, not {want!r}")
            return
        got, want = torch.tensor(got), torch.tensor(want)
    for attribute in ("dtype", "shape", "layout", "device"):
        if (ours := getattr(got, attribute, None)) != (theirs := getattr(want, attribute)):
            raise Mismatch("wrong", f"{attribute} {ours}, not {theirs}")
    if values:
        _compare_values(got, want, exact)
    strided = strides and want.layout == torch.strided
    if strided and significant_strides(got) != significant_strides(want):
        raise Mismatch("strides", f"strides {got.stride()}, not {want.stride()}")
