"""Run a segment on devices with memory of their own: upload, execute, download."""

import functools
from collections.abc import Collection, Sequence

import torch

from dynaxla import targets
from dynaxla.compat import pjrt, xla
from dynaxla.compiler.executables import Executable
from dynaxla.compiler.service import SegmentCompiler
from dynaxla.errors import OptionError
from dynaxla.frontend.shard_globs import sharding_for
from dynaxla.ir.plan import Segment, TensorType, Var
from dynaxla.lowering.promotion import NUMBER_TYPES
from dynaxla.lowering.segment import operand_symbols, padded_sizes
from dynaxla.options import Options
from dynaxla.runtime import resident, transfer
from dynaxla.runtime.aten import Slots
from dynaxla.runtime.segment import SegmentRunner, _Call
from dynaxla.runtime.sharding_trail import trail_for
from dynaxla.runtime.transfer import BufferSpec, FromXla, Link, ToXla
from dynaxla.settings import Settings
from dynaxla.targets.pjrt import host_arrays, sharding
from dynaxla.targets.pjrt.target import Remote


def runner_type(segment: Segment) -> type[SegmentRunner]:
    return RemoteRunner if isinstance(targets.named(segment.target), Remote) else SegmentRunner


def _first_failure(flags: Sequence[pjrt.Result]) -> int:
    found = (host_arrays.download(flag) for flag in flags)
    return next((int(flag.max()) for flag in found if flag.any()), 0)


def with_shardings(
    settings: Settings, segment: Segment, options: Options, slots: Slots
) -> Settings:
    """Each input is split as a glob says, or else as it was when a graph last had it."""
    if not options.mesh or isinstance(settings, sharding.ShardedSettings):
        return settings
    trail, shardings = trail_for(segment.target, options.shard), []
    for var in segment.inputs:
        found: pjrt.Sharding | None = ()
        if isinstance(var.type, TensorType):
            found = sharding_for(var, options)
        shardings.append(trail.recall(slots[var.index]) if found is None else found)
    return sharding.ShardedSettings(**vars(settings), shardings=tuple(shardings))


def note_inputs(settings: Settings, segment: Segment, options: Options, slots: Slots) -> None:
    trail = trail_for(segment.target, options.shard)
    for var, split in zip(segment.inputs, sharding.shardings_of(segment, settings), strict=True):
        trail.note(slots[var.index], split)


class RemoteRunner(SegmentRunner):
    target: Remote

    def __init__(
        self, compiler: SegmentCompiler, settings: Settings, weights: Collection[Var] = ()
    ) -> None:
        super().__init__(compiler, settings, weights)
        self._resident = resident.ResidentWeights()
        self._trail = trail_for(self.segment.target, compiler.options.shard)

    def __call__(self, slots: Slots) -> None:
        if self.target.mesh:
            options = self.compiler.options
            self.settings = with_shardings(self.settings, self.segment, options, slots)
            note_inputs(self.settings, self.segment, options, slots)
        super().__call__(slots)

    def _call_of(self, executable: Executable, values: dict[str, int]) -> _Call:
        segment, variant, mesh = self.segment, executable.record.variant, executable.device
        padded = padded_sizes(segment.symbols, variant.sizing)
        shardings = sharding.of_buffers(segment, variant.sizing, variant.settings, mesh.axes)
        whole = Link(self.target, pjrt.Placement(mesh, ()))
        inputs: list[tuple[int, int, ToXla]] = []
        weights: dict[int, resident.Upload] = {}
        for position, (var, split) in enumerate(zip(segment.inputs, shardings, strict=True)):
            if not isinstance(var.type, TensorType):
                to_xla = transfer.numbers_to_xla(NUMBER_TYPES[var.type], segment.device, whole)
                inputs.append((position, var.index, to_xla))
                continue
            spec, placement = BufferSpec.of(var.type, values, padded), pjrt.Placement(mesh, split)
            self._require_split(var, spec, split)
            form = spec.dtype, tuple(spec.extent[axis] for axis in spec.order), placement.key
            to_xla = transfer.to_xla(spec, Link(self.target, placement))
            upload = resident.Upload(to_xla, spec.order, form)
            if var in self._weights:
                weights[position] = upload
            else:
                inputs.append((position, var.index, functools.partial(_find_or_upload, upload)))
        return _Call(
            executable,
            functools.partial(self._weight_buffers, weights),
            inputs,
            [self._from_xla(BufferSpec.of(var.tensor, values, padded)) for var in segment.outputs],
            [
                segment.symbols[s].var.index
                for s in operand_symbols(segment.symbols, variant.sizing)
            ],
            transfer.numbers_to_xla(torch.int64, segment.device, whole),
            _first_failure,
        )

    def _require_split(self, var: Var, spec: BufferSpec, stored: pjrt.Sharding) -> None:
        for axis, names in enumerate(sharding_for(var, self.compiler.options) or ()):
            if stored[spec.order.index(axis)] != names:
                raise OptionError(
                    f"option 'shard' splits axis {axis} of {var.name} over {' and '.join(names)}, "
                    f"but its size {spec.shape[axis]} is not divisible by "
                    f"{sharding.part_count(names, self.target.mesh)}, and cannot be padded"
                )

    def _weight_buffers(
        self, uploads: dict[int, resident.Upload], slots: Slots
    ) -> list[xla.Buffer]:
        tensors = [slots[self.segment.inputs[position].index] for position in uploads]
        found = self._resident.buffers(tensors, list(uploads.values()))
        by_position = dict(zip(uploads, found, strict=True))
        return [by_position.get(position) for position in range(len(self.segment.inputs))]

    def _from_xla(self, spec: BufferSpec) -> FromXla:
        convert, trail = transfer.from_xla(spec, self.target.to_tensor), self._trail

        def download(result: pjrt.Result) -> torch.Tensor:
            tensor = convert(result)
            by_axis = dict(zip(spec.order, result.layout.sharding, strict=False))
            trail.note(tensor, tuple(by_axis.get(axis, ()) for axis in range(tensor.ndim)))
            return tensor

        return download


def _find_or_upload(upload: resident.Upload, tensor: torch.Tensor) -> xla.Buffer:
    buffer = resident.find(tensor, upload)
    return upload.to_xla(tensor) if buffer is None else buffer
