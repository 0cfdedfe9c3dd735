"""The types of a new node's results, from torch's own shape functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dynaxla.compat import fakes, symbolic
from dynaxla.compat.operators import Operator
from dynaxla.ir import layout, sizes
from dynaxla.ir.plan import SymbolInfo, TensorType, Var, map_leaves, samples_of
from dynaxla.ir.sizes import Dim
from dynaxla.ir.traced_types import type_of


class TypeInference:
    def __init__(self, symbols: Mapping[str, SymbolInfo]) -> None:
        self.sandbox = fakes.Sandbox()
        self.samples = samples_of(symbols)
        self.numbers = {name: self.sandbox.symbol(name, n) for name, n in self.samples.items()}
        self.known: dict[str, Dim] = {
            str(symbolic.expression_of(self.numbers[name])): sizes.symbol(name, i.lower, i.upper)
            for name, i in symbols.items()
        }

    def _number(self, dim: Any) -> Any:
        return sizes.substitute(dim, self.numbers, _call)

    def _fake(self, argument: Any) -> Any:
        if not isinstance(argument, Var):
            return self._number(argument)
        if not isinstance(type_ := argument.type, TensorType):
            if type_ is None:
                raise TypeError(f"{argument} has no type")
            # The type of a result cannot depend on a number that is not a size.
            return type_(1)
        shape = list(map(self._number, type_.shape))
        strides = map_leaves(
            self._number, type_.strides or layout.dense_strides(shape, type_.order)
        )
        fake = torch.empty_strided(shape, strides, dtype=type_.dtype, device=type_.device)
        if sizes.same(type_.offset, 0):
            return fake
        return fake.as_strided(shape, strides, self._number(type_.offset))

    def __call__(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A type, or a list of types if `op` returns several values."""
        with self.sandbox.active():
            args, kwargs = map_leaves(self._fake, (args, kwargs))
            returned = op.function(*args, **kwargs)
        if self.sandbox.has_specialized():
            raise TypeError(f"the type of {op.name} is known for fixed sizes only; state it")
        types = map_leaves(lambda value: type_of(value, self.known, self.samples), returned)
        return list(types) if isinstance(types, list | tuple) else types


def _call(function: str, *args: Any) -> Any:
    """Apply a size function symbolically: Python's max would pick the winner at the samples."""
    symbolic_forms: dict[str, Any] = {
        "max": torch.sym_max,
        "min": torch.sym_min,
        "float": torch.sym_float,
    }
    return symbolic_forms.get(function, sizes.FUNCTIONS[function].evaluate)(*args)
