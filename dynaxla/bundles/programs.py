"""A bundle's programs: its segment as a portable artifact, once for each choice of buckets."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from dynaxla.bundles import store
from dynaxla.bundles.errors import BundleError
from dynaxla.bundles.graphs import without_folders
from dynaxla.compat import stablehlo
from dynaxla.errors import CompilationError
from dynaxla.ir import integer_limits, sizes
from dynaxla.ir.plan import Segment, Sizing
from dynaxla.lowering.segment import node_at, operand_symbols
from dynaxla.portable import planning
from dynaxla.settings import Settings

_MAX_PROGRAMS = 512


def version_needed(programs: Iterable[bytes]) -> str:
    """The oldest StableHLO that reads them all."""
    return ".".join(map(str, max(map(stablehlo.version_of, programs))))


def _check_fits_int64(segment: Segment, sizing: Sizing) -> None:
    largest = dict.fromkeys(segment.symbols, 0) | dict(sizing.exact + sizing.capacities)
    for size in integer_limits.expressions(segment):
        is_constant = sizes.symbols_of(size).isdisjoint(dict(sizing.capacities))
        if not is_constant and not integer_limits.fit_int64([size], largest):
            raise BundleError(f"the model computes {size} from sizes, which does not fit in int64")


def lower_buckets(
    segment: Segment, traced: Settings, buckets: Mapping[str, list[int]], names: Mapping[str, str]
) -> tuple[list[dict[str, Any]], dict[str, bytes]]:
    """The signature's entry and the file of each program. `buckets` is by symbol."""
    if (count := math.prod(map(len, buckets.values()))) > _MAX_PROGRAMS:
        raise BundleError(f"these buckets need {count} programs; state fewer than {_MAX_PROGRAMS}")
    entries, files = [], {}
    for number, combination in enumerate(itertools.product(*buckets.values())):
        chosen = dict(zip(buckets, combination, strict=True))
        used = {symbol: size for symbol, size in chosen.items() if symbol in segment.symbols}
        exact = {s: size for s, size in used.items() if size == 1 or s in segment.exact}
        sizing = Sizing(tuple(exact.items()), tuple(p for p in used.items() if p[0] not in exact))
        _check_fits_int64(segment, sizing)
        try:
            module = planning.lower(segment, sizing, traced)
        except CompilationError as error:
            if not isinstance(error.__cause__, ZeroDivisionError):
                raise
            where = ", ".join(f"{names[symbol]} = {size}" for symbol, size in chosen.items())
            raise BundleError(f"the model divides by zero at {where}; omit that bucket") from error
        if call := next((op for op in module.ops if op.kernels), None):
            node = node_at(segment, call.location)
            raise planning.refusal("export", node, "its rule calls a kernel that only XLA has")
        file = store.program_file(number)
        files[file] = stablehlo.to_portable(module.text)
        nodes = [node_at(segment, check.location) for check in module.checks]
        checks = [
            {"error": c.error, "message": without_folders(f"{c.message}\n(in {n.describe()})", n)}
            for c, n in zip(module.checks, nodes, strict=True)
        ]
        entries.append(
            {
                "file": file,
                "buckets": {names[symbol]: size for symbol, size in chosen.items()},
                "sizes": [names[symbol] for symbol in operand_symbols(segment.symbols, sizing)],
                "checks": checks,
            }
        )
    return entries, files
