"""Max and average pooling, and their gradients."""

import math
from collections.abc import Sequence

from dynaxla import hlo
from dynaxla.errors import require
from dynaxla.hlo import Value
from dynaxla.ir import sizes, traits
from dynaxla.ir.sizes import Dim
from dynaxla.lowering.arguments import aten, per_axis, shaped
from dynaxla.lowering.numerics import opaque, true_divide
from dynaxla.lowering.rules.indexing import checked
from dynaxla.lowering.rules.resampling import adaptive_windows
from dynaxla.lowering.table import Op, rule
from dynaxla.lowering.windows import Window, channels_first, channels_last

Ints = Sequence[int]

# Up to 3 x 3 x 3. Compile time grows faster than the number of taps, and pooling one axis at a time
# does less work from there on.
_MOST_UNROLLED_TAPS = 27


def _window(op: Op, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)) -> Window:
    require(op.dtype.kind not in ("bool", "complex"), "its operand is not of real numbers")
    return Window(*(per_axis(v, _rank(op)) for v in (kernel, stride or kernel, padding, dilation)))


def _batched(x: Value, window: Window) -> Value:
    return channels_last(x if x.ndim == len(window.kernel) + 2 else hlo.unsqueeze(x, 0))


def _as_result(op: Op, y: Value) -> Value:
    return hlo.reshape(channels_first(y), op.shape)


def _pool(x: Value, combiner: hlo.Combiner, window: Window, counts: Sequence[Dim]) -> Value:
    # One more stride than the padding covers what ceil_mode adds; the excess is cut off.
    pads = [
        (before, after if isinstance(after, int) else before + stride - 1)
        for (before, after), stride in zip(
            window.margins(x.shape[1:-1], counts), window.stride, strict=True
        )
    ]
    kernel, stride, dilation = ([1, *v, 1] for v in (window.kernel, window.stride, window.dilation))
    y = hlo.reduce_window(x, combiner, kernel, stride, [(0, 0), *pads, (0, 0)], dilation)
    for axis, count in enumerate(counts):
        y = hlo.narrow(y, axis + 1, 0, count)
    return y


@rule(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool(
    op: Op, x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[Value, Value]:
    window = _window(op, kernel, stride, padding, dilation)
    x, counts = _batched(x, window), op.shape[-len(window.kernel) :]
    space = [1, *x.shape[1:-1], 1]
    places = hlo.reshape(hlo.iota([sizes.numel(space)], 0, hlo.i32), space)
    if math.prod(window.kernel) <= _MOST_UNROLLED_TAPS:
        best = _pool(x, "maximum", window, counts)
        index = hlo.full(best.shape, -1, hlo.i32)
        taps = zip(window.taps(x, counts, 0), window.taps(places, counts, -1), strict=True)
        for (_, value), (_, place) in taps:
            index = _winner(index, place, value, best)
    else:
        best, index = x, places
        for axis in reversed(range(len(counts))):
            best, index = _max_along(best, index, window, axis, counts[axis])
    return _as_result(op, best), _as_result(op, index)


def _winner(index: Value, place: Value, value: Value, best: Value) -> Value:
    """As in torch, the first maximum wins, but the last NaN. A place in the padding is -1."""
    return hlo.where(hlo.is_nan(value) | (hlo.eq(value, best) & (index < 0)), place, index)


def _max_along(
    x: Value, places: Value, window: Window, axis: int, count: Dim
) -> tuple[Value, Value]:
    """Pool one spatial axis, with a loop over its taps, so that the code does not grow."""
    line, counts = window.along(axis), hlo.replaced(x.shape[1:-1], axis, count)
    best = _pool(x, "maximum", line, counts)
    padded = line.padded(x, counts, 0), line.padded(places, counts, -1)

    def step(start: Value, index: Value) -> list[Value]:
        value, place = (hlo.narrow(y, axis + 1, start, count, line.stride[axis]) for y in padded)
        return [start + line.dilation[axis], _winner(index, place, value, best)]

    state = [hlo.as_value(0, hlo.i64), hlo.full(best.shape, -1, hlo.i32)]
    return best, hlo.loop(state, lambda start, _: start < line.spans[axis], step)[1]


def _rank(op: Op) -> int:
    return traits.of(op.operator).spatial_axes


def _planes(x: Value, rank: int) -> Value:
    """With the spatial axes flattened, as a pooling index counts them."""
    return hlo.reshape(x, [*x.shape[:-rank], sizes.numel(x.shape[-rank:])])


def _places(positions: Sequence[Value], lengths: Sequence[Dim]) -> Value:
    """From ``[..., outputs, window]`` for each axis, ``[..., all outputs, whole window]``."""
    rank, places = len(lengths), hlo.as_value(0, hlo.i64)
    for axis, (position, length) in enumerate(zip(positions, lengths, strict=True)):
        *batch, outputs, window = position.shape
        spread = [*hlo.replaced([1] * rank, axis, outputs), *hlo.replaced([1] * rank, axis, window)]
        places = places * length + hlo.reshape(position, [*batch, *spread])
    shape = places.shape
    merged = [sizes.numel(shape[-2 * rank : -rank]), sizes.numel(shape[-rank:])]
    return hlo.reshape(places, [*shape[: -2 * rank], *merged])


def _max_of_windows(op: Op, values: Value, places: Value) -> list[Value | None]:
    """Over the last axis. The first maximum wins, but the last NaN."""
    best = hlo.reduce_max(values, [-1], keepdim=True)
    first = hlo.reduce_min(hlo.where(hlo.eq(values, best), places, hlo.i64.highest), [-1])
    last_nan = hlo.reduce_max(hlo.where(hlo.is_nan(values), places, -1), [-1])
    return shaped(op, best, hlo.where(last_nan < 0, first, last_nan))


@rule(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(op: Op, x: Value, size: Ints) -> list[Value | None]:
    require(x.dtype.is_float, "its operand is not of real floats")
    rank = _rank(op)
    planes = _planes(x, rank)
    if all(sizes.same(length, 1) for length in op.shape[-rank:]):
        return _max_of_windows(op, planes, hlo.iota(planes.shape, -1))
    windows = map(adaptive_windows, x.shape[-rank:], op.shape[-rank:])
    places = _places([hlo.constant(table[0], hlo.i64) for table in windows], x.shape[-rank:])
    taken = hlo.take(planes, [places], [planes.ndim - 1])
    return _max_of_windows(op, hlo.transpose(taken, [*range(2, taken.ndim), 0, 1]), places)


@rule(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    op: Op, x: Value, kernel: Ints, size: Ints, samples: Value
) -> list[Value | None]:
    rank = _rank(op)
    require(x.dtype is samples.dtype and x.dtype in (hlo.f32, hlo.f64), "it needs wide floats")
    planes = _planes(x if x.ndim == rank + 2 else hlo.unsqueeze(x, 0), rank)
    samples, positions = hlo.narrow(samples, 0, 0, planes.shape[0]), []
    for axis, window in enumerate(per_axis(kernel, rank)):
        count, last = int(op.shape[axis - rank]), int(x.shape[axis - rank]) - window
        # For images, torch has the width's sample first.
        sample = hlo.narrow(samples, 2, 1 - axis if rank == 2 else axis, 1)
        step, outputs = last / max(count - 1, 1), hlo.iota([count], 0, x.dtype)
        scaled = (opaque(outputs + sample) * step, sample * step)
        start, origin = (hlo.convert(value, hlo.i64) for value in scaled)
        starts = hlo.where(outputs < count - 1, start - origin, last)
        positions.append(hlo.unsqueeze(starts, -1) + hlo.iota([window], 0))
    places = _places(positions, x.shape[-rank:])
    values = hlo.take_along(planes, _planes(places, 2), 2)
    return _max_of_windows(op, hlo.reshape(values, places.shape), places)


def _unpool(op: Op, x: Value, places: Value, combiner: hlo.Combiner | None) -> Value:
    x, places = _planes(x, _rank(op)), _planes(places, _rank(op))
    zeros = hlo.full([*x.shape[:-1], sizes.numel(op.shape[-_rank(op) :])], 0, x.dtype)
    return hlo.reshape(hlo.put_along(zeros, places, x.ndim - 1, x, combiner), op.shape)


@rule(aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default)
@rule(aten.adaptive_max_pool2d_backward.default, aten.adaptive_max_pool3d_backward.default)
@rule(aten.fractional_max_pool2d_backward.default, aten.fractional_max_pool3d_backward.default)
def max_pool_backward(op: Op, grad: Value, x: Value, *arguments: Value) -> Value:
    return _unpool(op, hlo.widen(grad), arguments[-1], "add")


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(op: Op, x: Value, places: Value, *geometry: Ints) -> Value:
    area = sizes.numel(op.shape[-_rank(op) :])
    return _unpool(op, x, checked(places, area, error=RuntimeError), None)


def _divisors(
    window: Window, lengths: Sequence[Dim], like: Value, count_padding: bool, override: int | None
) -> Value:
    if override:
        return hlo.as_value(override, like.dtype)
    total = hlo.as_value(1, hlo.i64)
    for axis, length in enumerate(lengths):
        pad = window.padding[axis]
        start = hlo.iota([like.shape[axis + 1]], 0) * window.stride[axis] - pad
        end = hlo.minimum(start + window.kernel[axis], length + (pad if count_padding else 0))
        count = end - (start if count_padding else hlo.maximum(start, 0))
        total = total * hlo.broadcast_in_dim(count, [*like.shape[1:-1], 1], [axis])
    return hlo.convert(total, like.dtype)


@rule(aten.avg_pool2d.default, aten.avg_pool3d.default)
def average_pool(
    op: Op,
    x: Value,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_padding: bool,
    override: int | None,
) -> Value:
    window = _window(op, kernel, stride, padding)
    x = _batched(hlo.widen(x), window)
    sums = _pool(x, "add", window, op.shape[-len(window.kernel) :])
    divisors = _divisors(window, x.shape[1:-1], sums, count_padding, override)
    return _as_result(op, true_divide(sums, divisors))


@rule(aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default)
def average_pool_backward(
    op: Op,
    grad: Value,
    x: Value,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_padding: bool,
    override: int | None,
) -> Value:
    window = _window(op, kernel, stride, padding)
    rank = len(window.kernel)
    grad, lengths = _batched(hlo.widen(grad), window), op.shape[-rank:]
    shares = grad / _divisors(window, lengths, grad, count_padding, override)
    spread = hlo.pad(shares, 0, [(0, 0), *((0, 0, step - 1) for step in window.stride), (0, 0)])
    margins = [size - 1 - pad for size, pad in zip(window.kernel, window.padding, strict=True)]
    margins_after = [
        (before, before + step) for before, step in zip(margins, window.stride, strict=True)
    ]
    sums = hlo.reduce_window(
        spread, "add", [1, *window.kernel, 1], [1] * (rank + 2), [(0, 0), *margins_after, (0, 0)]
    )
    for axis, length in enumerate(lengths):
        sums = hlo.narrow(sums, axis + 1, 0, length)
    return _as_result(op, sums)
