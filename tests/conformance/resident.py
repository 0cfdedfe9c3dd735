"""Judge calls on `dynaxla.device("cpu")`, without torch.compile."""

import functools
from dataclasses import replace
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import dynaxla
from tests.conformance.calls import apply_all, observe
from tests.conformance.compare import Mismatch, compare
from tests.conformance.judge import Verdict, describe, draws, in_eager, passed, raised
from tests.helpers import moved


def _on_device(call):
    device = dynaxla.device("cpu")

    def move(x):
        if isinstance(x, torch.Tensor):
            return moved(x, device)
        return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x

    args, kwargs = tree_map(move, (call.args, call.kwargs))
    # As on CUDA, these stay on the host.
    if getattr(call.function, "__name__", "") == "tensor_split":
        args = args[0], *call.args[1:]
    return replace(call, args=args, kwargs=kwargs)


def _observed(call):
    [seen] = observe(apply_all, [_on_device(call)])
    return tree_map_only(torch.Tensor, lambda x: moved(x, "cpu"), seen)


def _is_sparse(tree):
    return any(isinstance(x, torch.Tensor) and x.layout != torch.strided for x in tree_leaves(tree))


def judge_resident(calls, is_padded=False):
    """With `is_padded`, every size and number is taken for one that keeps changing."""
    observed = [(call, in_eager(call), draws([call])) for call in calls]
    observed = [each for each in observed if not _is_sparse(each[1])]
    if not observed:
        return Verdict("empty")
    dynaxla.device("cpu")
    dynaxla.reset_stats()
    from dynaxla.torch_device import buckets, dispatch

    dispatch._recipes.clear()
    with mock.patch.object(buckets, "keeps_changing", lambda *_: is_padded):
        for position, (call, want, is_random) in enumerate(observed):
            in_double = functools.cache(lambda call=call: in_eager(call.in_double()))
            try:
                compare(_observed(call), want, in_double, call.has_values and not is_random)
            except Mismatch as mismatch:
                return Verdict(mismatch.kind, f"sample {position}: {mismatch}", [], len(calls))
            except Exception as error:
                return Verdict("error", f"sample {position}: {describe(error)}", [], len(calls))
    return passed(len(observed))


def judge_resident_errors(calls):
    """Each call must raise, at the latest when its result is read."""
    errors = [(call, error) for call in calls if (error := raised(apply_all, call))]
    errors = [(call, error) for call, error in errors if not _is_sparse([call.args, call.kwargs])]
    dynaxla.reset_stats()
    for position, (call, wanted) in enumerate(errors):
        try:
            _observed(call)
        except Exception:
            continue
        detail = f"sample {position}: no error; eager has {describe(wanted)}"
        return Verdict("wrong", detail, [], len(errors))
    return passed(len(errors)) if errors else Verdict("empty")
