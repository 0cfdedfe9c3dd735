"""A typed StableHLO builder that knows nothing of torch.

Shapes may hold symbolic sizes. Every op here is right on padded values, so code that is written
in these ops needs no padding rule of its own.
"""

from dynaxla.hlo.axes import capacity
from dynaxla.hlo.control import barrier, branch, check, loop
from dynaxla.hlo.convolutions import convolution, fft
from dynaxla.hlo.custom_calls import custom_call, row_major
from dynaxla.hlo.dots import einsum
from dynaxla.hlo.dtypes import (
    DType,
    bf16,
    c64,
    c128,
    f8e4m3fn,
    f8e4m3fnuz,
    f8e5m2,
    f8e5m2fnuz,
    f8e8m0fnu,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    pred,
    u8,
    u16,
    u32,
    u64,
)
from dynaxla.hlo.elementwise import (
    absolute,
    as_value,
    atan2,
    bitcast,
    ceil,
    clamp,
    conjugate,
    convert,
    cos,
    divide,
    elementwise,
    eq,
    erf,
    exp,
    expm1,
    fence,
    floor,
    ge,
    gt,
    imag,
    is_finite,
    is_nan,
    le,
    log,
    log1p,
    lt,
    make_complex,
    maximum,
    minimum,
    ne,
    power,
    real,
    remainder,
    rsqrt,
    sin,
    sqrt,
    tanh,
    where,
    widen,
)
from dynaxla.hlo.functions import call_foreign, function
from dynaxla.hlo.graph import Block, Builder, Check, Number, Operand, Value, builder
from dynaxla.hlo.indexing import put, put_along, take, take_along
from dynaxla.hlo.module import Module
from dynaxla.hlo.overlaps import detach_overlapping_updates
from dynaxla.hlo.overrides import overridable
from dynaxla.hlo.padding import align, compact, mask, size_value
from dynaxla.hlo.reductions import (
    Combiner,
    cumulative,
    identity,
    reduce,
    reduce_max,
    reduce_min,
    reduce_sum,
    reduce_window,
    reduce_with,
    sort,
)
from dynaxla.hlo.rounding import round_products
from dynaxla.hlo.shapes import (
    broadcast_all,
    broadcast_in_dim,
    broadcast_to,
    concatenate,
    conform,
    full,
    iota,
    move_axis,
    narrow,
    pad,
    physical_order,
    reshape,
    reverse,
    squeeze,
    stack,
    transpose,
    unsqueeze,
    untranspose,
    update_slice,
)
from dynaxla.hlo.static import constant, replaced
