"""Compare a compiled function with eager."""

import types

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import dynaxla
from dynaxla.compiler import executables

IS_OLDEST_TORCH = torch.__version__ < "2.12"


def fails_on_oldest_torch(reason):
    return pytest.mark.xfail(IS_OLDEST_TORCH, reason=f"torch 2.11 {reason}", strict=True)


def writable_export(tensor):
    """An array over DLPack. NumPy 2.0 marks its own as read-only."""
    array = np.from_dlpack(tensor)
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, export=array))


def slow_except(cases, *quick):
    """For `parametrize`: `make test` runs the cases in `quick`, and `make test-all` every one."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def on_xla(fn, *, fullgraph=True, dynamic=None, **options):
    """Compile so that neither eager nor ATen can stand in for XLA unnoticed."""
    options = {"fallback": "error", **options}
    return torch.compile(
        fn, backend="dynaxla", fullgraph=fullgraph, dynamic=dynamic, options=options
    )


def significant_strides(tensor):
    """The stride of an axis of length one, or of an empty tensor, means nothing."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for n, stride in pairs if n > 1] if tensor.numel() else []


def assert_same(got, want, **tolerance):
    """Values, dtypes, shapes and strides."""
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(a, torch.Tensor):
            assert significant_strides(a) == significant_strides(b)


def value_and_grads(fn, *args):
    """Run `fn` on fresh leaves and backpropagate an uneven cotangent from every output."""
    args = tree_map_only(
        torch.Tensor, lambda a: a.clone().requires_grad_(a.is_floating_point()), args
    )
    result = fn(*args)
    outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
    cotangents = [torch.linspace(0.5, 1.5, t.numel()).view(t.shape).to(t.dtype) for t in outputs]
    leaves = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor) and t.requires_grad]
    grads = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
    return tree_map_only(torch.Tensor, torch.Tensor.detach, result), grads


def check(fn, *args, grad=False, options=None, **tolerance):
    """`fn` runs wholly on XLA and matches eager; with `grad`, so does its backward."""
    fast, before = on_xla(fn, **(options or {})), dynaxla.stats().executions
    if grad:
        (got, got_grads), (want, want_grads) = (value_and_grads(f, *args) for f in (fast, fn))
        torch.testing.assert_close(got_grads, want_grads, equal_nan=True, **tolerance)
    else:
        got, want = fast(*args), fn(*args)
    assert_same(got, want, **tolerance)
    assert dynaxla.stats().executions > before


def latest_executable():
    return max(executables._live, key=lambda executable: executable.last_used).loaded


def temporary_bytes():
    """What XLA sets aside for the temporaries of the executable that ran last."""
    return latest_executable().get_compiled_memory_stats().temp_size_in_bytes


def moved(tensor, device):
    """With the same strides, offset and surrounding storage."""
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)
    plain = tensor.detach().resolve_conj().resolve_neg()
    if (
        plain.untyped_storage().nbytes() == plain.nbytes
        and plain.clone().stride() == plain.stride()
    ):
        return plain.to(device, copy=True).requires_grad_(tensor.requires_grad)
    whole = plain.as_strided([plain.untyped_storage().nbytes() // plain.itemsize], [1], 0)
    copy = whole.to(device, copy=True).as_strided(
        plain.shape, plain.stride(), plain.storage_offset()
    )
    return copy.detach().requires_grad_(tensor.requires_grad)
