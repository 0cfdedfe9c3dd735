"""Hand results to JAX, which cuts 64-bit values unless x64 is on and cannot raise under `jit`.

A 64-bit value crosses as two uint32 words, low one first, along an extra last axis.
"""

import builtins
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dynaxla import hlo

_OVERFLOW = hlo.Check(
    "OverflowError",
    "a 64-bit result of the module does not fit in 32 bits, and JAX narrows 64-bit arrays unless "
    "x64 is on: work within `with jax.enable_x64(True):`.",
    "",
)


def has_words(dtype: np.dtype) -> bool:
    return dtype.itemsize == 8 and dtype.kind in "iuf"


def to_words(array: np.ndarray) -> np.ndarray:
    """Any narrower array is left as it is."""
    return array[..., None].view(np.uint32) if has_words(array.dtype) else array


def from_words(words: Any, dtype: np.dtype) -> np.ndarray:
    array = np.array(words, order="C")
    return array.view(dtype)[..., 0] if has_words(dtype) else array


def with_nan(arrays: Sequence[Any], failure: Any) -> list[Any]:
    """JAX too answers an index out of range with NaN."""
    return [jnp.where(failure != 0, jnp.nan, x) if _is_inexact(x) else x for x in arrays]


def _is_inexact(array: Any) -> bool:
    return array is not None and jnp.issubdtype(array.dtype, jnp.inexact)


def _raise_if(checks: Sequence[hlo.Check], failure: Any) -> np.bool_:
    if failure:
        check = checks[int(failure) - 1]
        raise getattr(builtins, check.error, RuntimeError)(check.message)
    return np.False_


@functools.partial(jax.jit, static_argnums=0)
def _raise_when_run(checks: tuple[hlo.Check, ...], failure: Any, array: Any) -> Any:
    """The result depends on the callback, so both go if the caller does not use it."""

    def call_back() -> Any:
        report, scalar = functools.partial(_raise_if, checks), jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(report, scalar, failure, vmap_method="sequential")

    failed = jax.lax.cond(failure != 0, call_back, lambda: np.False_)
    return jnp.where(failed, jnp.zeros_like(array), array)


def _unless(checks: tuple[hlo.Check, ...], failure: Any, array: Any) -> Any:
    if isinstance(failure, jax.core.Tracer):
        return _raise_when_run(checks, failure, array)
    _raise_if(checks, failure)
    return array


def _narrowed(words: Any, dtype: np.dtype, is_valid: Any) -> Any:
    """In 32 bits if it fits. Otherwise it keeps all 64, or raises where its type is fixed."""
    low = words[..., 0].astype(jax.dtypes.canonicalize_dtype(dtype))
    extension = jnp.where(low < 0, np.uint32(0xFFFFFFFF), np.uint32(0))
    overflows = (words[..., 1] != extension).any() & is_valid
    if isinstance(overflows, jax.core.Tracer):
        return _raise_when_run((_OVERFLOW,), overflows, low)
    if not overflows:
        return low
    with jax.enable_x64(True):
        return jnp.asarray(from_words(words, dtype))


def checked(
    results: Sequence[Any], dtypes: Sequence[np.dtype], checks: tuple[hlo.Check, ...], failure: Any
) -> list[Any]:
    """After a failed check floats are NaN, and int32 or int64 beside them get their minimum.

    Any value of another result would look plausible, so for those the check's error is raised.
    """
    has_floats, found = any(map(_is_inexact, results)), []
    for result, dtype in zip(results, dtypes, strict=True):
        if dtype.kind in "iu" and result.dtype != dtype:
            result = _narrowed(result, dtype, failure == 0)
        if checks and has_floats and dtype.kind == "i" and dtype.itemsize >= 4:
            if isinstance(failure, jax.core.Tracer) or failure:
                result = jnp.where(failure != 0, jnp.iinfo(result.dtype).min, result)
        elif checks and not _is_inexact(result):
            result = _unless(checks, failure, result)
        found.append(result)
    return found
