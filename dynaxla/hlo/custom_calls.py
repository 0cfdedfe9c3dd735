"""Calls of kernels that are registered with XLA by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dynaxla.hlo.attributes import Attributes, Layout, OutputOperandAlias
from dynaxla.hlo.graph import LAYOUT_CONSTRAINT, Type, Value, emit, emit_many

Layouts = Sequence[Sequence[int] | None]
"""For each array, its axes from minor to major, or None if it is row-major."""

# Values of StableHLO's `api_version`.
_OPAQUE_CONFIG, _TYPED_FFI = np.int32(2), np.int32(4)


def _layouts(ranks: Sequence[int], stated: Layouts | None) -> list[Layout]:
    return [
        Layout(tuple(reversed(range(rank)) if order is None else order))
        for rank, order in zip(ranks, stated or [None] * len(ranks), strict=True)
    ]


def custom_call(
    name: str,
    operands: Sequence[Value],
    results: Sequence[Type],
    config: Attributes | str | None = None,
    *,
    operand_layouts: Layouts | None = None,
    result_layouts: Layouts | None = None,
    aliases: Mapping[int, int] | None = None,
) -> list[Value]:
    """Call the kernel `name`, which must be pure: equal calls are merged, and unread ones dropped.

    The kernel gets whole buffers, so the caller masks their padding or passes the true sizes.
    `config` holds the attributes of a typed FFI call, such as ``{"uplo": np.uint8(76)}``; a string
    is the opaque configuration of the older API, which cuDNN's calls have. `aliases` gives, for an
    operand that the kernel overwrites, the position of the result that it becomes.
    """
    attributes: dict[str, Any] = {
        "call_target_name": name,
        "api_version": _OPAQUE_CONFIG if isinstance(config, str) else _TYPED_FFI,
        "backend_config": config if isinstance(config, str) else dict(config or {}),
        "operand_layouts": _layouts([x.ndim for x in operands], operand_layouts),
        "result_layouts": _layouts([len(shape) for shape, _ in results], result_layouts),
    }
    if aliases:
        attributes["output_operand_aliases"] = [
            OutputOperandAlias((result,) if len(results) > 1 else (), operand)
            for operand, result in aliases.items()
        ]
    return emit_many("custom_call", operands, results, attributes)


def row_major(x: Value) -> Value:
    """`x`, which XLA must lay out in row-major order. No kernel runs."""
    layouts = _layouts([x.ndim], None)
    attributes = {
        "call_target_name": LAYOUT_CONSTRAINT,
        "operand_layouts": layouts,
        "result_layouts": layouts,
    }
    return emit("custom_call", [x], x.shape, x.dtype, attributes)
