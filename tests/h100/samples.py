"""One real call of each ATen op that has a rule, gathered from PyTorch's operator tests."""

import contextlib
import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dynaxla.lowering.table import ops_with_rules
from tests.h100 import rare_calls

# Later samples reach ops that the first does not, such as a loss with weights.
_SAMPLES_TRIED = 12


class Sample(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict

    @property
    def name(self):
        return str(self.op)

    def tensors(self):
        return [x for x in tree_leaves((self.args, self.kwargs)) if torch.is_tensor(x)]


def _functional(op):
    """`uniform` for `uniform_`, since graphs are functional by the time that they are lowered."""
    name = op.overloadpacket.__name__.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None) if op.namespace == "aten" else None
    return getattr(packet, op._overloadname, None)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.wanted, self.samples = ops_with_rules("cuda"), {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        inputs = Sample(op, args, kwargs).tensors()
        is_plain = all(x.layout is torch.strided and not x.is_meta for x in tensors)
        if is_plain and all(x.numel() for x in inputs):
            size = min(max((x.numel() for x in tensors), default=0), 8)
            for each in (op, _functional(op)):
                if str(each) in self.wanted and size > self.samples.get(str(each), (-1,))[0]:
                    copies = tree_map_only(torch.Tensor, torch.Tensor.clone, (args, kwargs))
                    self.samples[str(each)] = size, Sample(each, *copies)
        return result


def _run_with_gradients(function, *args, **kwargs):
    results = [x for x in tree_leaves(function(*args, **kwargs)) if torch.is_tensor(x)]
    if outputs := [x for x in results if x.requires_grad]:
        torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])


def rare():
    return [Sample(function, args, {}) for function, *args in rare_calls.calls()]


def gather(dtype):
    """The calls whose operands are of `dtype`; with float32, also those of the other ops."""
    from torch.testing._internal import common_methods_invocations as db

    recorder = _Recorder()
    foreach = [db.foreach_unary_op_db, db.foreach_binary_op_db, db.foreach_pointwise_op_db]
    foreach += [db.foreach_reduce_op_db, db.foreach_other_op_db]
    torch.manual_seed(0)
    for info in itertools.chain(db.op_db, *foreach):
        others = (torch.int64, torch.complex64, torch.bool) if dtype is torch.float32 else ()
        chosen = next((d for d in (dtype, *others) if d in info.supported_dtypes("cpu")), None)
        if chosen is None:
            continue
        grad = info.supports_autograd and chosen in info.supported_backward_dtypes("cpu")
        grad = grad and (chosen.is_floating_point or chosen.is_complex)
        made = info.sample_inputs("cpu", chosen, requires_grad=grad, set_seed=False)
        for sample in itertools.islice(made, _SAMPLES_TRIED):
            # Some samples are meant to fail, and what came before the failure is still of use.
            with recorder, contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                _run_with_gradients(info.get_op(), sample.input, *sample.args, **sample.kwargs)
    found = {name: sample for name, (_, sample) in recorder.samples.items()}
    return [found[name] for name in sorted(found)] + (rare() if dtype is torch.float32 else [])
