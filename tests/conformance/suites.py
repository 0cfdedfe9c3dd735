"""The suites: PyTorch's databases of ops, modules and optimizers, as calls to judge."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as invocations
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db

import dynaxla
from tests.conformance.calls import Call, seed
from tests.conformance.compare import Mismatch, compare
from tests.conformance.judge import (
    Verdict,
    compiled,
    describe,
    in_eager,
    judge,
    judge_errors,
    judge_export,
    passed,
)
from tests.conformance.resident import judge_resident, judge_resident_errors

SAMPLES = 10
NONCONTIGUOUS_SAMPLES = 3
# No sample has a size of 7, 13 or 37 by habit, so nearly every symbol gets padding.
_BUCKETS = [7, 13, 37]
# Which of several equal elements these point to is unspecified, and few bits give many ties.
_ARBITRARY_ON_TIES = ("topk", "kthvalue", "mode", "sort", "argsort")
# The sign, or the complex phase, of each vector that these return is unspecified.
_ARBITRARY_SIGNS = ("linalg.eigh", "linalg.svd", "svd", "svd_lowrank", "pca_lowrank")
_FEW_BITS = (torch.float16, torch.bfloat16, torch.bool)

OPS = {info.full_name: info for info in invocations.op_db}
MODULES = {info.name: info for info in module_db}
OPTIMIZERS = {info.name: info for info in optim_db}


def spread(items, count):
    """At most `count` items, from the first to the last at even steps."""
    if len(items) <= count:
        return list(items)
    if count == 1:
        return [items[len(items) // 2]]
    return [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]


def _accepted(calls):
    return [call for call in calls if in_eager(call)]


def _indices_as_values(function):
    def call(x, *args, **kwargs):
        result = function(x, *args, **kwargs)
        if kwargs.get("stable"):
            return result
        values, indices = (x, result) if function is torch.argsort else result
        position = 1 if function in (torch.topk, torch.kthvalue) else 0
        dim = kwargs.get("dim", args[position] if len(args) > position else -1)
        picked = x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))
        return values, picked

    return call


def _without_signs(function):
    """And with zeros for the vectors that only complete a basis, which are arbitrary too."""

    def call(*args, **kwargs):
        parts = list(function(*args, **kwargs))
        values = parts[0 if len(parts) == 2 else 1]
        for position, part in enumerate(parts):
            if part is not values:
                in_rows = function is torch.linalg.svd and position == 2
                count = part.shape[-2 if in_rows else -1]
                kept = torch.arange(count, device=part.device) < values.shape[-1]
                parts[position] = part.abs() * (kept[:, None] if in_rows else kept)
        return parts

    return call


def _op_calls(info, device, dtype, count, grad=False):
    supported = info.supported_backward_dtypes if grad else info.supported_dtypes
    if dtype not in supported(torch.device(device).type) or (grad and not info.supports_autograd):
        return []
    function = info.get_op()
    if info.name in _ARBITRARY_ON_TIES and dtype in _FEW_BITS:
        function = _indices_as_values(function)
    if info.name in _ARBITRARY_SIGNS:
        function = _without_signs(function)
    # torch 2.11 lacks the attribute.
    varies = getattr(info, "has_nondeterministic_output", False)
    has_values = not varies and "empty" not in info.name
    samples = spread(
        list(info.sample_inputs(device, dtype, requires_grad=grad, set_seed=False)), count
    )
    return _accepted(
        Call(function, (s.input, *s.args), s.kwargs, grad, has_values) for s in samples
    )


def _forward(dtype, info, device, cap):
    calls = _op_calls(info, device, dtype, cap)
    if dtype is torch.float32 and "as_strided" not in info.name:
        calls += _accepted(call.noncontiguous() for call in spread(calls, NONCONTIGUOUS_SAMPLES))
    return judge([calls])


def _gradients(info, device, cap):
    return judge([_op_calls(info, device, torch.float32, cap, grad=True)])


def _exported(info, device, cap):
    # Bundles run on the CPU, and take their inputs without the storage around them.
    if device != "cpu" or "as_strided" in info.name:
        return Verdict("empty")
    dtype = torch.float32 if torch.float32 in info.supported_dtypes(device) else torch.int64
    return judge_export(_op_calls(info, device, dtype, cap))


def _errors(info, device, cap, judge_errors=judge_errors):
    if info.error_inputs_func is None:
        return Verdict("empty")
    samples = [error.sample_input for error in info.error_inputs(device)]
    # Copying the tensors of an `out=` sample would undo the overlap that it is about.
    samples = spread([s for s in samples if "out" not in s.kwargs], cap)
    return judge_errors([Call(info.get_op(), (s.input, *s.args), s.kwargs) for s in samples])


def poisoned(shape, *, dtype, device):
    """Padding that no result survives: NaN, or an index far out of range."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.full(shape, torch.nan, dtype=dtype, device=device)
    wild = True if dtype is torch.bool else torch.iinfo(dtype).max // 3
    return torch.full(shape, wild, dtype=dtype, device=device)


def _dynamic(info, device, cap):
    calls = _op_calls(info, device, torch.float32, SAMPLES)
    sized = [call for call in calls if any(t.numel() > 1 for t in call.tensors())]
    calls = spread(sized or calls, cap)
    smaller = [call.smaller() if in_eager(call.smaller()) else call for call in calls]
    with mock.patch("dynaxla.devices.transfer.allocate_padded", poisoned):
        return judge([calls, smaller], {"buckets": _BUCKETS}, dynamic=True)


def _resident(info, device, cap):
    calls = _op_calls(info, device, torch.float32, cap) or _op_calls(info, device, torch.int64, cap)
    others = [call.noncontiguous() for call in spread(calls, min(cap, NONCONTIGUOUS_SAMPLES))]
    return judge_resident(calls + _accepted(others))


def _resident_gradients(info, device, cap):
    calls = _op_calls(info, device, torch.float32, cap, grad=True)
    return judge_resident(calls or _op_calls(info, device, torch.float32, cap), is_padded=True)


def _resident_errors(info, device, cap):
    return _errors(info, device, cap, judge_resident_errors)


def _module(info, device, cap):
    calls = []
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for sample in info.module_inputs_func(info, device, torch.float32, True, training):
            if (given := sample.forward_input) is not None:
                made = sample.constructor_input
                module = info.module_cls(*made.args, **made.kwargs).to(device).train(training)
                calls.append(Call(module, tuple(given.args), given.kwargs, grad=True))
    calls = spread(calls, cap)
    if info.is_lazy:
        for call in calls:
            call.function(*call.args, **call.kwargs)
    return judge([_accepted(calls)])


def _optimize(info, kwargs, device, wrap, dtype=torch.float32):
    """The parameters after three steps on fixed gradients."""
    torch.manual_seed(0)
    weights = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in ((4, 3), (2, 5))]
    optimizer = info.optim_cls(weights, **kwargs)
    step = wrap(lambda *closure: optimizer.step(*closure))

    def loss():
        optimizer.zero_grad()
        total = sum((weight - 1).square().sum() for weight in weights)
        total.backward()
        return total

    for _ in range(3):
        for weight in weights:
            grad = torch.randn(weight.shape).to(device, dtype)
            weight.grad = grad.to_sparse() if info.only_supports_sparse_grads else grad
        step(*[loss] * info.step_requires_closure)
    return {"result": weights}


def _optimizer_failure(backend, run):
    try:
        got = run(lambda step: compiled(step, backend, fullgraph=False, dynamic=None))
        compare(got, run(lambda step: step), lambda: run(lambda step: step, torch.float64))
    except Mismatch as mismatch:
        return Verdict(mismatch.kind, str(mismatch))
    except Exception as error:
        return Verdict("error", describe(error))
    return None


def _optimizer(info, device, cap):
    settings = [s.kwargs for s in spread(info.optim_inputs_func(device=device), cap)]
    if "foreach" in info.supported_impls:
        tensor_free = [s for s in settings if not any(map(torch.is_tensor, s.values()))]
        settings += [kwargs | {"foreach": True} for kwargs in tensor_free]
    dynaxla.reset_stats()
    for kwargs in settings:
        run = functools.partial(_optimize, info, kwargs, device)
        if failure := _optimizer_failure("dynaxla", run):
            status = "excluded" if _optimizer_failure("aot_eager", run) else failure.status
            return Verdict(status, f"{kwargs}: {failure.detail}", [], len(settings))
    if not dynaxla.stats().executions:
        return Verdict("excluded", "Dynamo leaves it in eager", [], len(settings))
    return passed(len(settings))


@dataclass(frozen=True)
class Suite:
    title: str
    entries: dict
    judge: Callable
    cap: int = SAMPLES

    def run(self, entry, device="cpu", cap=None):
        seed()
        random.seed(0)
        np.random.seed(0)
        # Dynamo cannot trace the wrapper by which op_db seeds its random ops; `observe` seeds.
        with mock.patch.object(invocations, "wrapper_set_seed", _unseeded):
            verdict = self.judge(self.entries[entry], device, cap or self.cap)
        return replace(verdict, cap=cap or self.cap)


def _unseeded(op, *args, **kwargs):
    return op(*args, **kwargs)


def _in_dtype(name):
    return Suite(f"`op_db`, {name}", OPS, functools.partial(_forward, getattr(torch, name)))


SUITES = {
    "float32": _in_dtype("float32"),
    "gradients": Suite("`op_db`, float32 gradients", OPS, _gradients),
    "int64": _in_dtype("int64"),
    "errors": Suite("`op_db`, `error_inputs`", OPS, _errors, cap=50),
    "dynamic": Suite("`op_db`, float32, `dynamic=True`", OPS, _dynamic),
    "export": Suite("`op_db`, float32 or int64, `export`", OPS, _exported, cap=2),
    "modules": Suite("`module_db`, float32 with gradients", MODULES, _module),
    "optimizers": Suite("`optim_db`, float32", OPTIMIZERS, _optimizer),
} | {name: _in_dtype(name) for name in ("bool", "bfloat16", "float64", "complex64", "float16")}
# Last, because a process that has made a device keeps it.
SUITES |= {
    "device": Suite("`op_db` on the device, float32", OPS, _resident),
    "device-gradients": Suite(
        "`op_db` on the device, padded, with gradients", OPS, _resident_gradients
    ),
    "device-errors": Suite("`op_db` on the device, `error_inputs`", OPS, _resident_errors, cap=50),
}
