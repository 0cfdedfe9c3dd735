"""The fused kernels of Adam and AdamW, once AOTAutograd has made them functional.

Each gives the new value of every list that the op would write. As in torch's kernels, a step is
computed in float32 at least, and `found_inf` skips it.
"""

import functools
from collections.abc import Callable, Sequence

from dynaxla import hlo
from dynaxla.hlo import Operand, Value
from dynaxla.lowering.arguments import aten
from dynaxla.lowering.numerics import true_divide
from dynaxla.lowering.promotion import cast, literal
from dynaxla.lowering.table import Op, rule

Tensors = Sequence[Value]
Step = Callable[..., Sequence[Value]]


def _double(x: Operand) -> Value:
    """The kernels work out their factors from Python's floats."""
    return hlo.reshape(cast(x, hlo.f64), [])


def _each(
    step: Step,
    lists: Sequence[Tensors],
    maximize: bool,
    grad_scale: Value | None,
    found_inf: Value | None,
) -> list[list[Value]]:
    """`lists` are the parameters, the gradients and the states; an empty one is left out.

    `step` takes a position and one tensor of each, and returns the parameter and the states.
    """
    present = [tensors for tensors in lists if tensors]
    columns = []
    for position, old in enumerate(zip(*present, strict=True)):
        parameter, grad, *states = map(hlo.widen, old)
        if grad_scale is not None:
            grad = true_divide(grad, cast(_double(grad_scale), grad.dtype))
        parameter, *states = step(position, parameter, -grad if maximize else grad, *states)
        new = [
            hlo.convert(x, like.dtype)
            for x, like in zip([parameter, grad, *states], old, strict=True)
        ]
        if found_inf is not None:
            skips = hlo.eq(_double(found_inf), 1)
            new = [hlo.where(skips, *pair) for pair in zip(old, new, strict=True)]
        columns.append(new)
    return [list(row) for row in zip(*columns, strict=True)]


def _decayed(grad: Value, parameter: Value, weight_decay: Operand) -> Value:
    return grad if literal(weight_decay) == 0 else grad + parameter * cast(weight_decay, grad.dtype)


def _adam(
    decoupled: bool,
    op: Op,
    parameters: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    lr: Operand,
    beta1: Operand,
    beta2: Operand,
    weight_decay: Operand,
    eps: Operand,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Value | None,
    found_inf: Value | None,
) -> list[list[Value]]:
    rate, first, second = map(_double, (lr, beta1, beta2))

    def step(
        position: int, x: Value, grad: Value, mean: Value, square: Value, *peak: Value
    ) -> Tensors:
        factor, count = functools.partial(cast, dtype=x.dtype), _double(steps[position])
        if decoupled:
            x = x * factor(1 - rate * _double(weight_decay))
        else:
            grad = _decayed(grad, x, weight_decay)
        mean = mean + (grad - mean) * factor(1 - first)
        square = square * factor(second) + grad * grad * factor(1 - second)
        peaks = [hlo.maximum(old, square) for old in peak] if amsgrad else list(peak)
        root = hlo.sqrt(peaks[0] if amsgrad else square)
        # Stored, or each element would work out these powers again.
        correction, size = hlo.barrier(
            factor(hlo.sqrt(1 - hlo.power(second, count))),
            factor(rate / (1 - hlo.power(first, count))),
        )
        return [x - size * mean / (root / correction + factor(eps)), mean, square, *peaks]

    return _each(step, [parameters, grads, means, squares, peaks], maximize, grad_scale, found_inf)


rule(aten._fused_adam.default)(functools.partial(_adam, False))
rule(aten._fused_adamw.default)(functools.partial(_adam, True))
