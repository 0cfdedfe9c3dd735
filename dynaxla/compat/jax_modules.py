"""Move StableHLO between JAX's modules and ours, and trace JAX under settings of our own."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src import config, core
from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from dynaxla.compat.stablehlo import operations


@contextlib.contextmanager
def configured(values: Mapping[str, Any]) -> Iterator[None]:
    """Set these of JAX's settings for this thread, and leave any mesh. Not all are public."""
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            if name in config.config_states:
                stack.enter_context(config.config_states[name](value))
        # `set_mesh` refuses to be called within a trace, as `from_jax` is under `to_jax`.
        with core.eval_context():
            stack.enter_context(jax.set_mesh(None))
        yield


def outer_ref() -> Any:
    """A mutable int32 on the default device, which belongs to none of the current traces."""
    with core.eval_context():
        return jax.new_ref(jax.numpy.zeros((), "int32"))


def private_functions(module_text: str) -> tuple[str, str, list[str]]:
    """The name of `main`, the module's symbols, and the targets of its custom calls.

    The symbols are made private, and are named by the module's content.
    """
    prefix = f"jax_{hashlib.sha256(module_text.encode()).hexdigest()[:16]}_"
    with mlir.make_ir_context():
        module = ir.Module.parse(module_text)
        symbols = [view.operation for view in module.body.operations]
        for symbol in symbols:
            name = ir.StringAttr(symbol.attributes["sym_name"]).value
            ir.SymbolTable.replace_all_symbol_uses(name, prefix + name, module.operation)
            ir.SymbolTable.set_symbol_name(symbol, prefix + name)
            if symbol.name == "func.func":
                symbol.attributes["sym_visibility"] = ir.StringAttr.get("private")
        text = "\n".join(str(symbol.get_asm(use_local_scope=True)) for symbol in symbols)
        calls = (op for op in operations(module.operation) if op.name == "stablehlo.custom_call")
        targets = {ir.StringAttr(op.attributes["call_target_name"]).value for op in calls}
        return f"{prefix}main", text, sorted(targets)


def _as_type(value: Any, wanted: Any) -> Any:
    """Between equal shapes this converts; where the ranks differ it keeps the bits."""
    if value.type == wanted:
        return value
    same_rank = ir.RankedTensorType(value.type).rank == ir.RankedTensorType(wanted).rank
    return (stablehlo.convert if same_rank else stablehlo.bitcast_convert)(wanted, value)


def _call_module(context: Any, *operands: Any, text: str, results: Sequence[Any]) -> list[Any]:
    module, outer = ir.Module.parse(text), context.module_context
    main = ir.SymbolTable(module.operation)["main"].type  # type: ignore[attr-defined]
    name = mlir.merge_mlir_modules(outer.module, "dynaxla", module, dst_symtab=outer.symbol_table)
    given = list(map(_as_type, operands, main.inputs))
    call = func.CallOp(main.results, ir.FlatSymbolRefAttr.get(name), given)
    wanted = [ir.RankedTensorType.get(r.shape, mlir.dtype_to_ir_type(r.dtype)) for r in results]
    return list(map(_as_type, call.results, wanted))


def lower_as_call(primitive: Any) -> None:
    """`primitive` has the parameters `text`, a module, and `results`, its abstract values."""
    jax.interpreters.mlir.register_lowering(primitive, _call_module)
