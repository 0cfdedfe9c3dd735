"""Compare with eager: values, dtypes, strides, aliasing, writes to inputs and gradients."""

import contextlib

import torch

import dynaxla
from tests.fuzz.programs import memory
from tests.helpers import moved

TOLERANCE = {torch.bfloat16: 4e-2, torch.float16: 6e-3, torch.float32: 1e-4}


def observe(function, case, sizes, device=None):
    inputs = [moved(x, device) if device else x for x in case.arguments(sizes)]
    with device or contextlib.nullcontext():
        outputs = function(*inputs)
    seen = dict(zip(case.outputs, outputs, strict=True))
    seen |= {f"input x{i}": x for i, x in enumerate(inputs)}
    places = [memory(x) if x.numel() else object() for x in seen.values()]
    aliases = [places.index(place) for place in places]
    if roots := [y for y in outputs if y.requires_grad]:
        weights = [(torch.arange(y.numel()) % 5 - 1.5).view(y.shape).to(y) for y in roots]
        leaves = {f"gradient of x{i}": x for i, x in enumerate(inputs) if x.requires_grad}
        grads = torch.autograd.grad(roots, list(leaves.values()), weights, materialize_grads=True)
        seen |= dict(zip(leaves, grads, strict=True))
    return {name: moved(x, "cpu") for name, x in seen.items()} if device else seen, aliases


def difference(name, got, want, tolerance, scale):
    for fact in ("shape", "dtype"):
        if getattr(got, fact) != getattr(want, fact):
            return f"{fact} of {name}: {getattr(got, fact)}, not {getattr(want, fact)}"
    strides = [[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in (got, want)]
    if want.numel() and strides[0] != strides[1] and not name.startswith("gradient"):
        return f"strides of {name}: {got.stride()}, not {want.stride()}"
    got, want = got.detach(), want.detach()
    if want.is_floating_point():
        finite = want[want.isfinite()].abs()
        atol = tolerance * max(scale, finite.max().item() if finite.numel() else 0)
        same = torch.isclose(got.double(), want.double(), tolerance, atol, equal_nan=True)
    else:
        same = got == want
    if same.all():
        return ""
    samples = f"{got[~same][:4].tolist()}, not {want[~same][:4].tolist()}"
    return f"values of {name} ({int((~same).sum())} of {same.numel()}): {samples}"


def allowance(case, sizes):
    """The tolerance of the coarsest intermediate, and the size of the largest."""
    floats = [x.detach() for x in case.values(sizes).values() if x.is_floating_point()]
    tolerance = max((TOLERANCE.get(x.dtype, 1e-9) for x in floats), default=0)
    scale = max([1.0] + [x.nan_to_num(0, 0, 0).abs().max().item() for x in floats if x.numel()])
    return tolerance, min(scale, 30)


def in_eager(case):
    """What each call gives, or None if eager refuses one."""
    try:
        return [observe(case.function(), case, sizes) for sizes in case.sizes]
    except Exception:
        return None


def check_call(compiled, case, sizes, device, want, aliases):
    try:
        got, got_aliases = observe(compiled, case, sizes, device)
    except Exception as error:
        return f"raises {type(error).__name__}: {str(error)[:400]}"
    tolerance, scale = allowance(case, sizes)
    for name in want:
        if name not in got:
            return f"missing {name}"
        if found := difference(name, got[name], want[name], tolerance, scale):
            return found
    return "" if got_aliases == aliases else f"aliasing {got_aliases}, not {aliases}"


def check(case, backend="dynaxla", device=None):
    """What differs from eager; empty if nothing does, None if eager refuses the program.

    Without a `backend`, the program is not compiled.
    """
    expected = in_eager(case)
    if expected is None:
        return None
    compiled = case.function()
    if backend:
        compiled = torch.compile(compiled, backend=backend, dynamic=case.dynamic, fullgraph=True)
    for call, (sizes, seen) in enumerate(zip(case.sizes, expected, strict=True)):
        if call == 0 or call in case.restarts:
            torch._dynamo.reset()
        before = dynaxla.stats().executions
        if found := check_call(compiled, case, sizes, device, *seen):
            return f"{found} at {sizes}"
        if backend == "dynaxla" and dynaxla.stats().executions == before:
            return f"XLA did not run at {sizes}"
    return ""
