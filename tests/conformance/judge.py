"""Give an entry its verdict.

All samples are first compiled as one graph, which is several times faster than one by one. Only
if that fails is each tried alone, and only a sample that fails alone is tried with aot_eager.
"""

import functools
from dataclasses import dataclass, field, replace

import torch
from torch._dynamo.exc import TorchRuntimeError

import dynaxla
from tests.conformance.calls import apply_all, observe, seed, tensors_in
from tests.conformance.compare import Mismatch, compare

FAILURES = ("wrong", "strides", "error", "crash")


@dataclass
class Verdict:
    status: str
    """xla, aten (right, with fallbacks), excluded (aot_eager fails too), empty, or a failure."""
    detail: str = ""
    fallbacks: list = field(default_factory=list)
    samples: int = 0
    cap: int = 10
    """The most samples that the entry could have had."""


def describe(error):
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {' '.join(str(cause).split())}"[:400]


def compiled(function, backend, options=None, **settings):
    torch._dynamo.reset()
    settings = {"fullgraph": True, "dynamic": False} | settings
    options = options if backend == "dynaxla" else None
    return torch.compile(function, backend=backend, options=options or None, **settings)


def passed(samples):
    fallbacks = sorted(dynaxla.stats().fallback_ops)
    return Verdict("aten" if fallbacks else "xla", fallbacks=fallbacks, samples=samples)


def in_eager(call):
    """The observation of a call, or None if eager refuses it."""
    try:
        return observe(apply_all, [call])[0]
    except Exception:
        return None


def draws(calls):
    observe(apply_all, calls)
    return not torch.equal(torch.get_rng_state(), seed().get_state())


def _match(backend, rounds, options, values, settings):
    program = compiled(apply_all, backend, options, **settings)
    for calls in rounds:
        observed = zip(calls, observe(program, calls), observe(apply_all, calls), strict=True)
        for call, got, want in observed:
            in_double = functools.cache(lambda call=call: in_eager(call.in_double()))
            compare(got, want, in_double, values and call.has_values)


def _failure(backend, rounds, options, settings):
    """How `backend` differs from eager on each round of calls, or None."""
    try:
        if backend == "dynaxla" and draws(rounds[0]):
            # Values are compared on eager's numbers; what runs in ATen is counted on XLA's.
            counted = dynaxla.stats().fallback_ops
            _match(backend, rounds, options | {"random": "eager"}, True, settings)
            dynaxla.reset_stats()
            for name in counted:
                dynaxla.events.count_op("fallback_ops", name)
            _match(backend, rounds, options, False, settings)
        else:
            _match(backend, rounds, options, True, settings)
    except Mismatch as mismatch:
        return Verdict(mismatch.kind, str(mismatch))
    except Exception as error:
        return Verdict("error", describe(error))
    return None


def judge(rounds, options=None, **settings):
    """`rounds` are lists of calls of one length, which one compiled function runs in turn."""
    count = len(rounds[0])
    if not count:
        return Verdict("empty")
    attempt = functools.partial(_failure, options=options or {}, settings=settings)
    dynaxla.reset_stats()
    if attempt("dynaxla", rounds) is None:
        return passed(count)
    dynaxla.reset_stats()
    excused = None
    for position in range(count):
        alone = [calls[position : position + 1] for calls in rounds]
        if failure := attempt("dynaxla", alone):
            baseline = attempt("aot_eager", alone)
            # That aot_eager refuses a sample is no excuse for a wrong value.
            if baseline is None or (failure.status == "wrong" and baseline.status != "wrong"):
                return Verdict(failure.status, f"sample {position}: {failure.detail}", [], count)
            excused = excused or Verdict("excluded", baseline.detail, [], count)
    return excused or passed(count)


def _export_failure(calls):
    """How a bundle of the calls differs from eager, or None."""
    tensors = [tensor for call in calls for tensor in call.fresh().tensors()]

    def program(*given):
        rest = iter(given)
        bound = [call.map(lambda _: next(rest)) for call in calls]
        return apply_all((call.function, call.args, call.kwargs) for call in bound)

    try:
        with torch.no_grad():
            traced = torch.export.export(_Program(program), tuple(tensors))
    except Exception as error:
        return Verdict("excluded", describe(error))
    try:
        bundle, has_values = dynaxla.export(traced), not draws(calls)
        observed = observe(lambda plain: bundle(*tensors_in(plain)), calls)
        for call, got, want in zip(calls, observed, observe(apply_all, calls), strict=True):
            in_double = functools.cache(lambda call=call: in_eager(call.in_double()))
            compare(got, want, in_double, has_values and call.has_values, strides=False)
    except dynaxla.FallbackError as error:
        return Verdict("excluded", describe(error))
    except Mismatch as mismatch:
        return Verdict(mismatch.kind, str(mismatch))
    except Exception as error:
        return Verdict("error", describe(error))
    return None


class _Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def judge_export(calls):
    """What has a rule must also serialize, and compute the same from a bundle."""
    calls = [call for call in calls if tensors_in(in_eager(call)["result"])]
    if not calls:
        return Verdict("empty")
    if _export_failure(calls) is None:
        return Verdict("xla", samples=len(calls))
    alone = [failure for call in calls if (failure := _export_failure([call]))]
    worst = max(alone, key=lambda verdict: verdict.status in FAILURES, default=Verdict("xla"))
    return replace(worst, samples=len(calls))


def raised(program, call):
    try:
        observe(program, [call])
    except Exception as error:
        return error
    return None


def _precedes_every_backend(error):
    """Dynamo met the error while tracing, so aot_eager would see just the same."""
    return isinstance(error, TorchRuntimeError) or str(error).startswith("Observed exception")


def judge_errors(calls):
    """Each call must raise what eager raises, or else fail just as under aot_eager."""
    errors = [(call, error) for call in calls if (error := raised(apply_all, call))]
    dynaxla.reset_stats()
    for position, (call, wanted) in enumerate(errors):
        got = raised(compiled(apply_all, "dynaxla"), call)
        if type(got) is not type(wanted) and not _precedes_every_backend(got):
            baseline = raised(compiled(apply_all, "aot_eager"), call)
            if type(got) is not type(baseline):
                outcome = describe(got) if got else "no error"
                detail = f"sample {position}: {outcome}; eager has {describe(wanted)}"
                return Verdict("error" if got else "wrong", detail, [], len(errors))
    return passed(len(errors)) if errors else Verdict("empty")
