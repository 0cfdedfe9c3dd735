"""Lower a whole segment to StableHLO, or try one node to learn whether and how it can be."""

from collections.abc import Callable, Iterable, Mapping

from dynaxla import hlo
from dynaxla.errors import CompilationError, NeedsExact, Unsupported
from dynaxla.ir import sizes
from dynaxla.ir.plan import Node, Segment, Sizing, SymbolInfo
from dynaxla.ir.sizes import Dim
from dynaxla.lowering import all_rules  # noqa: F401
from dynaxla.lowering.context import building
from dynaxla.lowering.emitter import Emitter
from dynaxla.settings import Settings

_TRIAL_CAPACITY = 256


class StaysExact(NeedsExact):
    """`NeedsExact`, with the node whose rule raised it."""

    def __init__(self, symbols: Iterable[str], node: Node) -> None:
        super().__init__(symbols)
        self.node = node


def operand_symbols(symbols: Iterable[str], sizing: Sizing) -> list[str]:
    exact = dict(sizing.exact)
    return sorted(name for name in symbols if name not in exact)


def node_at(segment: Segment, location: str) -> Node:
    """The node to which a location in the segment's module refers."""
    return segment.nodes[int(location.rpartition("#")[2])]


def padded_sizes(symbols: Mapping[str, SymbolInfo], sizing: Sizing) -> dict[str, Dim]:
    """Each symbol as an executable sees it: an int, or a size bounded by its capacity."""
    capacities = dict(sizing.capacities)
    dims: dict[str, Dim] = dict(sizing.exact)
    for name in operand_symbols(symbols, sizing):
        info = symbols[name]
        dims[name] = sizes.symbol(name, info.lower, capacities.get(name, info.upper))
    return dims


def _add_symbols(names: list[str]) -> None:
    builder = hlo.builder()
    if names:
        vector = builder.main.add_argument([len(names)], hlo.i64)
        for position, name in enumerate(names):
            builder.symbols[name] = hlo.reshape(hlo.narrow(vector, 0, position, 1), ())


def _failed(node: Node, error: Exception) -> CompilationError:
    return CompilationError(f"dynaxla could not lower {node.describe()}\n{error!r}")


def lower(
    segment: Segment,
    sizing: Sizing,
    target: str,
    settings: Settings,
    passes: Iterable[Callable[[hlo.Block], None]],
) -> hlo.Module:
    """The module's arguments are the segment's inputs, and its results the segment's outputs.

    If there are `operand_symbols`, a last argument holds their true values as an int64 vector. If
    there are checks, a last result is an int32 scalar: zero, or one more than the index of the
    first check that failed.
    """
    with building(target, settings) as builder:
        emitter = Emitter(padded_sizes(segment.symbols, sizing))
        node = segment.nodes[0]
        try:
            arguments = [emitter.add_argument(var, var in segment.flat) for var in segment.inputs]
            _add_symbols(operand_symbols(segment.symbols, sizing))
            for var, argument in zip(segment.inputs, arguments, strict=True):
                emitter.bind(var, argument, var in segment.flat)
            for position, node in enumerate(segment.nodes):
                builder.location = f"{node.op.name}#{position}"
                emitter.emit(node)
                for var in (var for var in node.results if var in segment.flat):
                    # Fused into its readers, each would gather from a gather, element by element.
                    [emitter.values[var]] = hlo.barrier(emitter.values[var])
            builder.location = ""
            results = [emitter.stored(var, var in segment.flat) for var in segment.outputs]
        except NeedsExact as needed:
            raise StaysExact(needed.symbols, node) from None
        except Exception as error:
            raise _failed(node, error) from error
        aliases = {segment.inputs.index(a): segment.outputs.index(b) for a, b in segment.donations}
        return finish(segment.name, results, aliases, passes)


def finish(
    name: str,
    results: list[hlo.Value],
    aliases: Mapping[int, int],
    passes: Iterable[Callable[[hlo.Block], None]],
) -> hlo.Module:
    """The module being built. If a check fails, its donated arguments stay as they are."""
    builder = hlo.builder()
    if builder.failure is not None:
        for argument, position in aliases.items():
            old, new = builder.main.arguments[argument].buffer, results[position].buffer
            results[position] = hlo.where(hlo.eq(builder.failure, 0), new, old)
        results.append(builder.failure)
    builder.main.results = results
    for hlo_pass in passes:
        hlo_pass(builder.main)
    return hlo.Module(name, builder.main, tuple(builder.checks), aliases=aliases)


def try_lowering(
    node: Node, symbols: Mapping[str, SymbolInfo], target: str, settings: Settings
) -> frozenset[str]:
    """Return the symbols that `node` needs exact, or raise `Unsupported`."""
    padded = node.shape_symbols()
    used = {name: symbols[name] for name in node.symbols()}
    exact: set[str] = set()
    while True:
        sizing = Sizing(
            tuple((name, used[name].sample) for name in exact),
            tuple((name, _trial_capacity(used[name])) for name in padded),
        )
        try:
            with building(target, settings):
                emitter = Emitter(padded_sizes(used, sizing))
                for var in node.reads():
                    emitter.bind(var, emitter.add_argument(var))
                _add_symbols(operand_symbols(used, sizing))
                emitter.emit(node)
            return frozenset(exact)
        except NeedsExact as needed:
            exact |= needed.symbols
        except Unsupported:
            raise
        except Exception as error:
            if any(used[name].unbacked for name in exact):
                # The trial's sample values for data-dependent sizes may contradict each other.
                raise Unsupported("its rule needs sizes that depend on data") from error
            raise _failed(node, error) from error


def _trial_capacity(info: SymbolInfo) -> int:
    return int(min(info.upper, max(2 * info.sample, _TRIAL_CAPACITY)))
