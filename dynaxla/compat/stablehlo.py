"""StableHLO's portable artifacts, from jaxlib's MLIR bindings."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jax._src.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

stablehlo.register_stablehlo_passes()


def operations(outer: Any) -> Iterator[Any]:
    """Those within a parsed operation, at any depth."""
    for view in (view for region in outer.regions for block in region for view in block):
        yield view.operation
        yield from operations(view.operation)


def _short_name(operation: Any) -> str:
    return str(operation.name).removeprefix("stablehlo.")


def op_names(functions: str) -> set[str]:
    with make_ir_context():
        module = ir.Module.parse(functions)
        return set(map(_short_name, operations(module.operation)))


def with_barriers_before(names: Collection[str], functions: str) -> str:
    """Pass the operands of each of these ops through one optimization barrier."""
    with make_ir_context():
        module = ir.Module.parse(functions)
        for op in list(operations(module.operation)):
            if _short_name(op) in names:
                with ir.InsertionPoint(op), op.location:
                    barrier = stablehlo.OptimizationBarrierOp(list(op.operands))
                for position, value in enumerate(barrier.results):
                    op.operands[position] = value
        return "\n".join(str(view.operation.get_asm(use_local_scope=True)) for view in module.body)


def to_portable(text: str) -> bytes:
    """Serialize a module for the oldest StableHLO that has all its ops and types."""
    newest = stablehlo.get_current_version()
    with make_ir_context() as context:
        module = ir.Module.parse(text)
        # CHLO's ops have no versions, so they are spelled out in StableHLO's first.
        legalize = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        passmanager.PassManager.parse(legalize).run(module.operation)
        legalized = str(module.operation.get_asm(enable_debug_info=True))
        # Without a handler, each version that is too old would print its complaint.
        with context.attach_diagnostic_handler(lambda _: True):  # type: ignore[attr-defined]
            for minor in range(int(newest.split(".")[1])):
                # Serializing rewrites the module, even if it fails.
                with contextlib.suppress(ValueError):
                    attempt = ir.Module.parse(legalized)
                    return stablehlo.serialize_portable_artifact(attempt, f"1.{minor}.0")
        return stablehlo.serialize_portable_artifact(module, newest)


def version_of(artifact: bytes) -> tuple[int, ...]:
    """An artifact begins with the name of its producer, which holds the version."""
    found = re.search(rb"StableHLO_v(\d+)\.(\d+)\.(\d+)", artifact)
    assert found
    return tuple(map(int, found.groups()))


def from_portable(artifact: bytes, first_ops: Sequence[str] = ()) -> str:
    """`first_ops` are printed ops without operands or results, which `main` is to start with."""
    with make_ir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, artifact)
        body = ir.SymbolTable(module.operation)["main"].regions[0].blocks[0]
        for text in reversed(first_ops):
            ir.InsertionPoint.at_block_begin(body).insert(ir.Operation.parse(text))
        return str(module)
