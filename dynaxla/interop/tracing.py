"""Trace a JAX function and lower it, untouched by the settings that the user has given JAX."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import torch

from dynaxla import devices, hlo, targets
from dynaxla.compat import captured, jax_modules
from dynaxla.errors import require
from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.lowering.table import PORTABLE

JAX_TYPES = {d: jnp.dtype(str(d).removeprefix("torch.")) for d in HLO_TYPES}
TORCH_TYPES = {jax_dtype: dtype for dtype, jax_dtype in JAX_TYPES.items()}
DOUBLES = (torch.float64, torch.complex128)
LONGS = (torch.int64, torch.uint64)

_SETTINGS = {
    # With x64 off, a 64-bit operand stays one, and only the defaults are narrow.
    "jax_explicit_x64_dtypes": "allow",
    "jax_default_matmul_precision": "highest",
    "jax_numpy_rank_promotion": "allow",
    "jax_numpy_dtype_promotion": "standard",
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_softmax_custom_jvp": False,
    "jax_use_simplified_jaxpr_constants": False,
    "jax_disable_jit": False,
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_no_tracing": False,
}
# JAX caches the trace of an inner function, such as a loop's body, by the function's identity.
# A new edition makes it trace again, and so see changed constants.
_edition = jax.make_user_context()
editions = itertools.count()


class ArrayType(NamedTuple):
    shape: tuple[Any, ...]
    dtype: torch.dtype
    weak: bool = False
    """Stands for a Python number."""

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"

    @staticmethod
    def of(tensor: torch.Tensor) -> "ArrayType":
        return ArrayType(tuple(tensor.shape), tensor.dtype)

    @property
    def abstract(self) -> Any:
        if self.dtype not in JAX_TYPES:
            raise TypeError(f"JAX cannot be given a tensor of {self.dtype}")
        return jax.core.ShapedArray(self.shape, JAX_TYPES[self.dtype], weak_type=self.weak)


Types = tuple[ArrayType, ...]


def _result_type(abstract: Any) -> ArrayType:
    if abstract.dtype not in TORCH_TYPES:
        raise TypeError(f"the JAX function returns {abstract.dtype}, which torch does not have")
    return ArrayType(abstract.shape, TORCH_TYPES[abstract.dtype])


class Trace:
    """A function from arrays to a list of arrays, traced for operands of the given types."""

    def __init__(
        self, function: Callable[..., Sequence[Any]], types: Types, x64: bool, edition: int
    ) -> None:
        self.x64, self.edition = x64, edition
        self.structure: Any = None
        """How the results nest, for whoever traced it to fill in."""
        with self._settings(), captured.on_real_tensors():
            # A new function each time, for which JAX has kept no trace.
            jitted = jax.jit(lambda *arrays: function(*arrays), keep_unused=True)
            self._traced = jitted.trace(*(type_.abstract for type_ in types))
        self.results: Types = tuple(map(_result_type, self._traced.jaxpr.out_avals))
        self._linked = functools.cache(self._link)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        # On a device of ours, lowering does not start JAX's backend, which would take the GPU.
        host = devices.native(targets.HOST, torch.get_num_threads()).handle
        chosen = {"jax_enable_x64": self.x64, "jax_default_device": host}
        with (
            jax_modules.configured(_SETTINGS | chosen),
            jax.transfer_guard("allow"),
            _edition(self.edition),
        ):
            yield

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        """Within another trace, such as that of its gradient."""
        return jax.extend.core.jaxpr_as_fun(self._traced.jaxpr)(*arrays)

    def _link(self, platform: str) -> tuple[str, str, list[str]]:
        with self._settings():
            lowered = self._traced.lower(lowering_platforms=(platform,))
        name, text, kernels = jax_modules.private_functions(lowered.as_text())
        if any(
            kernel.endswith(("python_cpu_callback", "python_gpu_callback")) for kernel in kernels
        ):
            raise NotImplementedError(
                "the JAX function calls back into Python, as jax.debug.print and "
                "jax.pure_callback do, which only JAX's own runtime can serve"
            )
        return name, text, kernels

    def emit(self, operands: Sequence[hlo.Value]) -> list[hlo.Value]:
        """Call it in the module being built."""
        target = hlo.builder().target
        name, text, kernels = self._linked(targets.HOST if target == PORTABLE else target)
        is_plain = target != PORTABLE or not kernels
        require(is_plain, "its JAX function calls a kernel that only jaxlib has")
        results = [(result.shape, HLO_TYPES[result.dtype]) for result in self.results]
        return hlo.call_foreign(name, text, operands, results, kernels)
