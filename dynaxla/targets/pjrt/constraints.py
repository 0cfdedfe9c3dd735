"""Rule out the splits that XLA's SPMD partitioner gets wrong.

- Where both operands of a convolution are split, and it is grouped or split in space, the partial
  results are summed over all devices, replicas included (jaxlib 0.10).
- A grouped 1x1 convolution whose channels are split reads the wrong groups.
- A scatter whose indices are split unevenly applies the updates in their padding, or aborts the
  process (jaxlib 0.10).
- A reduce_window with fewer windows than devices misplaces them, or aborts the process.
- An FFT of a split last axis aborts the process at some lengths.
"""

from collections.abc import Mapping, Sequence

from dynaxla.compat import stablehlo
from dynaxla.compat.pjrt import Axes, device_count
from dynaxla.hlo.attributes import Sharding
from dynaxla.hlo.control import barrier
from dynaxla.hlo.graph import Block, Instruction, Value, emit, emit_many
from dynaxla.hlo.rewriting import live_blocks, rebuild

Splits = Mapping[int, tuple[str, ...] | None]
"""By axis, the mesh's axes that split it, or None for any. An axis that is left out is whole."""

_FAULTY = frozenset({"convolution", "fft"})


def _constrained(x: Value, splits: Splits) -> Value:
    sharding = Sharding(tuple(splits.get(axis, ()) for axis in range(x.ndim)))
    return emit("sdy.sharding_constraint", [x], x.shape, x.dtype, {"sharding": sharding})


def _of_convolution(op: Instruction, mesh: Axes) -> list[Splits]:
    """For ``[batch, *space, in]``, ``[*window, in, out]`` and ``[batch, *space, out]``."""
    x = op.operands[0]
    last = x.ndim - 1
    if op.attributes["feature_group_count"] > 1:
        return [{0: None}, {}, {0: None}]
    if op.attributes["batch_group_count"] > 1:
        # The gradient of a grouped kernel, a sum over the samples. Split over every device, they
        # leave no replicas.
        everywhere = tuple(name for name, size in mesh if size > 1)
        samples = () if x.extent[last] % device_count(mesh) else everywhere
        return [{last: samples}, {last - 1: samples}, {}]
    return [{0: None, last: None}, {last - 1: None, last: None}, {0: None, last: None}]


def _of_scatter(op: Instruction, mesh: Axes) -> list[Splits]:
    x, indices, updates = op.operands
    counts = enumerate(indices.extent[:-1])
    even = dict.fromkeys(axis for axis, n in counts if n % device_count(mesh) == 0)
    if len(even) == indices.ndim - 1:
        return []
    anyhow = dict.fromkeys(range(x.ndim))
    return [anyhow, even, even | dict.fromkeys(range(indices.ndim - 1, updates.ndim)), anyhow]


def _of_reduce_window(op: Instruction, mesh: Axes) -> list[Splits]:
    window, strides = op.attributes["window_dimensions"], op.attributes["window_strides"]
    [result], pads = op.results, op.attributes["padding"]
    free = dict.fromkeys(
        axis
        for axis, count in enumerate(result.extent)
        if count >= device_count(mesh) or (window[axis], strides[axis], *pads[axis]) == (1, 1, 0, 0)
    )
    return [] if len(free) == result.ndim else [free, {}, free]


def _safe_splits(op: Instruction, mesh: Axes) -> Sequence[Splits]:
    """For each operand and then each result. Empty if any split is safe."""
    if op.name == "convolution":
        return _of_convolution(op, mesh)
    if op.name == "scatter":
        return _of_scatter(op, mesh)
    if op.name == "reduce_window":
        return _of_reduce_window(op, mesh)
    if op.name == "fft":
        return [dict.fromkeys(range(op.results[0].ndim - 1))] * 2
    body = op.callee.body if op.callee else None
    if isinstance(body, str) and _FAULTY & stablehlo.op_names(body):
        return [{}] * (len(op.operands) + len(op.results))
    return ()


def constrain_splits(mesh: Axes, main: Block) -> None:
    def constrained(op: Instruction) -> Value:
        splits, count = _safe_splits(op, mesh), len(op.operands)
        operands = list(map(_constrained, op.operands, splits))
        types = [(x.extent, x.dtype) for x in op.results]
        results = emit_many(op.name, operands, types, op.attributes, op.regions)
        results = list(map(_constrained, results, splits[count:]))
        # `rebuild` needs a single op that has all the results.
        return results[0] if len(results) == 1 else barrier(*results)[0]

    for block, ops in live_blocks(main):
        rebuild(block, {op for op in ops if _safe_splits(op, mesh)}, constrained)
