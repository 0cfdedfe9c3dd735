"""Find the writes that functionalization would get wrong, in a graph that has not been through it.

It replaces a write by a new value, from which it rebuilds the base through each view's inverse.
That has no meaning where elements of a view overlap, forgets what `unfold` leaves out, and gives
the new value another place in memory than the one that `as_strided` addresses.
"""

import math
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dynaxla.compat import input_overlap, symbolic
from dynaxla.compat.operators import written_arguments
from dynaxla.compat.tensors import storage_id, was_written
from dynaxla.errors import DynaxlaError, FallbackError
from dynaxla.frontend.source_lines import user_line
from dynaxla.ir import layout
from dynaxla.ir.plan import leaves
from dynaxla.ir.traced_types import is_strided

_ASSIGNING = re.compile("setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)")
_ONLY_METADATA = re.compile("(t|transpose|swapaxes|swapdims|squeeze|unsqueeze|as_strided)_")


def example(node: Any) -> Any:
    """Dynamo and export keep it under different keys."""
    meta = node.meta if isinstance(node, fx.Node) else {}
    return meta.get("example_value", meta.get("val"))


def name_of(node: fx.Node) -> str:
    """Of what it calls: the same for a method, a function, an operator and an ATen overload."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name[2:-2] if name.startswith("__") else name.partition(".")[0]


def _is_asked_in_place(node: fx.Node) -> bool:
    """As in ``F.relu(x, True)``."""
    code = getattr(node.target, "__code__", None)
    by_name = dict(
        zip(code.co_varnames[: code.co_argcount] if code else (), node.args, strict=False)
    )
    return (by_name | dict(node.kwargs)).get("inplace") is True


def changes_metadata(node: fx.Node) -> bool:
    return bool(_ONLY_METADATA.fullmatch(name_of(node)))


def written_by(node: fx.Node) -> list[fx.Node]:
    """The tensors whose elements it changes."""
    name = name_of(node)
    if name in ("", "detach_", "requires_grad_") or changes_metadata(node):
        return []
    written = [node.kwargs.get("out"), written_arguments(node.target, node.args, node.kwargs)]
    if name.endswith("_") and node.target not in (operator.and_, operator.or_):
        written.append(node.args[:1] or node.kwargs.get("tensor"))
    elif _ASSIGNING.fullmatch(name) or _is_asked_in_place(node):
        written.append(node.args[:1])
    return [x for x in leaves(written) if is_strided(example(x))]


def _storages(node: fx.Node) -> set[int]:
    return {storage_id(x) for x in leaves(example(node)) if is_strided(x)}


def lineage(view: fx.Node) -> list[fx.Node]:
    """`view`, what it was taken from, and so on back to the node that made their storage."""
    chain, storages = [view], _storages(view)
    while base := next((x for x in chain[-1].all_input_nodes if _storages(x) & storages), None):
        chain.append(base)
    return chain


def _geometry(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """The sizes and strides of the call being traced."""
    return [symbolic.sample(n) for n in tensor.shape], [symbolic.sample(n) for n in tensor.stride()]


def _overlaps_itself(node: fx.Node) -> bool:
    if not is_strided(tensor := example(node)):
        return False
    shape, strides = _geometry(tensor)
    reach = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride < reach:
            return 0 not in shape
        reach += stride * (length - 1)
    return False


def _is_contiguous(node: fx.Node) -> bool:
    tensor = example(node)
    return is_strided(tensor) and layout.is_dense(*_geometry(tensor))


def all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of its branches and loops too."""
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            yield from inner.graph.nodes


def _storage_owner(view: fx.Node) -> fx.Node:
    return next(node for node in reversed(lineage(view)) if is_strided(example(node)))


def _is_lossy_unfold(view: fx.Node) -> bool:
    """Unless its windows tile a contiguous tensor."""
    if name_of(view) != "unfold":
        return False
    base = view.all_input_nodes[0]
    tiles = statically_known_true(example(view).numel() == example(base).numel())
    return not (tiles and _is_contiguous(base))


def _is_nested_as_strided(view: fx.Node) -> bool:
    return name_of(view) == "as_strided" and any(
        not written_by(base) for base in lineage(view)[1:] if base is not _storage_owner(view)
    )


class Writes:
    """All that a graph writes."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.by_storage: dict[int, list[fx.Node]] = {}
        self.through: dict[fx.Node, None] = {}
        """The written tensors, and all of which they are views."""
        for node in all_nodes(module):
            for target in written_by(node):
                self.by_storage.setdefault(storage_id(example(target)), []).append(target)
                self.through |= dict.fromkeys(lineage(target))

    def _strided_views(self) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Each `as_strided` of a written storage, and the owner of that."""
        for node in all_nodes(self.module) if self.by_storage else ():
            if name_of(node).startswith("as_strided"):
                owner = _storage_owner(node.all_input_nodes[0])
                if storage_id(example(owner)) in self.by_storage:
                    yield node, owner

    def first_unsafe(self) -> fx.Node | None:
        """A view that functionalization may get wrong."""
        for view in self.through:
            if _overlaps_itself(view) or _is_lossy_unfold(view) or _is_nested_as_strided(view):
                return view
        for view, owner in self._strided_views():
            targets = self.by_storage[storage_id(example(owner))]
            # A new value is contiguous, unless `as_strided` scatters it into the old one.
            rebuilt = [x for x in targets if "as_strided" not in map(name_of, lineage(x))]
            if owner.op == "placeholder" or not all(map(_is_contiguous, [owner, *rebuilt])):
                return view
        return None

    def check_copied_inputs(self) -> None:
        """Even without functionalization, a written input that needs a gradient is a dense copy."""
        for view, owner in self._strided_views():
            is_copied = owner.op == "placeholder" and example(owner).requires_grad
            if is_copied and torch.is_grad_enabled() and not _reads_alike_in_a_copy(view, owner):
                raise DynaxlaError(
                    f"cannot compile as_strided at {user_line(view)}\nIt addresses the memory "
                    "around an input that is written and needs a gradient. Pass the tensor that "
                    "this input is a view of, and take the view inside the compiled function"
                )

    def restate_views(self) -> list[fx.Node]:
        """Take from the storage's owner the written views that AOTAutograd would refuse.

        It refuses overlapping windows, and `as_strided` of another view, even in a graph that it
        does not functionalize. Returns the owners, whose offsets the graph now holds.
        """
        refused = {
            view: owner
            for view in self.through
            if _is_nested_as_strided(view) or (name_of(view) == "unfold" and _overlaps_itself(view))
            if example(view).dtype is example(owner := _storage_owner(view)).dtype
        }
        for view, owner in refused.items():
            graph, users = view.graph, list(view.users)
            with graph.inserting_before(view.next):
                place = [
                    graph.call_method(n, (view,)) for n in ("size", "stride", "storage_offset")
                ]
                restated = graph.call_method("as_strided", (owner, *place))
            restated.meta = dict(view.meta)
            for user in users:
                user.replace_input_with(view, restated)
            graph.owning_module.recompile()  # type: ignore[union-attr]
        return list(refused.values())


def _reads_alike_in_a_copy(view: fx.Node, owner: fx.Node) -> bool:
    tensor, (shape, strides) = example(view), _geometry(example(owner))
    start = symbolic.sample(example(owner).storage_offset())
    has_offset = len(view.args) > 3 or "storage_offset" in view.kwargs
    reach = sum((n - 1) * stride for n, stride in zip(*_geometry(tensor), strict=True))
    last = symbolic.sample(tensor.storage_offset()) + reach
    is_dense = layout.is_dense(shape, strides, layout.physical_order(shape, strides))
    return is_dense and not (has_offset and start) and last < start + math.prod(shape)


def _fill_diagonals_as_views(module: fx.GraphModule) -> None:
    """`fill_diagonal_` hides an `as_strided`, which torch refuses on most views."""
    for node in list(all_nodes(module)):
        is_plain = name_of(node) == "fill_diagonal_" and len(node.args) == 2 and not node.kwargs
        if is_plain and example(node).ndim == 2:
            graph, (matrix, value) = node.graph, node.args
            with graph.inserting_before(node):
                diagonal = graph.call_method("diagonal", (matrix,))
            diagonal.meta = node.meta | {"example_value": None}
            node.replace_all_uses_with(matrix)  # type: ignore[arg-type]
            node.op, node.target, node.args = "call_method", "fill_", (diagonal, value)
            graph.owning_module.recompile()  # type: ignore[union-attr]


def _inputs(graph: fx.Graph) -> list[fx.Node]:
    nodes = (node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
    return [node for node in nodes if is_strided(example(node))]


def _running_statistics(node: fx.Node) -> list[Any]:
    """Their updates show neither in a name nor in a version. This includes the weights."""
    is_norm = name_of(node).endswith(("batch_norm", "instance_norm"))
    flag = node.kwargs.get("training", node.kwargs.get("use_input_stats"))
    is_training = is_norm and (node.args[5] if len(node.args) > 5 else flag) is not False
    return [*node.args[1:5], *node.kwargs.values()] if is_training else []


def written_inputs(graph: fx.Graph) -> set[fx.Node]:
    """Those whose memory Dynamo's graph may write. The graph need not be finished."""
    nodes = all_nodes(graph.owning_module) if graph.owning_module else graph.nodes
    targets = [x for node in nodes for x in (*written_by(node), *_running_statistics(node))]
    # The version also shows writes that NumPy's functions make.
    targets += [node for node in _inputs(graph) if was_written(example(node))]
    storages = set().union(*map(_storages, targets))
    return {node for node in _inputs(graph) if _storages(node) & storages}


def prepare_writes(module: fx.GraphModule, functionalize: bool) -> bool:
    """Make Dynamo's graph safe to trace. Returns whether it is to be functionalized."""
    writes, written = Writes(module), written_inputs(module.graph)
    _fill_diagonals_as_views(module)  # Afterwards, for the new views have no examples.
    functionalize = functionalize and writes.first_unsafe() is None
    fixed = []
    if not functionalize:
        writes.check_copied_inputs()
        fixed = writes.restate_views()
    if written:
        input_overlap.guard(_inputs(module.graph), written, written.intersection(fixed))
    return functionalize


def refuse_unsafe_writes(module: fx.GraphModule, verb: str) -> None:
    """For a graph that must become one functional program."""
    if view := Writes(module).first_unsafe():
        where = f" at {line}" if (line := user_line(view)) else ""
        raise FallbackError(
            f"cannot {verb} {name_of(view) or view.name}{where}\nbecause its memory is written, "
            "in a way that only ATen can follow. Compute a new tensor instead of writing"
        )
