"""An FX graph, lowered to portable StableHLO, as something that JAX can call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import torch
from jax.interpreters import batching
from torch.fx import GraphModule

from dynaxla import targets
from dynaxla.compat import jax_modules
from dynaxla.interop.results import has_words, to_words, with_nan
from dynaxla.interop.tracing import JAX_TYPES
from dynaxla.ir.plan import Sizing, Var
from dynaxla.portable import planning

_module_p = jax.extend.core.Primitive("dynaxla_module")
_module_p.multiple_results = True
_module_p.def_abstract_eval(lambda *_, text, results: list(results))
jax_modules.lower_as_call(_module_p)


@functools.lru_cache(maxsize=64)
def _jitted(**parameters: Any) -> Any:
    return jax.jit(lambda *operands: _module_p.bind(*operands, **parameters))


@_module_p.def_impl
def _run(*operands: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(**parameters)(*operands)


def _one_by_one(operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> Any:
    """The module has fixed shapes, so `jax.vmap` becomes a loop."""

    def single(mapped: dict[int, Any]) -> Any:
        return _module_p.bind(*(mapped.get(i, x) for i, x in enumerate(operands)), **parameters)

    batched = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    results = jax.lax.map(single, batched)
    return results, [0] * len(results)


batching.primitive_batchers[_module_p] = _one_by_one


def varying_alike(arrays: Sequence[Any], others: Sequence[Any] = ()) -> list[Any]:
    """Under `jax.shard_map`, each is marked as differing between devices wherever any one does."""

    def axes(x: Any) -> frozenset[Any]:
        is_traced = isinstance(x, jax.core.Tracer)
        return jax.typeof(x).manual_axis_type.varying if is_traced else frozenset()

    every = frozenset().union(*map(axes, [*arrays, *others]))
    missing = (tuple(every - axes(x)) for x in arrays)
    pairs = zip(arrays, missing, strict=True)
    return [jax.lax.pcast(x, names, to="varying") if names else x for x, names in pairs]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy, also of the dtypes that NumPy knows only through JAX."""
    plain = tensor.detach().to(targets.HOST).resolve_conj().resolve_neg()
    stored = plain.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
    return stored.numpy().view(JAX_TYPES[tensor.dtype]).reshape(tensor.shape)


def _abstract(var: Var, is_result: bool) -> Any:
    """A 64-bit value comes as two words, except a result that JAX may keep or round as it is."""
    shape, dtype = var.tensor.shape, JAX_TYPES[var.tensor.dtype]
    narrowed = jax.dtypes.canonicalize_dtype(dtype)
    if has_words(dtype) and not (is_result and (narrowed == dtype or dtype.kind == "f")):
        return jax.core.ShapedArray((*shape, 2), np.dtype(np.uint32))
    return jax.core.ShapedArray(shape, narrowed)


class Program:
    """Takes the graph's inputs and gives its outputs, of which the first `returned` are results."""

    def __init__(self, graph: GraphModule, name: str, returned: int | None = None) -> None:
        self.plan = planning.plan_for(graph, name, "convert")
        [self.segment] = self.plan.segments
        self.module = planning.lower(self.segment, Sizing(), self.plan.settings)
        self.constants = {var: to_words(to_numpy(x)) for var, x in self.plan.constants.items()}
        self.drawing = {node.seed: node for node in self.segment.nodes if node.seed is not None}
        self.results = self.plan.graph.outputs[:returned]

    def __call__(self, arrays: Sequence[Any], rng: Any = None) -> tuple[list[Any], Any]:
        """The outputs, and zero or the number of the check that failed."""
        values = dict(zip(self.plan.graph.inputs, arrays, strict=True)) | self.constants
        if self.drawing:
            seeds = jax.random.bits(rng, (len(self.drawing), 2), jnp.uint32)
            values.update(zip(self.drawing, seeds, strict=True))
        types = [_abstract(var, var in self.results) for var in self.segment.outputs]
        flag = [jax.core.ShapedArray((), np.dtype(np.int32))] if self.module.checks else []
        operands = [jnp.asarray(values[var]) for var in self.segment.inputs]
        computed = _module_p.bind(*operands, text=self.module.text, results=(*types, *flag))
        computed = varying_alike(computed, operands)
        failure = computed.pop() if flag else np.int32(0)
        computed = with_nan(computed, failure) if flag else computed
        found = dict(zip(self.segment.outputs, computed, strict=True))
        return [found.get(output) for output in self.plan.graph.outputs], failure
