"""What makes padding invisible: true sizes as values, masks, and changes of packing.

Padding may hold anything, NaN included. It is replaced with `select` before it could reach a
result, and never multiplied away.
"""

from collections.abc import Iterable, Sequence

from dynaxla.errors import NeedsExact
from dynaxla.hlo import axes, dtypes, static
from dynaxla.hlo.attributes import Enum
from dynaxla.hlo.dtypes import DType
from dynaxla.hlo.graph import Value, builder, emit
from dynaxla.ir import sizes
from dynaxla.ir.sizes import Call, Dim, Size, Symbol

_LESS = {"comparison_direction": Enum("comparison_direction", "LT")}


def _spread(scalar: Value, like: Value) -> Value:
    return static.broadcast(scalar, like.shape, []) if scalar.ndim < like.ndim else scalar


def _arithmetic(name: str, a: Value, b: Value) -> Value:
    return emit(name, [a, _spread(b, a)], a.shape, a.dtype)


def _floor_remainder(a: Value, b: Value) -> Value:
    return _arithmetic("remainder", _arithmetic("add", _arithmetic("remainder", a, b), b), b)


def _atom_value(atom: Symbol | Call) -> Value:
    if isinstance(atom, Symbol):
        return builder().symbols[atom.name]
    if atom.function not in ("floordiv", "mod", "max", "min"):
        raise NeedsExact(sizes.symbols_of(*atom.args))
    a, b = (size_value(arg) for arg in atom.args)  # type: ignore[arg-type]
    if atom.function == "mod":
        return _floor_remainder(a, b)
    if atom.function == "floordiv":
        return _arithmetic("divide", _arithmetic("subtract", a, _floor_remainder(a, b)), b)
    return _arithmetic("maximum" if atom.function == "max" else "minimum", a, b)


def size_value(dim: Dim, dtype: DType = dtypes.i64) -> Value:
    """The true value of a size, as a scalar."""
    if not isinstance(dim, Size):
        return static.constant(dim, dtype)
    total = None
    for atoms, scale in dim.terms.items():
        term = static.constant(scale, dtypes.i64) if scale != 1 or not atoms else None
        for value in map(_atom_value, atoms):
            term = value if term is None else _arithmetic("multiply", term, value)
        assert term is not None
        total = term if total is None else _arithmetic("add", total, term)
    assert total is not None
    return total if dtype is dtypes.i64 else emit("convert", [total], (), dtype)


def _factor_indices(dim: Dim, dtype: DType) -> Iterable[tuple[Dim, Value]]:
    """For each factor of the axis, the index along it of every buffer position."""
    factors = dim.factors if isinstance(dim, Size) and dim.factors else (dim,)
    extent = [axes.capacity(factor) for factor in factors]
    for position, factor in enumerate(factors):
        index = static.iota(extent[position], dtype)
        if len(factors) > 1:
            index = static.broadcast(index, extent, [position])
        yield factor, static.reshape(index, [dim])


def positions(dim: Dim, dtype: DType = dtypes.i64) -> Value:
    """The true index of each buffer position along an axis."""
    total = None
    for factor, index in _factor_indices(dim, dtype):
        if total is not None:
            scaled = _arithmetic("multiply", total, size_value(factor, dtype))
            index = _arithmetic("add", scaled, index)
        total = index
    assert total is not None
    return total


def _less(index: Value, limit: Dim) -> Value:
    bound = _spread(size_value(limit, index.dtype), index)
    return emit("compare", [index, bound], index.shape, dtypes.pred, _LESS)


def before(shape: Sequence[Dim], axis: int, limit: Dim) -> Value:
    """True where the index along `axis` is less than `limit`."""
    return static.broadcast(_less(positions(shape[axis], dtypes.i32), limit), shape, [axis])


def valid(shape: Sequence[Dim], along: Iterable[int]) -> Value | None:
    """False in the padding of the axes `along`; None if they have none."""
    result = None
    for axis in along:
        if not isinstance(shape[axis], Size):
            continue
        for factor, index in _factor_indices(shape[axis], dtypes.i32):
            if isinstance(factor, Size):
                inside = static.broadcast(_less(index, factor), shape, [axis])
                result = inside if result is None else _arithmetic("and", result, inside)
    return result


def mask(x: Value, along: Iterable[int], fill: Value | float) -> Value:
    """Replace the padding of the axes `along` with a scalar."""
    along = list(along)
    inside = valid(x.shape, along)
    if inside is None:
        return x
    if x.op.name == "transpose":
        # Mask it in physical order, so that the transpose can still cancel or fold into a dot.
        order = x.op.attributes["permutation"]
        stored = x.op.operands[0].labelled([x.shape[order.index(a)] for a in range(x.ndim)])
        masked = mask(stored, [order[axis] for axis in along], fill)
        return emit("transpose", [masked], x.shape, x.dtype, x.op.attributes)
    scalar = fill if isinstance(fill, Value) else static.constant(fill, x.dtype)
    return emit("select", [inside, x, _spread(scalar, x)], x.shape, x.dtype)


def fit(x: Value, axis: int, dim: Dim) -> Value:
    """Cut or extend the buffer so that its prefix along `axis` is an axis `dim`."""
    if _is_gathered_rows(x) and axis < x.ndim - 1 and axes.capacity(dim) > x.extent[axis]:
        # Gather more rows: a loop that pads what it gathers does not vectorize.
        rows, picks = x.op.operands[0].op.operands
        picks = static.grow(static.reshape(picks, x.extent[:-1]), axis, axes.capacity(dim))
        picks = static.reshape(picks, [picks.volume])
        picks = emit("optimization_barrier", [picks], picks.shape, picks.dtype)
        return static.reshape(
            static.gather_axis(rows, 0, picks), static.replaced(x.shape, axis, dim)
        )
    return static.slice_axis(static.grow(x, axis, axes.capacity(dim)), axis, 0, dim)


def _is_gathered_rows(x: Value) -> bool:
    """Whether `x` is rows of a matrix that `repack` has picked."""
    if x.op.name != "reshape" or (gathered := x.op.operands[0]).op.name != "gather":
        return False
    picks_rows = gathered.op.attributes["dimension_numbers"] == static.gather_dimensions(2, 0)
    return picks_rows and gathered.op.operands[1].ndim == 1 and gathered.extent[1] == x.extent[-1]


def repack(x: Value, axis: int, dim: Dim) -> Value:
    """Pack `axis` as `dim`, which has the same true size."""
    current = x.shape[axis]
    if axes.same_packing(current, dim):
        return x
    if isinstance(current, int) and isinstance(dim, int):
        raise ValueError(f"axis {axis} of {x} should have size {dim}")
    if not axes.is_interleaved(current) and not axes.is_interleaved(dim):
        return fit(x, axis, dim)
    rest = positions(dim)
    minor = axes.factors_of([current])[1:]
    source, stride = _spread(size_value(0), rest), 1
    for factor in reversed(minor):
        index = _arithmetic("remainder", rest, size_value(factor))
        source = _arithmetic("add", source, _arithmetic("multiply", index, size_value(stride)))
        rest = _arithmetic("divide", rest, size_value(factor))
        stride *= axes.capacity(factor)
    source = _arithmetic("add", source, _arithmetic("multiply", rest, size_value(stride)))
    return static.gather_axis(x, axis, source)


def align(x: Value, shape: Sequence[Dim]) -> Value:
    """Pack `x` as `shape`, which has the same true sizes."""
    if x.ndim != len(shape):
        raise ValueError(f"{x} should have shape {list(shape)}")
    for axis, dim in enumerate(shape):
        x = repack(x, axis, dim)
    return x


def compact(x: Value, along: Iterable[int]) -> Value:
    """Move all padding of the axes `along` to their ends, for an op that cares about position."""
    for axis in along:
        x = repack(x, axis, axes.as_prefix(x.shape[axis]))
    return x
