"""Get denormals past the parts of XLA:CPU that take them for zero, whatever a thread's mode.

Its `exp`, `log` and `rsqrt` end at the smallest normal number, so other numbers are scaled on the
way in and out. That costs a tenth of their time, and a large array gets a polynomial instead.
No form meets a denormal where its operand and its result are none, as in the `exp` of a mask's
large negative number: some processors are very slow with them.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from dynaxla import hlo
from dynaxla.hlo import Value
from dynaxla.hlo.graph import Instruction
from dynaxla.hlo.rewriting import MOVES, UNFUSED, behind, live_blocks, rebuild, wrap_results
from dynaxla.lowering import transcendental
from dynaxla.lowering.numerics import bits_of, opaque, polynomial

_INFO = {hlo.f32: torch.finfo(torch.float32), hlo.f64: torch.finfo(torch.float64)}
# Makes every denormal normal, and has a whole square root.
_SCALE = 2.0**54
# Below this, a polynomial saves less than it costs to compile, and to share among threads.
_FEWEST_ELEMENTS = 2**15
# In two parts, of which the first has so few bits that its multiples are exact.
_LOG_2 = 0.693359375, -2.1219444005469057e-4


def _either(condition: Value, a: float, b: float, like: Value) -> Value:
    return hlo.where(condition, hlo.as_value(a, like.dtype.real), b)


def _times(x: Value, factor: Value) -> Value:
    """A complex product would turn an infinite part into NaN."""
    if x.dtype.is_complex:
        return hlo.make_complex(hlo.real(x) * factor, hlo.imag(x) * factor)
    return x * factor


def _scaled_exp(x: Value) -> Value:
    info = _INFO[x.dtype.real]
    # A whole number, so that adding it is exact, and just enough to span the denormals.
    shift = math.ceil(math.log(2 / info.eps))
    is_low = hlo.real(x) < math.ceil(math.log(info.tiny))
    # Subtracting keeps the sign of an imaginary zero.
    raised = hlo.where(is_low, x - -shift, x)
    return _times(hlo.exp(raised), _either(is_low, math.exp(-shift), 1, x))


def _scaled_log(x: Value) -> Value:
    is_low = hlo.absolute(x) < _INFO[x.dtype.real].tiny
    raised = _times(x, _either(is_low, _SCALE, 1, x))
    return hlo.log(raised) - hlo.convert(_either(is_low, math.log(_SCALE), 0, x), x.dtype)


def _scaled_rsqrt(x: Value) -> Value:
    is_low = hlo.absolute(x) < _INFO[x.dtype.real].tiny
    raised = _times(x, _either(is_low, _SCALE, 1, x))
    return _times(hlo.rsqrt(raised), _either(is_low, _SCALE**0.5, 1, x))


def _shortened(series: list[float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients of a nearly best polynomial for a long power series, from `low` to `high`."""
    exact: Any = np.polynomial.Polynomial(series).convert([low, high], np.polynomial.Chebyshev)
    return exact.cutdeg(degree).convert(kind=np.polynomial.Polynomial).coef.tolist()


_EXP_TAILS = {
    dtype: _shortened([1 / math.factorial(k) for k in range(2, 18)], -0.35, 0.35, degree)
    for dtype, degree in ((hlo.f32, 4), (hlo.f64, 9))
}
_LOG_TAIL = _shortened([(-1) ** (k + 1) / k for k in range(2, 26)], -0.3, 0.42, 8)


def _series(x: Value, tail: list[float]) -> Value:
    """``x + x**2 * tail(x)``, in two halves that the processor works on at once."""
    square = x * x
    return x + square * (polynomial(square, tail[::2]) + x * polynomial(square, tail[1::2]))


def _polynomial_exp(x: Value) -> Value:
    """The power of two comes in two factors. At the lower bound both are zero."""
    if x.dtype.is_complex:
        return _scaled_exp(x)
    info = _INFO[x.dtype]
    bias, shift = 1 - round(math.log2(info.tiny)), -round(math.log2(info.eps))
    low, high = -2 * bias * math.log(2), (bias + 2) * math.log(2)
    rest = hlo.where(x < low, low, hlo.where(x > high, high, x))
    twos = hlo.floor(rest * math.log2(math.e) + 0.5)
    for part in _LOG_2:
        rest = opaque(rest - twos * part)
    # The lowest bits of this sum hold the sum of the factors' exponents.
    both = bits_of(twos + (1.5 * 2**shift + 2 * bias))
    half = hlo.elementwise("shift_right_logical", both, 1)
    result = 1 + _series(rest, _EXP_TAILS[x.dtype])
    for exponent in (half, both - half):
        result = result * hlo.bitcast(exponent << shift, x.dtype)
    return result


def _polynomial_log(x: Value) -> Value:
    if x.dtype is not hlo.f32:
        return _scaled_log(x)
    twos, mantissa = transcendental.exponent_and_mantissa(x)
    result = twos * _LOG_2[0] + (twos * _LOG_2[1] + _series(mantissa - 1, _LOG_TAIL))
    otherwise = hlo.where(x < 0, math.nan, hlo.where(hlo.eq(x, 0), -math.inf, x))
    return hlo.where((x > 0) & (x < math.inf), result, otherwise)


_Forms = Mapping[str, Callable[[Value], Value]]
_SCALED: _Forms = {"exponential": _scaled_exp, "log": _scaled_log, "rsqrt": _scaled_rsqrt}
_LARGE: _Forms = {**_SCALED, "exponential": _polynomial_exp, "log": _polynomial_log}


def _magnitudes(x: Value) -> np.ndarray:
    """Those of a float32 or float64 constant, or else none."""
    source = behind(x, MOVES).op
    is_known = source.name == "constant" and x.dtype in _INFO
    return np.abs(source.attributes["value"]) if is_known else np.empty(0)


def _absorbs_denormals(op: Instruction) -> bool:
    """A sum with a constant such as 1, or a norm's epsilon, loses them and never is one."""
    if op.name not in ("add", "subtract") or not (info := _INFO.get(op.results[0].dtype)):
        return False
    known = [sizes for sizes in map(_magnitudes, op.operands) if sizes.size]
    return any(sizes.min() > 8 * info.tiny / info.eps for sizes in known)


def _may_meet_denormals(block: hlo.Block, ops: list[Instruction]) -> set[Instruction]:
    exposed = {x.op for op in ops if not _absorbs_denormals(op) for x in op.operands}
    exposed |= {x.op for x in block.results}

    def matters(op: Instruction) -> bool:
        if op.name == "exponential":
            return op in exposed
        return not _absorbs_denormals(behind(op.operands[0], (*MOVES, "reduce_precision")).op)

    found = (op for op in ops if op.name in _SCALED and op.results[0].dtype.real in _INFO)
    return set(filter(matters, found))


def _repeated(ops: list[Instruction]) -> set[Instruction]:
    """XLA would compute a polynomial in these anew for each element of a broadcast."""
    found: set[Instruction] = set()
    for op in reversed(ops):
        if op.name == "broadcast_in_dim" or (op in found and op.name not in (*UNFUSED, "reduce")):
            found.update(x.op for x in op.operands)
    return found


def _extend(block: hlo.Block, ops: list[Instruction], large: _Forms) -> None:
    repeated = _repeated(ops)

    def extended(op: Instruction) -> Value:
        [x] = op.operands
        forms = _SCALED if op in repeated or x.volume < _FEWEST_ELEMENTS else large
        return forms[op.name](x.buffer)

    rebuild(block, _may_meet_denormals(block, ops), extended)


def extend_functions(main: hlo.Block) -> None:
    for block, ops in live_blocks(main):
        _extend(block, ops, _LARGE)


def scale_functions(main: hlo.Block) -> None:
    """For a program that may run elsewhere too, where a device's own `exp` is the fastest."""
    for block, ops in live_blocks(main):
        _extend(block, ops, _SCALED)


def _holds_denormals(op: Instruction) -> bool:
    if op.name != "constant" or not (info := _INFO.get(op.results[0].dtype)):
        return False
    sizes = _magnitudes(op.results[0])
    return bool(((sizes > 0) & (sizes < info.tiny)).any())


def hide_constants(main: hlo.Block) -> None:
    """jaxlib 0.10 gives two loops the same code if they differ only in such a constant."""
    for block, ops in live_blocks(main):
        wrap_results(block, set(filter(_holds_denormals, ops)), lambda x: hlo.barrier(x)[0])
