"""The Plan: what to do for one graph, as plain data that holds nothing of FX or sympy."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dynaxla.compat.operators import Operator
from dynaxla.ir import sizes, traits
from dynaxla.ir.read_only import Freezable
from dynaxla.ir.sizes import Dim, Shape, Size
from dynaxla.ir.traits import Traits
from dynaxla.settings import Settings


@dataclass(frozen=True, eq=False)
class TensorType:
    dtype: torch.dtype
    shape: Shape
    device: str
    order: tuple[int, ...]
    """The physical order of the axes, major to minor: XLA's ``minor_to_major``, reversed."""
    strides: Shape | None = None
    """As traced; None where they depend on something that the graph cannot compute."""
    offset: Dim = 0
    dense: bool = True
    """Without gaps or overlaps, and at the start of its storage."""


@dataclass(eq=False)
class Var(Freezable):
    """A value of the graph, held in slot `index` at run time.

    `type` is a `TensorType`; or int, float or bool for a Python number; or None for anything
    that XLA cannot take, such as a sparse tensor.
    """

    index: int
    type: TensorType | type | None
    name: str = ""
    """For an input, what the user's code calls it."""

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType), f"{self} is not a tensor"
        return self.type

    def __repr__(self) -> str:
        return f"%{self.index}"


class Place(enum.Enum):
    """Where a node runs."""

    XLA = "xla"
    VIEW = "view"
    """A view with a rule: repeated in each segment that reads it, and in ATen if it escapes."""
    HOST = "host"
    """Bookkeeping: size arithmetic, ``.item()``, an assert, a seed, a view made in ATen."""
    WRITE_BACK = "write-back"
    FALLBACK = "fallback"
    """In ATen because XLA cannot run it."""
    DELEGATED = "delegated"
    """In ATen because that is much faster, although XLA could run it."""
    REQUESTED = "requested"
    """In ATen by design: an option asks for that, or it is a collective."""


@dataclass(eq=False)
class Node(Freezable):
    """One call. Arguments hold `Var`, `Size`, `Graph`, `Operator` and plain values, or lists."""

    op: Operator
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[Var]
    returns_many: bool = False
    """The op returns a sequence, whose leaves are the `results`."""
    source: str = ""
    """The user's line."""
    place: Place | None = None
    reason: str = ""
    """Why it runs in ATen."""
    seed: Var | None = None
    exact: frozenset[str] = frozenset()
    """The symbols whose concrete values its rule needs."""
    after: Sequence[Var] = ()
    """Values that it waits for, although it does not read them."""
    rematerialized: bool = False
    """Part of a checkpointed forward pass, repeated in backward."""

    def arguments(self) -> Iterator[Any]:
        return leaves([self.args, list(self.kwargs.values()), self.seed])

    def reads(self) -> list[Var]:
        return [leaf for leaf in self.arguments() if isinstance(leaf, Var)]

    def argument_symbols(self) -> set[str]:
        names = sizes.symbols_of(*self.arguments())
        for graph in self.subgraphs():
            names |= sizes.symbols_of(*graph.outputs)
            names = names.union(*(node.argument_symbols() for node in graph.nodes))
        return names

    def shape_symbols(self) -> set[str]:
        names = shape_symbols([*self.reads(), *self.results])
        return names.union(*(n.shape_symbols() for g in self.subgraphs() for n in g.nodes))

    def stride_symbols(self) -> set[str]:
        """The symbols in the strides and offsets of what it reads and returns."""
        types = [v.type for v in (*self.reads(), *self.results) if isinstance(v.type, TensorType)]
        return sizes.symbols_of(*(dim for t in types for dim in (*(t.strides or ()), t.offset)))

    def symbols(self) -> set[str]:
        return self.argument_symbols() | self.shape_symbols() | self.stride_symbols()

    def subgraphs(self) -> list[Graph]:
        return [leaf for leaf in self.arguments() if isinstance(leaf, Graph)]

    @property
    def traits(self) -> Traits:
        return traits.of(self.op)

    @property
    def mutates(self) -> bool:
        return self.traits.mutating or self.place is Place.WRITE_BACK

    @property
    def uses_rng(self) -> bool:
        """Whether it advances one of torch's random number generators (RNG)."""
        if self.traits.random:
            return self.seed is None
        if rate := self.traits.random_unless_zero:
            return self.op.bind(self.args, self.kwargs)[rate] != 0
        return any(node.uses_rng for graph in self.subgraphs() for node in graph.nodes)

    def describe(self) -> str:
        return f"{self.op.name} at {self.source}" if self.source else self.op.name


@dataclass(eq=False)
class Graph(Freezable):
    """Nodes in program order: a whole graph, or the body of a branch or loop."""

    inputs: list[Var]
    nodes: list[Node]
    outputs: list[Any]
    returns_many: bool = True


@dataclass(frozen=True)
class SymbolInfo:
    var: Var
    """Holds the symbol's value."""
    lower: float
    upper: float
    unbacked: bool
    sample: int
    """The value when traced, or a plausible one. No result may depend on it."""
    origin: str
    """Where the value comes from, in the user's terms."""
    has_changed: bool = False
    """Dynamo made it a symbol because it saw two values."""


@dataclass(frozen=True, eq=False)
class Cost:
    """A rough measure of a segment's work, from which the bucket ladder is chosen."""

    flops: Dim = 0
    weight_bytes: Dim = 0
    activation_bytes: Dim = 0
    true_flops: Dim = 0
    """Further ones, in kernels that skip padding."""
    held_bytes: Dim = 0
    """What must be in memory at once."""


@dataclass(eq=False)
class Segment(Freezable):
    """Nodes that XLA compiles and runs together."""

    name: str
    device: str
    """Where its tensors live."""
    target: str
    """What executes it."""
    inputs: list[Var]
    nodes: list[Node]
    outputs: list[Var]
    symbols: dict[str, SymbolInfo] = field(default_factory=dict)
    """Every symbol that it uses."""
    sizing: tuple[str, ...] = ()
    """The symbols that select an executable; the others are only operands."""
    exact: dict[str, str] = field(default_factory=dict)
    """The symbols that cannot be padded, each with the reason."""
    flat: tuple[Var, ...] = ()
    """The inputs and outputs whose buffers have all their padding at the end."""
    donations: tuple[tuple[Var, Var], ...] = ()
    """Inputs that the graph writes, each with the output that takes over its buffer."""
    cost: Cost = Cost()


@dataclass(frozen=True)
class Sizing:
    """What one executable of a segment is compiled for."""

    exact: tuple[tuple[str, int], ...] = ()
    capacities: tuple[tuple[str, int], ...] = ()


@dataclass(eq=False)
class Plan(Freezable):
    """Passes work on `graph`; the last of them turn it into `steps`. Then it is frozen."""

    name: str
    graph: Graph
    constants: dict[Var, Any] = field(default_factory=dict)
    symbols: dict[str, SymbolInfo] = field(default_factory=dict)
    parameters: list[Var] = field(default_factory=list)
    """The inputs that are parameters or buffers."""
    settings: Settings = field(default_factory=Settings.traced)
    target: str = ""
    """What executes its segments; empty for the target of each one's device."""
    is_inference: bool = False
    """No backward graph belongs to it."""
    slot_count: int = 0
    steps: list[Segment | Node] = field(default_factory=list)

    def new_var(self, type_: TensorType | type | None, name: str = "") -> Var:
        self.slot_count += 1
        return Var(self.slot_count - 1, type_, name)

    def needs(self, node: Node) -> list[Var]:
        """What must be known before `node` can run, the values of its symbols included."""
        in_xla = node.place in (None, Place.XLA, Place.VIEW)
        names = node.symbols() if in_xla else node.argument_symbols()
        return [*node.reads(), *node.after, *(self.symbols[name].var for name in sorted(names))]

    def output_vars(self) -> list[Var]:
        outputs = list(leaves(self.graph.outputs))
        symbols = sorted(sizes.symbols_of(*outputs))
        return [v for v in outputs if isinstance(v, Var)] + [self.symbols[s].var for s in symbols]

    @property
    def samples(self) -> dict[str, int]:
        return samples_of(self.symbols)

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]


def samples_of(symbols: Mapping[str, SymbolInfo]) -> dict[str, int]:
    return {name: info.sample for name, info in symbols.items()}


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, followed by those in its branches and loops."""
    for node in nodes:
        yield node
        for body in node.subgraphs():
            yield from with_bodies(body.nodes)


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, list | tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        items = [map_leaves(function, item) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    if isinstance(argument, dict):
        return {key: map_leaves(function, item) for key, item in argument.items()}
    return function(argument)


def shape_symbols(variables: Sequence[Var]) -> set[str]:
    types = [var.type for var in variables if isinstance(var.type, TensorType)]
    return sizes.symbols_of(*(dim for t in types for dim in t.shape if isinstance(dim, Size)))
