"""`to_jax`: a torch module as a function that JAX can compile and differentiate."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from dynaxla.compat import aot_split
from dynaxla.frontend import aliasing
from dynaxla.frontend.decompositions import decompositions
from dynaxla.interop import captures, results, trees
from dynaxla.interop.functions import Recent
from dynaxla.interop.module_state import ModuleState
from dynaxla.interop.programs import Program, to_numpy, varying_alike
from dynaxla.interop.tracing import DOUBLES, JAX_TYPES, LONGS, TORCH_TYPES, ArrayType, Types
from dynaxla.portable.modules import Record, as_module


def _flatten(record: Record) -> tuple[Any, Any]:
    return tuple(record.values()), tuple(record)


jax.tree_util.register_pytree_node(
    Record, _flatten, lambda keys, values: Record(zip(keys, values, strict=True))
)


def _for_jax(result: Any) -> Any:
    """`result` in containers that `jax.jit` can return."""
    if isinstance(result, dict):
        kind = dict if type(result) is dict else Record
        return kind({key: _for_jax(value) for key, value in result.items()})
    if isinstance(result, tuple | list):
        items = [_for_jax(item) for item in result]
        if hasattr(result, "_fields"):
            return type(result)(*items)
        return items if isinstance(result, list) else tuple(items)
    if hasattr(result, "__dataclass_fields__"):
        return Record(
            {name: _for_jax(getattr(result, name)) for name in result.__dataclass_fields__}
        )
    if not isinstance(result, (torch.Tensor, *captures.LITERALS)):
        raise TypeError(f"the module returns a {type(result).__name__}, which JAX cannot hold")
    return result


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | torch.Tensor)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class _Specialized:
    """The module for arguments of given shapes, as a differentiable function of arrays."""

    def __init__(
        self, state: ModuleState, skeleton: trees.Skeleton, constants: Sequence[Any], inputs: Types
    ) -> None:
        self.state = state
        self.has_gradient: list[bool] = []
        """For each result, and then for each buffer in `written`."""
        self.written: list[str] = []
        self.structure: Any = None

        def arguments(tensors: Iterator[torch.Tensor]) -> Any:
            return trees.join(skeleton, tensors, iter(constants))

        def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
            result, updates = state.call(tensors, arguments)
            leaves, structure = jax.tree.flatten(_for_jax(result))
            self.structure = structure, [None if _is_tensor(x) else x for x in leaves]
            outputs = [*filter(_is_tensor, leaves), *(new.detach() for new in updates.values())]
            self.has_gradient, self.written = [x.requires_grad for x in outputs], list(updates)
            return [output.clone() for output in outputs]

        types: list[Any] = [*state.parameters.values(), *state.buffers.values(), *inputs]
        wanted = [*state.trained, *(False for _ in state.buffers)]
        wanted += [_is_inexact(type_.dtype) for type_ in inputs]
        forward, self._backward_graph = aot_split.forward_and_backward(
            flat,
            types,
            wanted,
            decompositions(),
            functools.partial(aliasing.refuse_unsafe_writes, verb="convert"),
        )
        self.forward = Program(forward, state.name, len(self.has_gradient) - len(self.written))
        self._differentiable = jax.custom_vjp(lambda *given: self._run_forward(*given)[0])
        self._differentiable.defvjp(self._run_forward, self._run_backward)
        self._jitted = jax.jit(self._run, static_argnames="changing")

    @functools.cached_property
    def backward(self) -> Program:
        assert self._backward_graph is not None
        return Program(self._backward_graph, f"{self.state.name} (backward)")

    def _run_forward(self, arrays: list[Any], rng: Any) -> tuple[Any, Any]:
        (outputs, failure), count = self.forward(arrays, rng), len(self.has_gradient)
        return (outputs[:count], failure), (outputs[count:], failure)

    def _run_backward(self, kept: Any, grads: Any) -> tuple[Any, None]:
        if self._backward_graph is None:
            return [None] * len(self.forward.plan.graph.inputs), None
        saved, failure = kept
        # torch's gradient of a complex number is the conjugate of JAX's.
        used = [jnp.conj(g) for g, has in zip(grads[0], self.has_gradient, strict=True) if has]
        found = [g if g is None else jnp.conj(g) for g in self.backward([*saved, *used])[0]]
        return results.with_nan(found, failure) if self.forward.module.checks else found, None

    def _run(self, params: Any, inputs: Any, rng: Any, changing: Sequence[str]) -> tuple[Any, Any]:
        arrays, count = [*params, *self.state.load(changing), *inputs], len(self.forward.results)
        outputs, failure = self._differentiable(varying_alike(arrays, [rng]), rng)
        self.state.store(self.written, outputs[count:], failure)
        return outputs[:count], failure

    def __call__(self, params: list[Any], inputs: list[Any], rng: Any) -> Any:
        forward, (structure, leaves) = self.forward, self.structure
        if forward.drawing and rng is None:
            node = next(iter(forward.drawing.values()))
            raise TypeError(
                f"the module draws random numbers, in {node.describe()}\n"
                "Pass apply(..., rng=jax.random.key(0)), or call module.eval() before to_jax."
            )
        outputs, failure = self._jitted(params, inputs, rng, tuple(sorted(self.state.written)))
        if self.written and not isinstance(failure, jax.core.Tracer):
            jax.effects_barrier()
        dtypes = [JAX_TYPES[var.tensor.dtype] for var in forward.results]
        arrays = iter(results.checked(outputs, dtypes, forward.module.checks, failure))
        return structure.unflatten([next(arrays) if x is None else x for x in leaves])


def _needs_x64(array: Any, dtype: torch.dtype, name: str) -> bool:
    """Integers may come narrow, as JAX has them by default. Floats must not have lost digits."""
    is_wide = array.dtype == JAX_TYPES[dtype]
    will_narrow = isinstance(array, jax.core.Tracer) and not jax.enable_x64.value
    if dtype in DOUBLES and (will_narrow or not is_wide):
        raise TypeError(
            f"the module takes {name} as {JAX_TYPES[dtype]}, but JAX narrows "
            "64-bit arrays unless x64 is on: work within `with jax.enable_x64(True):`."
        )
    if dtype in LONGS and isinstance(array, np.ndarray) and array.dtype.kind in "iu":
        return bool((array != array.astype(jax.dtypes.canonicalize_dtype(array.dtype))).any())
    return is_wide and dtype in (*DOUBLES, *LONGS)


def _can_hold(dtype: torch.dtype, array: Any) -> bool:
    """Floats may be rounded, but no integer may wrap, and no fraction be cut."""
    if _is_inexact(dtype):
        return torch.can_cast(TORCH_TYPES[array.dtype], dtype)
    if np.can_cast(array.dtype, JAX_TYPES[dtype]):
        return True
    is_known = isinstance(array, np.ndarray) and array.dtype.kind in "iu"
    return is_known and bool((array == array.astype(JAX_TYPES[dtype])).all())


class _Apply:
    def __init__(self, state: ModuleState, args: Any, kwargs: Any) -> None:
        self.state, self.__name__ = state, state.name
        self._specialized = Recent()
        self._skeleton, tensors, constants = trees.split((args, kwargs), _is_tensor)
        self._dtypes = [tensor.dtype for tensor in tensors]
        self._specialize(self._skeleton, constants, tuple(map(ArrayType.of, tensors)))

    def _specialize(self, skeleton: trees.Skeleton, constants: list[Any], types: Types) -> Any:
        key = skeleton, captures.snapshot(constants), types
        make = functools.partial(_Specialized, self.state, skeleton, constants, types)
        return self._specialized.get(key, make)

    def _parameters(self, params: Mapping[str, Any]) -> list[Any]:
        expected = self.state.parameters
        if not isinstance(params, Mapping):
            raise TypeError("the first argument of apply is the dict of parameters")
        if odd := sorted(params.keys() ^ expected.keys()):
            raise KeyError(f"params {'lacks' if odd[0] in expected else 'has an unknown'} {odd[0]}")
        for name, type_ in expected.items():
            if params[name].shape != type_.shape:
                raise ValueError(f"{name} has shape {params[name].shape}, not {type_.shape}")
        return [params[name] for name in expected]

    def _dtype(self, array: Any, example: torch.dtype | None) -> torch.dtype:
        """The example's, if it can hold the array. Else integers are 64 bits wide, floats 32."""
        if example is not None and _can_hold(example, array):
            return example
        usual: dict[Any, torch.dtype] = {np.dtype(np.int32): torch.int64}
        if isinstance(array, np.ndarray) and torch.float64 not in self._dtypes:
            usual[np.dtype(np.float64)] = torch.float32
        return usual.get(array.dtype, TORCH_TYPES[array.dtype])

    def __call__(
        self, params: Mapping[str, Any], /, *args: Any, rng: Any = None, **kwargs: Any
    ) -> Any:
        skeleton, inputs, constants = trees.split((args, dict(sorted(kwargs.items()))), _is_array)
        inputs = [to_numpy(x) if _is_tensor(x) else x for x in inputs]
        examples = self._dtypes if skeleton == self._skeleton else [None] * len(inputs)
        dtypes = list(map(self._dtype, inputs, examples))
        types = tuple(ArrayType(x.shape, dtype) for x, dtype in zip(inputs, dtypes, strict=True))
        state = self.state
        given = [*self._parameters(params), *inputs]
        names = [*state.parameters, *(f"input {n}" for n in range(len(inputs)))]
        wanted = [type_.dtype for type_ in (*state.parameters.values(), *types)]
        needs_x64 = any([*map(_needs_x64, given, wanted, names)])
        specialized = self._specialize(skeleton, constants, types)
        count = len(state.parameters)
        with jax.enable_x64(True) if needs_x64 else contextlib.nullcontext():
            return specialized(given[:count], given[count:], rng)


def to_jax(
    module: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> tuple[dict[str, jax.Array], Callable[..., Any]]:
    """Return ``(params, apply)``, where ``apply(params, *arrays)`` computes ``module(*args)``.

    `params` holds a copy of each parameter, by name. `apply` works under `jax.jit`, `jax.grad` and
    `jax.vmap`, and is traced again for other sizes. A buffer that the module writes, such as a
    running statistic, is updated in the module; the others are constants. A module that draws
    random numbers, as dropout does in training, needs ``apply(..., rng=key)``.
    """
    if not callable(module):
        raise TypeError(f"to_jax takes a module or a function, not {type(module).__name__}")
    module, name = as_module(module)
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    apply = _Apply(ModuleState(module, name), args, dict(sorted((kwargs or {}).items())))
    with jax.enable_x64(True):
        return {name: jnp.asarray(to_numpy(p)) for name, p in module.named_parameters()}, apply
