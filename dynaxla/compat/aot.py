"""AOTAutograd."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from dynaxla.compat import aot_cache
from dynaxla.errors import DynaxlaError

Runnable = Callable[[list[Any]], Any]
"""Takes, and empties, one list."""


class Compiler(Protocol):
    """`forward` and `backward` give plain data, which torch's cache may keep for `link`."""

    def adjust_split(self, forward: GraphModule, backward: GraphModule, returned: int) -> None: ...
    def forward(self, graph: GraphModule) -> Any: ...
    def backward(self, graph: GraphModule) -> Any: ...
    def link(self, data: Any) -> Runnable: ...
    def restorer(self) -> aot_cache.Restore: ...


def trace(
    module: GraphModule,
    example_inputs: Sequence[Any],
    compiler: Compiler,
    decompositions: dict[Any, Callable[..., Any]],
    functionalize: bool,
    cache_tag: str | None = None,
) -> Callable[..., Any]:
    """Run AOTAutograd, through its cache if there is a tag: all that `compiler` depends on."""

    def partition(*args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        split: Any = min_cut_rematerialization_partition if functionalize else _without_recomputing
        first, second = split(*args, **kwargs)
        compiler.adjust_split(first, second, kwargs["num_fwd_outputs"])
        return first, second

    def forward(graph: GraphModule) -> tuple[Any, Runnable]:
        _donate_nothing()
        data = compiler.forward(graph)
        return data, compiler.link(data)

    def backward(graph: GraphModule) -> tuple[Any, Runnable]:
        try:
            data = compiler.backward(graph)
        except DynaxlaError as error:
            # The graph may be compiled ahead of a backward pass that never comes.
            return None, _Failing(error)
        return data, compiler.link(data)

    def run(wrap: Callable[[Any], Any]) -> Callable[..., Any]:
        backend = aot_autograd(
            fw_compiler=wrap(forward),
            bw_compiler=wrap(backward),
            partition_fn=partition,
            decompositions=decompositions,
            keep_inference_input_mutations=True,
            disable_functionalization=not functionalize,
        )
        with contextlib.nullcontext() if functionalize else _scatters_unchecked():
            return backend(module, example_inputs)

    if cache_tag is None:
        return run(_boxed)
    while True:
        try:
            with aot_cache.serving(
                module, example_inputs, cache_tag, compiler.link, compiler.restorer()
            ) as cacheable:
                return run(cacheable)
        except aot_cache.AssumptionFails:
            # torch would offer the same plan again, so the right one is kept under the next tag.
            cache_tag += "+"


def _without_recomputing(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A write may have changed a value's operands by the time that backward would recompute it."""
    for node in joint.graph.nodes:
        node.meta.pop("recompute", None)
    return default_partition(joint, *args, **kwargs)


def _scatters_unchecked() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd functionalizes every graph once, to learn what it writes, and then discards that.

    The shape function of this op would refuse a view of an input that has gaps or an offset.
    """

    def scatter(base: torch.Tensor, *_: Any) -> torch.Tensor:
        return torch._prims_common.clone_preserve_strides(base)

    return patch.object(torch._prims, "as_strided_scatter", scatter)


def _boxed(compile_graph: Callable[[GraphModule], tuple[Any, Any]]) -> Callable[..., Any]:
    def compiler(graph: GraphModule, _inputs: Sequence[Any]) -> Any:
        _, runnable = compile_graph(graph)
        runnable._boxed_call = True
        return runnable

    return compiler


class _Failing:
    def __init__(self, error: DynaxlaError) -> None:
        self.kind, self.args = type(error), error.args

    def __call__(self, arguments: list[Any]) -> Any:
        raise self.kind(*self.args)


def _metadata() -> Any:
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def _donate_nothing() -> None:
    """We never overwrite a saved activation; if torch thought so, it would refuse retain_graph."""
    if metadata := _metadata():
        metadata.bw_donated_idxs = []


def parameter_positions() -> list[int]:
    """Which inputs of the forward graph being compiled are parameters or buffers."""
    metadata = _metadata()
    return list(metadata.static_input_indices) if metadata else []


class ViewOfWrittenInput(NamedTuple):
    position: int
    """Among the graph's outputs."""
    written: Node
    new_value: Node


def views_of_written_inputs(module: GraphModule) -> Iterator[ViewOfWrittenInput]:
    """The outputs of the forward graph being compiled that AOTAutograd will remake from inputs."""
    if not (metadata := _metadata()):
        return
    # Effect tokens lead both lists. New values that the graph does not write back come next.
    tokens, left_to_torch = len(metadata.tokens), metadata.mutated_inp_runtime_indices
    inputs = module.graph.find_nodes(op="placeholder")[tokens:]
    outputs: Any = module.graph.output_node().args[0]
    new_values = {inputs[index]: outputs[tokens + i] for i, index in enumerate(left_to_torch)}
    writes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    new_values.update(write.args[:2] for write in writes)
    for position, output in enumerate(metadata.output_info, tokens + len(left_to_torch)):
        if output.output_type.name != "alias_of_input":
            continue
        written = inputs[output.base_idx]
        if written in new_values and not metadata.input_info[output.base_idx].mutates_metadata:
            yield ViewOfWrittenInput(position, written, new_values[written])


def original_positions(graph: GraphModule) -> list[int | None]:
    """For each input of a forward graph, which input of Dynamo's graph it is."""
    descriptions = [node.meta.get("desc") for node in graph.graph.find_nodes(op="placeholder")]
    return [d.idx if type(d).__name__ == "PlainAOTInput" else None for d in descriptions]
