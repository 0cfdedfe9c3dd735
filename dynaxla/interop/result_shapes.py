"""The shapes of a JAX function's results in terms of torch's symbolic sizes.

With those, one graph serves every size. Where JAX cannot trace the function with a symbolic size,
a result's size that equals that size now is assumed to do so always. A guard tests the prediction
at each new size.
"""

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import torch

from dynaxla.interop.functions import Function
from dynaxla.interop.tracing import ArrayType, Types

_OPERATIONS = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
}
_UNBACKED_SAMPLE = 64

Naming = tuple[tuple[Hashable, str], ...]
"""For each symbol that stays one, the name of its variable in JAX. Equal sizes may share one."""


def _evaluate(dim: Any, values: Mapping[str, Any]) -> Any:
    """JAX prints a symbolic size as arithmetic on its variables, and offers no other access."""
    if isinstance(dim, int):
        return dim
    return eval(str(dim).replace("^", "**"), {"__builtins__": {}, **_OPERATIONS}, values)


def _evaluated(types: Types, values: Mapping[str, Any]) -> Types:
    return tuple(ArrayType(tuple(_evaluate(d, values) for d in t.shape), t.dtype) for t in types)


def _with_sizes(types: Types, sizes: Mapping[Hashable, Any]) -> Types:
    return tuple(t._replace(shape=tuple(sizes.get(d, d) for d in t.shape)) for t in types)


def _try(function: Function, types: Types, hints: dict[Any, int], naming: Naming) -> Types | None:
    """JAX answers ``n == 4`` with False for a symbol, so its result is checked at the true size."""
    concrete = function.trace(_with_sizes(types, hints))
    names = sorted({name for _, name in naming})
    scope = jax.export.SymbolicScope([f"{name} >= 2" for name in names])
    dims = {name: jax.export.symbolic_shape(name, scope=scope)[0] for name in names}
    try:
        trace = function.trace(_with_sizes(types, hints | {s: dims[n] for s, n in naming}))
        results = _evaluated(trace.results, {name: hints[symbol] for symbol, name in naming})
    except Exception:
        return None
    agrees = (results, trace.structure) == (concrete.results, concrete.structure)
    return trace.results if agrees else None


@functools.lru_cache(maxsize=256)
def _most_general(
    function: Function, types: Types, samples: tuple[tuple[Hashable, int], ...]
) -> tuple[Naming, Types]:
    hints = dict(samples)
    apart = tuple((symbol, f"n{position}") for position, symbol in enumerate(hints))
    if apart and (results := _try(function, types, hints, apart)) is not None:
        return apart, results
    naming: Naming = ()
    best = function.trace(_with_sizes(types, hints)).results
    for size in dict.fromkeys(hints.values()):
        equal = [symbol for symbol, hint in samples if hint == size]
        for group in [equal] if len(equal) == 1 else [equal, *([symbol] for symbol in equal)]:
            wider = (*naming, *((symbol, f"n{len(naming)}") for symbol in group))
            if (results := _try(function, types, hints, wider)) is not None:
                naming, best = wider, results
                if group is equal:
                    break
    return naming, best


class Prediction(NamedTuple):
    """The results of a function, for operands whose symbolic sizes are written as text."""

    function: Function
    operands: Types
    symbols: dict[str, Any]
    naming: dict[Hashable, str]
    results: Types
    """In JAX's variables, and in the symbols that have none."""
    structure: Any

    def at(self, sizes: Mapping[str, Any]) -> Types:
        values = {name: sizes[symbol] for symbol, name in self.naming.items()}  # type: ignore[index]
        return tuple(
            ArrayType(
                tuple(sizes[d] if isinstance(d, str) else _evaluate(d, values) for d in t.shape),
                t.dtype,
            )
            for t in self.results
        )

    def holds(self, *values: int) -> bool:
        sizes: dict[Any, int] = dict(zip(self.symbols, values, strict=True))
        try:
            trace = self.function.trace(_with_sizes(self.operands, sizes))
        except Exception:
            # Dynamo then traces again, and reports it with the user's line.
            return False
        return (trace.results, trace.structure) == (self.at(sizes), self.structure)


def predict(function: Function, operands: Sequence[torch.Tensor]) -> Prediction:
    symbols: dict[str, Any] = {str(n): n for x in operands for n in x.shape if not str(n).isdigit()}
    types = tuple(
        ArrayType(tuple(str(n) if str(n) in symbols else int(n) for n in x.shape), x.dtype)
        for x in operands
    )
    hints: dict[Any, int] = {
        symbol: _UNBACKED_SAMPLE if size.node.hint is None else int(size.node.hint)
        for symbol, size in symbols.items()
    }
    naming, results = _most_general(function, types, tuple(hints.items()))
    unnamed = {hint: symbol for symbol, hint in hints.items() if symbol not in dict(naming)}
    results = tuple(
        t._replace(shape=tuple(unnamed.get(d, d) if isinstance(d, int) else d for d in t.shape))
        for t in results
    )
    structure = function.trace(_with_sizes(types, hints)).structure
    return Prediction(function, types, symbols, dict(naming), results, structure)
