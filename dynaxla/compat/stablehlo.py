"""StableHLO's portable artifacts, from jaxlib's MLIR bindings."""

import contextlib
import re

from jax._src.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

stablehlo.register_stablehlo_passes()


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


def from_portable(artifact: bytes) -> str:
    with make_ir_context() as context:
        return str(stablehlo.deserialize_portable_artifact(context, artifact))
