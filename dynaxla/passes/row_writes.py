"""Write back only what changed, as when a step of decoding fills one row of a cache.

Functionalization turns such writes into new copies of the whole input. If XLA need not hand the
last copy out, the writes are repeated on the input itself, from their indices and their new rows.
The functional ops stay, and have checked the indices before anything is written.
"""

import functools
from typing import Any, NamedTuple

import torch

from dynaxla import targets
from dynaxla.compat.operators import Operator, aten, operator_of
from dynaxla.ir import sizes
from dynaxla.ir.plan import Node, Place, Plan, TensorType, Var, leaves, map_leaves
from dynaxla.ir.rewriter import Rewriter
from dynaxla.options import Options

_IN_PLACE: dict[Any, Any] = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.index_fill.int_Tensor: aten.index_fill_.int_Tensor,
    aten.index_reduce.default: aten.index_reduce_.default,
    aten.put.default: aten.put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter.reduce: aten.scatter_.reduce,
    aten.scatter.value_reduce: aten.scatter_.value_reduce,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.scatter_reduce.two: aten.scatter_reduce_.two,
}
_VIEW_OF_SCATTER: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
# A write to more of the input than this is better done by XLA and copied back.
_LARGEST_SHARE = 0.5

Call = tuple[Operator, list[Any], dict[str, Any]]
Path = tuple[Call, ...]
"""Views, applied to the input one after another."""


class _Write(NamedTuple):
    path: Path
    call: Call
    node: Node


def write_through(target: torch.Tensor, *writes: Any) -> torch.Tensor:
    """Each write is a list of ``(op, args, names, values)``: views, and then an in-place op."""
    for calls in writes:
        x = target
        for op, args, names, values in calls:
            x = op(x, *args, **dict(zip(names, values, strict=True)))
    return target


def _same_elements(a: TensorType, b: TensorType) -> bool:
    """Whether two views of one tensor are the same view."""
    if a.strides is None or b.strides is None or not sizes.same_shape(a.shape, b.shape):
        return False
    axes = zip(a.shape, a.strides, b.strides, strict=True)
    has_strides = all(sizes.same(n, 1) or sizes.same(own, other) for n, own, other in axes)
    return has_strides and a.dtype is b.dtype and sizes.same(a.offset, b.offset)


class _Trace(NamedTuple):
    """A value that equals a view of the input, once some writes have been made."""

    path: Path
    view: TensorType
    writes: list[_Write]


def _is_repeatable(node: Node) -> bool:
    """A view or a write that ATen can apply to the input itself."""
    function = node.op.function
    is_known = node.traits.view or function in _IN_PLACE or function in _VIEW_OF_SCATTER
    is_plain = not node.returns_many and not node.traits.addresses_storage
    return is_known and is_plain and node.place in (Place.XLA, Place.VIEW)


class _Tracer:
    def __init__(self, rewriter: Rewriter, target: Var) -> None:
        self.rewriter = rewriter
        self.traces: dict[Var, _Trace | None] = {target: _Trace((), target.tensor, [])}

    def trace(self, var: Var) -> _Trace | None:
        """With a stack of its own, for a chain may be longer than Python's allows."""
        pending = [var]
        while pending:
            node = self.rewriter.analysis.producer(pending[-1])
            if pending[-1] in self.traces or not node or not _is_repeatable(node):
                self.traces.setdefault(pending.pop(), None)
                continue
            operands = node.args[: 2 if node.op.function in _VIEW_OF_SCATTER else 1]
            if unknown := [operand for operand in operands if operand not in self.traces]:
                pending += unknown
            else:
                self.traces[pending.pop()] = self._follow(node)
        return self.traces[var]

    def _follow(self, node: Node) -> _Trace | None:
        function, (first, *rest) = node.op.function, node.args
        if not (base := self.traces[first]):
            return None
        if function in _IN_PLACE:
            call = operator_of(_IN_PLACE[function]), rest, node.kwargs
            return base._replace(writes=[*base.writes, _Write(base.path, call, node)])
        if node.traits.view:
            return self._viewed(base, (node.op, rest, node.kwargs))
        source, *where = rest
        view = operator_of(_VIEW_OF_SCATTER[function]), where, node.kwargs
        if not (part := self._viewed(base, view)):
            return None
        inner, earlier = self.traces[source], [write.node for write in base.writes]
        continues = inner and [write.node for write in inner.writes[: len(earlier)]] == earlier
        if inner and continues and _same_elements(inner.view, part.view):
            return base._replace(writes=inner.writes)
        call = operator_of(aten.copy_.default), [source], {}
        return base._replace(writes=[*base.writes, _Write(part.path, call, node)])

    def _viewed(self, base: _Trace, call: Call) -> _Trace | None:
        op, args, kwargs = call
        if any(isinstance(leaf, Var) for leaf in leaves([args, list(kwargs.values())])):
            is_placed = base.view is not _UNKNOWN
            return _Trace((*base.path, call), _UNKNOWN, base.writes) if is_placed else None
        try:
            view = self.rewriter.infer(op, [Var(0, base.view), *args], kwargs)
        except Exception:
            # The copy could be viewed so, but the input's strides do not allow it.
            return None
        return _Trace((*base.path, call), view, base.writes)


_UNKNOWN = TensorType(torch.bool, (), "", ())
"""Of a view whose place is only known at run time."""


def _is_small(writes: list[_Write], target: Var, samples: dict[str, int]) -> bool:
    def elements(var: Any) -> int:
        is_tensor = isinstance(var, Var) and isinstance(var.type, TensorType)
        return sizes.substitute(sizes.numel(var.tensor.shape), samples) if is_tensor else 0

    written = sum(max(map(elements, leaves(write.call[1]))) for write in writes)
    return len(writes) == 1 or written <= _LARGEST_SHARE * elements(target)


def _as_arguments(write: _Write) -> list[Any]:
    calls = (*write.path, write.call)
    return [[op, list(args), list(kwargs), list(kwargs.values())] for op, args, kwargs in calls]


def _compact(rewriter: Rewriter, written: set[Var], x: Any) -> Any:
    """An operand of a write, in memory of its own that is no larger than it.

    A view could be read while its base is written, or keep all of that base. And a new value of a
    slice has the strides of the slice, which may span the whole input.
    """
    if not isinstance(x, Var) or not isinstance(x.type, TensorType):
        return x
    root = rewriter.analysis.root(x)
    is_input = rewriter.analysis.producer(root) is None
    if root not in written and (is_input or (root is x and x.tensor.dense)):
        return x
    copy = rewriter.emit(aten.clone.default, x)
    rewriter.analysis.producer(copy).place = Place.XLA  # type: ignore[union-attr]
    return copy


def narrow_write_backs(plan: Plan, options: Options) -> None:
    write_backs = [node for node in plan.graph.nodes if node.place is Place.WRITE_BACK]
    if not write_backs:
        return
    written, samples = {node.args[0] for node in write_backs}, plan.samples
    with Rewriter(plan) as rewriter:
        rewriter.anchor, compact = write_backs[0], functools.partial(_compact, rewriter, written)
        for node in write_backs:
            if node.op.function is not aten.copy_.default:
                continue
            target, source = node.args[:2]
            if isinstance(target.type, TensorType) and target.type.device in targets.RESIDENT:
                continue  # XLA itself writes in place there.
            found = _Tracer(rewriter, target).trace(source) if isinstance(source, Var) else None
            if not found or not found.writes or source in rewriter.analysis.outputs:
                continue
            is_whole = not found.path or _same_elements(found.view, target.tensor)
            if is_whole and _is_small(found.writes, target, samples):
                arguments = map_leaves(compact, [_as_arguments(write) for write in found.writes])
                checked = [var for write in found.writes for var in write.node.results]
                op = operator_of(write_through)
                rewriter.update(node, op=op, args=[target, *arguments], after=checked)
