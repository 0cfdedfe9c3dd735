"""Plans for devices that this machine lacks."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from dynaxla.frontend.importer import import_graph
from dynaxla.options import Options
from dynaxla.passes import pipeline


def plan_on(device, fn, *shapes, dtype=torch.float32):
    """Trace on the CPU, and relabel: even fake CUDA tensors want a driver for some ops.

    `device` is a name, or a function from an FX node to one.
    """
    with FakeTensorMode():
        module = make_fx(fn)(*(torch.empty(shape, dtype=dtype) for shape in shapes))
    for node in module.graph.nodes:
        for value in filter(torch.is_tensor, tree_leaves(node.meta.get("val"))):
            value.fake_device = torch.device(device(node) if callable(device) else device)
    return pipeline.run(import_graph(module, "test"), Options())
