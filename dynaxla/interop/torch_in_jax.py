"""`to_jax`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from dynaxla.compat import aot_split
from dynaxla.errors import DynaxlaWarning
from dynaxla.frontend.decompositions import decompositions
from dynaxla.interop import captures, trees
from dynaxla.interop.functions import Recent
from dynaxla.interop.programs import Program, to_numpy
from dynaxla.interop.tracing import DOUBLES, JAX_TYPES, LONGS, TORCH_TYPES, ArrayType, Types
from dynaxla.portable.modules import as_module


@jax.tree_util.register_pytree_node_class
class Fields(dict[str, Any]):
    """Stands for a result of the module's own class, such as a `ModelOutput` of transformers."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]

    def tree_flatten(self) -> tuple[Any, Any]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: Any, values: Any) -> "Fields":
        return cls(zip(keys, values, strict=True))


def _for_jax(result: Any) -> Any:
    """`result` in containers that `jax.jit` can return."""
    if isinstance(result, dict):
        kind = dict if type(result) is dict else Fields
        return kind({key: _for_jax(value) for key, value in result.items()})
    if isinstance(result, tuple | list):
        items = [_for_jax(item) for item in result]
        if hasattr(result, "_fields"):
            return type(result)(*items)
        return items if isinstance(result, list) else tuple(items)
    if hasattr(result, "__dataclass_fields__"):
        return Fields(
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


class _Source:
    """The module as it was when it was converted: its buffers, and which parts were training."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.parameters = {name: ArrayType.of(p) for name, p in module.named_parameters()}
        self.trained = [p.requires_grad for p in module.parameters()]
        self.buffers = {name: to_numpy(buffer) for name, buffer in module.named_buffers()}
        self.modes = {part: part.training for part in module.modules()}

    @contextlib.contextmanager
    def _in_its_modes(self) -> Iterator[None]:
        now = {part: part.training for part in self.modes}
        try:
            for part, training in self.modes.items():
                part.training = training
            yield
        finally:
            for part, training in now.items():
                part.training = training

    def call(self, tensors: Sequence[torch.Tensor], arguments: Callable[..., Any]) -> Any:
        """`tensors` are the parameters, the buffers, and the arrays among the arguments."""
        # Copies take the module's writes, and cost nothing once lowered.
        copies = (tensor.clone() for tensor in tensors)
        state = {name: next(copies) for name in (*self.parameters, *self.buffers)}
        given = dict(state)
        with self._in_its_modes():
            result = torch.func.functional_call(self.module, given, *arguments(copies))
        written = [
            n for n, x in state.items() if given[n] is not x or aot_split.has_been_written(x)
        ]
        if written:
            message = (
                f"the module writes to {written[0]}, but to_jax keeps no such update; "
                "call module.eval() first, if that is a running statistic"
            )
            warnings.warn(message, DynaxlaWarning, stacklevel=1)
        return result


class _Specialized:
    """The module for arguments of given shapes, as a differentiable function of arrays."""

    def __init__(
        self, source: _Source, skeleton: trees.Skeleton, constants: Sequence[Any], inputs: Types
    ) -> None:
        self.name = source.name
        self.has_gradient: list[bool] = []
        self.structure: Any = None

        def arguments(tensors: Iterator[torch.Tensor]) -> Any:
            return trees.join(skeleton, tensors, iter(constants))

        def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
            leaves, structure = jax.tree.flatten(_for_jax(source.call(tensors, arguments)))
            self.structure = structure, [None if _is_tensor(x) else x for x in leaves]
            results = [leaf.clone() for leaf in leaves if _is_tensor(leaf)]
            self.has_gradient = [result.requires_grad for result in results]
            return results

        buffers = [ArrayType(x.shape, TORCH_TYPES[x.dtype]) for x in source.buffers.values()]
        types: list[Any] = [*source.parameters.values(), *buffers, *inputs]
        wanted = [*source.trained, *(False for _ in buffers)]
        wanted += [_is_inexact(type_.dtype) for type_ in inputs]
        forward, self._backward_graph = aot_split.forward_and_backward(
            flat, types, wanted, decompositions()
        )
        self.forward = Program(forward, self.name, len(self.has_gradient))
        differentiable = jax.custom_vjp(lambda *given: self._run_forward(*given)[0])
        differentiable.defvjp(self._run_forward, self._run_backward)
        self._jitted = jax.jit(differentiable)

    @functools.cached_property
    def backward(self) -> Program:
        assert self._backward_graph is not None
        return Program(self._backward_graph, f"{self.name} (backward)")

    def _run_forward(self, arrays: list[Any], rng: Any) -> tuple[list[Any], list[Any]]:
        outputs, count = self.forward(arrays, rng), len(self.has_gradient)
        return outputs[:count], outputs[count:]

    def _run_backward(self, saved: list[Any], grads: list[Any]) -> tuple[Any, None]:
        if self._backward_graph is None:
            return [None] * len(self.forward.plan.graph.inputs), None
        # torch's gradient of a complex number is the conjugate of JAX's.
        used = [jnp.conj(g) for g, has in zip(grads, self.has_gradient, strict=True) if has]
        return [g if g is None else jnp.conj(g) for g in self.backward([*saved, *used])], None

    def __call__(self, arrays: list[Any], rng: Any) -> Any:
        if self.forward.drawing and rng is None:
            node = next(iter(self.forward.drawing.values()))
            raise TypeError(
                f"the module draws random numbers, in {node.describe()}\n"
                "Pass apply(..., rng=jax.random.key(0)), or call module.eval() before to_jax."
            )
        results, (structure, leaves) = iter(self._jitted(arrays, rng)), self.structure
        return structure.unflatten([next(results) if x is None else x for x in leaves])


def _needs_x64(array: Any, dtype: torch.dtype, name: str) -> bool:
    """Integers may come narrow, as JAX has them by default. Floats must not have lost digits."""
    is_wide = array.dtype == JAX_TYPES[dtype]
    will_narrow = isinstance(array, jax.core.Tracer) and not jax.enable_x64.value
    if dtype in DOUBLES and (will_narrow or not is_wide):
        raise TypeError(
            f"the module takes {name} as {JAX_TYPES[dtype]}, but JAX narrows "
            "64-bit arrays unless x64 is on: work within `with jax.enable_x64(True):`."
        )
    if dtype in LONGS and isinstance(array, np.ndarray):
        return bool((array != array.astype(np.int32)).any())
    return is_wide and dtype in (*DOUBLES, *LONGS)


class _Apply:
    def __init__(self, source: _Source, args: Any, kwargs: Any) -> None:
        self.source, self.__name__ = source, source.name
        self._specialized = Recent()
        tensors: list[Any] = []
        constants: list[Any] = []
        self._skeleton = trees.split((args, kwargs), _is_tensor, tensors, constants)
        self._dtypes = [tensor.dtype for tensor in tensors]
        self._specialize(self._skeleton, constants, tuple(map(ArrayType.of, tensors)))

    def _specialize(self, skeleton: trees.Skeleton, constants: list[Any], types: Types) -> Any:
        key = skeleton, captures.snapshot(constants), types
        make = functools.partial(_Specialized, self.source, skeleton, constants, types)
        return self._specialized.get(key, make)

    def _parameters(self, params: Mapping[str, Any]) -> list[Any]:
        expected = self.source.parameters
        if not isinstance(params, Mapping):
            raise TypeError("the first argument of apply is the dict of parameters")
        if odd := sorted(params.keys() ^ expected.keys()):
            raise KeyError(f"params {'lacks' if odd[0] in expected else 'has an unknown'} {odd[0]}")
        for name, type_ in expected.items():
            if params[name].shape != type_.shape:
                raise ValueError(f"{name} has shape {params[name].shape}, not {type_.shape}")
        return [params[name] for name in expected]

    def _dtype(self, array: Any) -> torch.dtype:
        """For a call unlike the example: torch's integers are 64 bits wide, and its floats 32."""
        usual: dict[Any, torch.dtype] = {np.dtype(np.int32): torch.int64}
        if isinstance(array, np.ndarray) and torch.float64 not in self._dtypes:
            usual[np.dtype(np.float64)] = torch.float32
        return usual.get(array.dtype, TORCH_TYPES[array.dtype])

    def __call__(
        self, params: Mapping[str, Any], /, *args: Any, rng: Any = None, **kwargs: Any
    ) -> Any:
        inputs: list[Any] = []
        constants: list[Any] = []
        skeleton = trees.split((args, dict(sorted(kwargs.items()))), _is_array, inputs, constants)
        inputs = [to_numpy(x) if _is_tensor(x) else x for x in inputs]
        dtypes = self._dtypes if skeleton == self._skeleton else [*map(self._dtype, inputs)]
        types = tuple(ArrayType(x.shape, dtype) for x, dtype in zip(inputs, dtypes, strict=True))
        source = self.source
        given = [*self._parameters(params), *inputs]
        names = [*source.parameters, *(f"input {n}" for n in range(len(inputs)))]
        wanted = [type_.dtype for type_ in (*source.parameters.values(), *types)]
        needs_x64 = any([*map(_needs_x64, given, wanted, names)])
        specialized = self._specialize(skeleton, constants, types)
        count = len(source.parameters)
        with jax.enable_x64(True) if needs_x64 else contextlib.nullcontext():
            return specialized([*given[:count], *source.buffers.values(), *given[count:]], rng)


def to_jax(
    module: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> tuple[dict[str, jax.Array], Callable[..., Any]]:
    """Return ``(params, apply)``, where ``apply(params, *arrays)`` computes ``module(*args)``.

    `params` holds a copy of each parameter, by name. `apply` works under `jax.jit`, `jax.grad` and
    `jax.vmap`, and is traced again for other sizes. Buffers are constants. A module that draws
    random numbers, as dropout does in training, needs ``apply(..., rng=key)``.
    """
    if not callable(module):
        raise TypeError(f"to_jax takes a module or a function, not {type(module).__name__}")
    module, name = as_module(module)
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    apply = _Apply(_Source(module, name), args, dict(sorted((kwargs or {}).items())))
    with jax.enable_x64(True):
        return {name: jnp.asarray(to_numpy(p)) for name, p in module.named_parameters()}, apply
