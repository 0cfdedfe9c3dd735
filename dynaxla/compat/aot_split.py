"""AOTAutograd's forward and backward graphs of a function, without Dynamo and without a run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch._aot_autograd.functional_utils import has_data_mutation, is_fun
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from dynaxla.errors import DynaxlaError


class _Traced(BaseException):
    """Ends AOTAutograd early, which would go on to call the graphs."""


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Libraries ask `torch.compiler.is_compiling` before they branch on a tensor's value."""
    of_torch_2_11 = functools.partial(patch.object, torch.compiler, "_is_compiling_flag", True)
    session = getattr(torch.compiler, "_compile_session_context", of_torch_2_11)
    try:
        with session(), torch.inference_mode(False), torch.enable_grad():
            yield
    except _Traced:
        pass
    except GuardOnDataDependentSymNode as error:
        raise DynaxlaError(
            "the module branches on a tensor's value, so it is not one graph"
        ) from error


def forward_and_backward(
    function: Callable[..., Sequence[torch.Tensor]],
    examples: Sequence[Any],
    requires_grad: Sequence[bool],
    decompositions: dict[Any, Callable[..., Any]],
    check_writes: Callable[[GraphModule], None],
) -> tuple[GraphModule, GraphModule | None]:
    """`examples` give shapes and dtypes. `function` neither writes to its inputs nor returns views.

    Forward returns the results and then what it saves. Backward takes that, and then the gradient
    of each result that has one; it returns a gradient or None for each input. `check_writes`
    is first given the function's graph with its in-place ops still in it.
    """
    graphs: list[Any] = [None, None]

    def without_gradients(gm: GraphModule, example_inputs: Any) -> None:
        graphs[0] = gm
        raise _Traced

    def partition(*args: Any, **kwargs: Any) -> None:
        graphs[:] = min_cut_rematerialization_partition(*args, **kwargs)
        raise _Traced

    with _compiling():
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            fakes = [
                torch.empty(x.shape, dtype=x.dtype, device="cpu", requires_grad=wanted)
                for x, wanted in zip(examples, requires_grad, strict=True)
            ]
            check_writes(make_fx(function, record_stack_traces=True)(*fakes))
        traced = aot_function(
            function, without_gradients, partition_fn=partition, decompositions=decompositions
        )
        traced(*fakes)
    return graphs[0], graphs[1]


def has_been_written(tensor: torch.Tensor) -> bool:
    """The version counter would miss the running statistics of a norm, and `.data`."""
    return is_fun(tensor) and has_data_mutation(tensor)
