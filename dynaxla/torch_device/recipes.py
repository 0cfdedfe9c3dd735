"""Work out the step for one call of an op, from the types of its arguments.

torch's shape function runs on the real sizes, so nothing is traced and nothing is guarded. Sizes
that change become symbols, equal ones the same, and calls that differ only in those share a step.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dynaxla import hlo
from dynaxla.compat.operators import Operator, Parameter
from dynaxla.devices.resident import ResidentDevice
from dynaxla.errors import NeedsExact, Unsupported, require
from dynaxla.ir.plan import Node, Var, leaves, map_leaves
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import table
from dynaxla.lowering.context import building
from dynaxla.lowering.promotion import HLO_TYPES
from dynaxla.runtime.resident import batches, steps, transfers
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.steps import Access, Step
from dynaxla.runtime.resident.storage import Held, storage_of
from dynaxla.runtime.resident.windows import window_in
from dynaxla.torch_device import buckets

Arguments = dict[str, Any]

# The result's type does not depend on the values of these ops' floats.
_FILLS = {
    *("aten.fill", "aten.full", "aten.scalar_tensor", "aten.masked_fill", "aten.index_fill"),
    *("aten.normal_functional", "aten.uniform"),
}
# Their shape functions accept operands of two dtypes, which eager refuses.
_PRODUCTS = {"aten.mm", "aten.bmm", "aten.addmm", "aten.baddbmm", "aten.convolution"}
# Eager has exact forms for some exponents, and a norm's order chooses its formula.
_EXPONENTS = ("exponent", "ord", "p", "n")

_interned: dict[str, Step | None] = {}


def always_takes_floats(op: Operator, parameter: Parameter) -> bool:
    """From the first call on, so that a schedule compiles nothing when it starts to change."""
    is_plain = op.is_pointwise or op.takes_a_list or op.packet in _FILLS
    return is_plain and parameter.name not in _EXPONENTS


class New(NamedTuple):
    """A result to allocate."""

    held: Held
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Recipe(NamedTuple):
    step: Step
    ints: list[int]
    """All but a seed, which comes last."""
    floats: list[int]
    """Which of the call's floats the step takes."""
    results: list[New | None]
    relaid: list[Held | None]
    """For each tensor that is written, its storage's new layout if it was blank."""
    returns_many: bool


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    if not isinstance(value, torch.Tensor):
        return None if isinstance(value, torch.Generator) else value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _split(op: Operator, arguments: Arguments) -> tuple[list[Any], Arguments]:
    args = [arguments[p.name] for p in op.parameters if not p.keyword_only]
    return args, {p.name: arguments[p.name] for p in op.parameters if p.keyword_only}


def results_of(op: Operator, arguments: Arguments) -> Any:
    """As meta tensors."""
    args, kwargs = map_leaves(_on_meta, _split(op, arguments))
    if any(p.name == "device" for p in op.parameters):
        kwargs |= {"device": "meta", "pin_memory": None}
    return op.function(*args, **kwargs)


class _Draft:
    """`is_general` allows symbols, and `takes_numbers` allows numbers as operands."""

    def __init__(
        self,
        op: Operator,
        device: ResidentDevice,
        elements: int,
        is_general: bool,
        takes_numbers: bool,
    ) -> None:
        self.op, self.device, self.elements = op, device, elements
        self.is_general, self.takes_numbers = is_general, takes_numbers
        # The processes of a mesh may not all have seen the same calls.
        self.learns = device.hosts is None
        self.symbols: dict[int, tuple[int, int]] = {}
        """The number and the capacity of each, by its value."""
        self.constants: set[int] = set()
        self.reads: list[Access] = []
        self.window_numbers: list[int] = []
        self.numbers: list[Var] = []
        self.ints: list[int] = []
        self.floats: list[int] = []
        self.float_count = itertools.count()
        self.is_stale = False

    def _symbol(self, size: int, capacity: int = 0) -> Dim:
        own = len(self.symbols), capacity or buckets.capacity(size, self.elements)
        return steps.symbol(self.symbols.setdefault(size, own)[0])

    def dim(self, place: Hashable, size: int, capacity: int = 0, follows: bool = True) -> Dim:
        """`capacity` is a padded buffer's. With `follows`, it may be an operand's size."""
        if self.is_general and size >= steps.SMALLEST_SYMBOL:
            is_known = follows and (size in self.symbols) != (size in self.constants)
            if capacity or (is_known and size in self.symbols):
                return self._symbol(size, capacity)
            if not is_known and self.learns and buckets.is_changing_size((self.op, place), size):
                return self._symbol(size)
        return size

    def access(self, var: Var, tensor: torch.Tensor, held: Held | None) -> Access:
        if held is None or not tensor.numel():
            return Access(var, tensor.dtype, None)
        window, numbers = window_in(held, tensor)
        self.window_numbers += numbers
        return Access(var, tensor.dtype, window, len(numbers), tensor.is_conj(), tensor.is_neg())

    def read(self, name: str, tensor: torch.Tensor) -> Var:
        storage, padded = storage_of(tensor), {}
        if isinstance(tensor, torch.nn.Parameter):
            buckets.note_weight(tensor.shape)
        held = storage.held
        if held.shape != held.extent and tensor.numel():
            edges = window_in(held, tensor)[0].edges
            # A flat buffer's length says nothing of the sizes that the tensor will have next.
            covered = {e.axis: e.extent for e in edges or () if e.axis is not None and e.is_covered}
            padded = {axis: n for axis, n in covered.items() if n != tensor.shape[axis]}
        shape = [
            self.dim((name, tensor.ndim, axis), n, padded.get(axis, 0), follows=False)
            for axis, n in enumerate(tensor.shape)
        ]
        self.constants.update(dim for dim in shape if isinstance(dim, int))
        if not all(isinstance(dim, int) for dim in shape):
            self.is_stale |= transfers.spread(tensor)
        var = steps.tensor_var(tensor.dtype, shape, str(self.device.place))
        self.reads.append(self.access(var, tensor, None if storage.is_blank else storage.held))
        return var

    def _operand(self, kind: type) -> Var:
        self.numbers.append(Var(0, kind))
        return self.numbers[-1]

    def number(self, parameter: Parameter, position: int, value: Any) -> Any:
        place = parameter.name, position
        if type(value) is float:
            index = next(self.float_count)
            is_operand = always_takes_floats(self.op, parameter) or (
                parameter.is_operand
                and self.learns
                and buckets.keeps_changing((self.op, place), value)
            )
            if is_operand and self.takes_numbers:
                self.floats.append(index)
                return self._operand(float)
        elif type(value) is int and parameter.is_size:
            return self.dim(place, value)
        elif type(value) is int and parameter.is_operand and self.takes_numbers and self.learns:
            fits = abs(value) < 2**63
            if fits and buckets.keeps_changing((self.op, place), value):
                self.ints.append(value)
                return self._operand(int)
        return None if isinstance(value, torch.Generator) else value

    def others(self, parameter: Parameter, value: Any) -> Any:
        """All but the tensors, which have been read."""
        if not isinstance(value, list | tuple):
            return self.number(parameter, 0, value)
        if is_one_float(value):
            return [self.number(parameter, 0, value[0])] * len(value)
        return [self.number(parameter, at, item) for at, item in enumerate(value)]

    def layout(self, var: Var, tensor: torch.Tensor) -> Held:
        """For a storage that is to hold just this value."""
        order = storages.dense_order(tensor.shape, tensor.stride())
        if order is None or tensor.storage_offset():
            span = storages.span_of(tensor.shape, tensor.stride())
            return Held.exactly(tensor.dtype, [span and span + int(tensor.storage_offset())])
        pairs = zip(tensor.shape, var.tensor.shape, strict=True)
        extent = [n if isinstance(dim, int) else self.symbols[n][1] for n, dim in pairs]
        stored = (tuple(dims[axis] for axis in order) for dims in (tensor.shape, extent))
        return Held(tensor.dtype, *stored)


def is_one_float(values: Sequence[Any]) -> bool:
    """Such as an optimizer's step size, which it repeats for each parameter."""
    return bool(values) and type(values[0]) is float and len(set(map(repr, values))) == 1


def _text(step: Step, device: ResidentDevice) -> str:
    assert step.node
    numbers: dict[Var, int] = {}

    def plain(value: Any) -> Any:
        return (
            (numbers.setdefault(value, len(numbers)), value.type)
            if isinstance(value, Var)
            else value
        )

    parts = [step.node.args, step.node.kwargs, step.node.results, *step.reads, *step.writes]
    rule = table.USER_RULES.get(step.name)
    return repr(
        [
            device.place,
            step.name,
            rule and rule.fingerprint,
            step.capacities,
            map_leaves(plain, parts),
        ]
    )


def _scalars(dtype: hlo.DType) -> Iterator[hlo.Value]:
    while True:
        yield hlo.builder().main.add_argument((), dtype)


def _can_lower(step: Step, device: ResidentDevice) -> bool:
    """A rule that fails may have met arguments that eager refuses, and the host will say why."""
    assert step.node
    try:
        device.target.require_types(step.node)
        with building(device.target.rules, batches.settings_for(device)) as builder:
            accesses = [*step.reads, *step.writes]
            buffers = {
                slot: builder.main.add_argument(each.window.extent, HLO_TYPES[each.dtype])
                for slot, each in enumerate(accesses)
                if each.window
            }
            steps.emit(step, range(len(accesses)), buffers, _scalars(hlo.i64), _scalars(hlo.f64))
    except (
        Unsupported,
        NeedsExact,
        ArithmeticError,
        AssertionError,
        LookupError,
        TypeError,
        ValueError,
    ):
        return False
    return True


def _drafted(
    draft: _Draft, arguments: Arguments, returned: Any, targets: Sequence[torch.Tensor | None]
) -> Recipe | None:
    op, device = draft.op, draft.device

    def tensors(name: str) -> Any:
        def read(x: Any) -> Any:
            return draft.read(name, x) if isinstance(x, torch.Tensor) else x

        return map_leaves(read, arguments[name])

    given = {p.name: tensors(p.name) for p in op.parameters}
    given = {p.name: draft.others(p, given[p.name]) for p in op.parameters}
    variables, writes, results, relaid = [], [], list[New | None](), list[Held | None]()
    for result, target in zip(leaves(returned), targets, strict=True):
        if result is None:
            variables.append(Var(0, None))
            results.append(None)
            continue
        shape = [draft.dim((result.ndim, axis), n) for axis, n in enumerate(result.shape)]
        variables.append(var := steps.tensor_var(result.dtype, shape, str(device.place)))
        if target is None:
            held = draft.layout(var, result)
            results.append(New(held, tuple(result.shape), result.stride(), result.storage_offset()))
            writes.append(draft.access(var, result, held))
            continue
        storage = storage_of(target)
        is_free = (
            storage.is_blank and not storage.split and storages.whole_order(target) is not None
        )
        relaid.append(draft.layout(var, target) if is_free else None)
        writes.append(draft.access(var, target, relaid[-1] or storage.held))
    is_random = table.rules_for(op.name, device.target.rules)[0].random
    seed = Var(0, int) if is_random else None
    many = isinstance(returned, list | tuple)
    node = Node(op, *_split(op, given), variables, many, seed=seed)
    capacities = tuple(capacity for _, capacity in draft.symbols.values())
    numbers = (*draft.numbers, *filter(None, [seed]))
    step = Step(node, capacities, tuple(draft.reads), tuple(writes), numbers)
    if (text := _text(step, device)) not in _interned:
        _interned[text] = step if _can_lower(step, device) else None
    if not (known := _interned[text]):
        return None
    ints = [*draft.symbols, *draft.window_numbers, *draft.ints]
    return Recipe(known, ints, draft.floats, results, relaid, many)


def recipe_for(
    op: Operator,
    device: ResidentDevice,
    arguments: Arguments,
    returned: Any,
    targets: Sequence[torch.Tensor | None],
) -> Recipe:
    """Raises `Unsupported` if no form of the rule takes the call."""
    tensors = [x for x in leaves([*arguments.values(), returned]) if isinstance(x, torch.Tensor)]
    require(
        all(x is None or isinstance(x, torch.Tensor) for x in leaves(returned)),
        "it returns numbers",
    )
    require(all(x.dtype in HLO_TYPES for x in tensors), "XLA is not given such a dtype")
    floats = {x.dtype for x in tensors if x.is_floating_point()}
    require(op.packet not in _PRODUCTS or len(floats) < 2, "its dtypes differ")
    elements = max((x.numel() for x in tensors), default=0)
    for is_general, takes_numbers in itertools.product((True, False), repeat=2):
        while True:
            draft = _Draft(op, device, elements, is_general, takes_numbers)
            recipe = _drafted(draft, arguments, returned, targets)
            if not draft.is_stale:
                break
        if recipe:
            return recipe
    raise Unsupported("its rule does not take these arguments")
