"""The ``_foreach`` ops of optimizers: the plain op's rule, once for each tensor of the list."""

import functools
from collections.abc import Sequence
from typing import Any

from dynaxla import hlo
from dynaxla.hlo import Operand, Value
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.table import Op, rule

_UNARY = """
    abs acos asin atan ceil clone cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p
    log2 max neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero
"""
_PLAIN = {f"_foreach_{name}": getattr(aten, name).default for name in _UNARY.split()} | {
    "_foreach_clamp_max": aten.minimum.default,
    "_foreach_clamp_min": aten.maximum.default,
    "_foreach_copy": aten.copy.default,
    "_foreach_div": aten.div.Tensor,
    "_foreach_lerp": aten.lerp.Tensor,
    "_foreach_maximum": aten.maximum.default,
    "_foreach_minimum": aten.minimum.default,
    "_foreach_mul": aten.mul.Tensor,
}


def _each(plain: Any, op: Op, *args: Any, **kwargs: Any) -> list[Value]:
    def item(argument: Any, position: int) -> Any:
        return argument[position] if isinstance(argument, list | tuple) else argument

    return [
        op.lower_as(
            plain,
            [item(argument, position) for argument in args],
            {name: item(argument, position) for name, argument in kwargs.items()},
            result,
        )
        for position, result in enumerate(op.results)
    ]


for _name, _plain in _PLAIN.items():
    rule(getattr(aten, _name))(functools.partial(_each, _plain))


def add(
    plain: Any, op: Op, tensors: Sequence[Value], others: Any, *, alpha: Operand = 1
) -> list[Value]:
    return _each(plain, op, tensors, others, alpha=alpha)


def add_scaled(
    plain: Any, op: Op, tensors: Sequence[Value], a: Any, b: Any, scale: Any
) -> list[Value]:
    if isinstance(scale, Value) and scale.ndim:
        scale = [hlo.reshape(hlo.narrow(scale, 0, i, 1), []) for i in range(len(tensors))]
    return _each(plain, op, tensors, a, b, value=scale)


rule(aten._foreach_add)(functools.partial(add, aten.add.Tensor))
rule(aten._foreach_sub)(functools.partial(add, aten.sub.Tensor))
rule(aten._foreach_addcmul)(functools.partial(add_scaled, aten.addcmul.default))
rule(aten._foreach_addcdiv)(functools.partial(add_scaled, aten.addcdiv.default))


@rule(aten._foreach_pow.Scalar, aten._foreach_pow.ScalarList)
def power_by_numbers(op: Op, bases: Any, exponents: Any) -> list[Value]:
    return _each(aten.pow.Tensor_Scalar, op, bases, exponents)


@rule(aten._foreach_pow.List, aten._foreach_pow.ScalarAndTensor)
def power_by_tensors(op: Op, bases: Any, exponents: Any) -> list[Value]:
    return _each(aten.pow.Tensor_Tensor, op, bases, exponents)


@rule(aten._foreach_norm)
def norm(op: Op, tensors: Sequence[Value], order: float, dtype: object) -> list[Value]:
    return _each(aten.linalg_vector_norm.default, op, tensors, order)
