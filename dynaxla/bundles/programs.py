"""Lower an ExportedProgram to one segment, and that to a portable program for each bucket."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from dynaxla import targets
from dynaxla.bundles import store
from dynaxla.bundles.errors import BundleError
from dynaxla.compat import exported, stablehlo
from dynaxla.compat.operators import operator_of
from dynaxla.errors import CompilationError, FallbackError
from dynaxla.frontend.decompositions import decompositions
from dynaxla.frontend.importer import import_graph
from dynaxla.ir import integer_limits, sizes
from dynaxla.ir.plan import Node, Place, Plan, Segment, Sizing, TensorType, Var
from dynaxla.lowering.segment import node_at, operand_symbols
from dynaxla.lowering.table import PORTABLE, RULES
from dynaxla.options import Options
from dynaxla.passes import pipeline
from dynaxla.settings import Settings

_MAX_PROGRAMS = 512
_CUSTOM_CALL = re.compile(r'stablehlo\.custom_call.*loc\("([^"]+)"\)')


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Into the functional ops that AOTAutograd would give the backend."""
    return exported.without_effect_tokens(
        program.run_decompositions(exported.composite_decompositions(RULES) | decompositions())
    )


def _row_major(type_: TensorType) -> TensorType:
    return dataclasses.replace(type_, order=tuple(range(len(type_.shape))))


def _as_result(plan: Plan, output: Any) -> Any:
    """A copy, so that XLA itself returns even an output that is a view or an input."""
    if not isinstance(output, Var) or not isinstance(output.type, TensorType):
        return output
    type_ = dataclasses.replace(_row_major(output.type), strides=None, offset=0, dense=True)
    result = plan.new_var(type_)
    plan.graph.nodes.append(Node(operator_of(torch.ops.aten.clone.default), [output], {}, [result]))
    return result


def _refuse(node: Node, reason: str) -> FallbackError:
    return FallbackError(f"cannot export {node.describe()}\nbecause {reason}")


def _check_self_contained(plan: Plan) -> None:
    for step in plan.steps:
        if isinstance(step, Segment):
            continue
        if step.place is not Place.HOST:
            raise _refuse(step, f"it would run in ATen: {step.reason}")
        if any(isinstance(var.type, TensorType) for var in step.results):
            raise _refuse(step, "it would run in ATen: it views a tensor's real memory")
        if step.op.name == "aten._local_scalar_dense.default":
            raise _refuse(step, "it reads a tensor's value on the host")
        if step.op.name == "aten.item.default":
            counted = (node for node in plan.graph.nodes if _is_unbacked(plan, node))
            raise _refuse(next(counted, step), "the size of its result depends on data")
    if len(plan.segments) != 1:
        raise BundleError("a bundle must return tensors, and compute them all on one device")


def _is_unbacked(plan: Plan, node: Node) -> bool:
    return any(plan.symbols[name].unbacked for name in node.shape_symbols() & plan.symbols.keys())


def plan_for(module: torch.fx.GraphModule, name: str) -> Plan:
    """A Plan with one segment, which takes and returns row-major tensors."""
    plan = import_graph(module, name)
    # The signature fixes every dtype and device, and these would pull their operands out of XLA.
    plan.graph.nodes = [
        n for n in plan.graph.nodes if n.op.packet != "aten._assert_tensor_metadata"
    ]
    plan.graph.outputs = [_as_result(plan, output) for output in plan.graph.outputs]
    plan.target = PORTABLE
    for var in (*plan.graph.inputs, *plan.constants):
        if isinstance(var.type, TensorType):
            var.type = _row_major(var.type)
    try:
        pipeline.run(plan, Options(fallback="error"))
    except FallbackError as error:
        refused = next((n for n in plan.graph.nodes if n.place is Place.FALLBACK), None)
        if refused is None:
            raise error
        raise _refuse(refused, f"it would run in ATen: {refused.reason}") from None
    _check_self_contained(plan)
    return plan


def without_folders(text: str, node: Node) -> str:
    """A bundle travels, and the exporter's folders are nobody's business."""
    folder = os.path.dirname(node.source.partition(".py:")[0])
    return text.replace(folder + os.sep, "") if folder else text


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
    target = targets.named(segment.target)
    settings = target.settings(traced, target.unguarded())
    entries, files = [], {}
    for number, combination in enumerate(itertools.product(*buckets.values())):
        chosen = dict(zip(buckets, combination, strict=True))
        used = {symbol: size for symbol, size in chosen.items() if symbol in segment.symbols}
        exact = {s: size for s, size in used.items() if size == 1 or s in segment.exact}
        sizing = Sizing(tuple(exact.items()), tuple(p for p in used.items() if p[0] not in exact))
        _check_fits_int64(segment, sizing)
        try:
            module = target.lower(segment, sizing, settings)
        except CompilationError as error:
            if not isinstance(error.__cause__, ZeroDivisionError):
                raise
            where = ", ".join(f"{names[symbol]} = {size}" for symbol, size in chosen.items())
            raise BundleError(f"the model divides by zero at {where}; omit that bucket") from error
        if found := _CUSTOM_CALL.search(module.text):
            raise _refuse(node_at(segment, found[1]), "its rule calls a kernel that only XLA has")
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
