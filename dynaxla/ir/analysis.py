"""Who makes each value of a graph, who uses it, and which values share memory."""

from collections.abc import Callable

from dynaxla.ir.plan import Graph, Node, Place, Var, leaves

Through = Callable[[Node], bool]


def is_view(node: Node) -> bool:
    return node.traits.view


def is_xla_view(node: Node) -> bool:
    """A view that each segment repeats, and that so costs no step of its own."""
    return node.place is Place.VIEW


def _written(node: Node) -> list[Var]:
    if not node.traits.mutating:
        return []
    bound = node.op.bind(node.args, node.kwargs)
    return [v for v in leaves([bound[name] for name in node.op.written]) if isinstance(v, Var)]


class Analysis:
    """Describes the graph as it was given; a `Rewriter` keeps its own up to date.

    A symbol in a size is not a use of the variable that holds it: see `Plan.needs`.
    """

    def __init__(self, graph: Graph) -> None:
        self.inputs = frozenset(graph.inputs)
        self.outputs = {var for var in leaves(graph.outputs) if isinstance(var, Var)}
        self._producers: dict[Var, Node] = {}
        self._users: dict[Var, dict[Node, None]] = {}
        self._writers: dict[Node, None] = {}
        self._mutated: set[Var] | None = None
        for node in graph.nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        self._producers.update(dict.fromkeys(node.results, node))
        for var in node.reads():
            self._users.setdefault(var, {})[node] = None
        if node.traits.mutating and node.place is not Place.WRITE_BACK:
            self._writers[node] = None
        self._mutated = None

    def remove(self, node: Node) -> None:
        for var in node.results:
            if self._producers.get(var) is node:
                del self._producers[var]
        for var in node.reads():
            self._users[var].pop(node, None)
        self._writers.pop(node, None)
        self._mutated = None

    def producer(self, var: Var) -> Node | None:
        """None for an input or a constant."""
        return self._producers.get(var)

    def users(self, var: Var) -> list[Node]:
        return list(self._users.get(var, ()))

    def is_used(self, var: Var) -> bool:
        return bool(self._users.get(var)) or var in self.outputs

    def is_only_user(self, user: Node, var: Var) -> bool:
        """Whether no other node reads `var`, and the graph does not return it."""
        return var not in self.outputs and all(node is user for node in self._users.get(var, ()))

    def chain(self, var: Var, through: Through = is_view) -> tuple[list[Node], Var]:
        """The views that lead to `var`, first to last, and the root at which they start."""
        nodes = []
        while (node := self._producers.get(var)) and through(node):
            nodes.append(node)
            var = node.args[0]
        return nodes[::-1], var

    def root(self, var: Var, through: Through = is_view) -> Var:
        return self.chain(var, through)[1]

    def storage(self, var: Var) -> Var:
        """The first value with the memory of `var`: back through views and in-place ops."""
        while (node := self._producers.get(var := self.root(var))) and (targets := _written(node)):
            var = targets[min(node.results.index(var), len(targets) - 1)]
        return var

    def is_mutated(self, var: Var) -> bool:
        """Whether an op changes its memory in place. The write-backs at the end do not count."""
        if self._mutated is None:
            self._mutated = {self.storage(v) for node in self._writers for v in _written(node)}
        return bool(self._mutated) and self.storage(var) in self._mutated
