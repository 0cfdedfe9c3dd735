"""Choose how a segment's inputs are split over a mesh: by a glob, or as they were split before.

Globs name only the inputs of a forward graph. Saved activations, and whatever crosses a graph
break or an op in ATen, are recognized by their storage.
"""

import functools
import weakref
from collections.abc import Hashable

import torch

from dynaxla.compat import xla
from dynaxla.compat.pjrt import Sharding, sharding_of
from dynaxla.compat.tensors import has_memory
from dynaxla.compiler.records import Variant
from dynaxla.devices.transfer import BufferSpec, FromXla
from dynaxla.errors import OptionError
from dynaxla.frontend.shard_names import sharding_for
from dynaxla.ir.plan import Segment, TensorType, Var
from dynaxla.options import Options
from dynaxla.runtime.operands import Slots
from dynaxla.settings import Settings
from dynaxla.targets.pjrt import sharding


class _Trail:
    """Remembers how each storage was split over the mesh.

    An axis is known by its length times its stride, which transposing and flattening keep.
    """

    def __init__(self) -> None:
        self._spans: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, tuple[str, ...]]]
        self._spans = weakref.WeakKeyDictionary()

    def note(self, tensor: torch.Tensor, axes: Sharding) -> None:
        if any(axes) and has_memory(tensor):
            split = zip(_spans(tensor), axes, strict=False)
            self._spans[tensor.untyped_storage()] = {span: names for span, names in split if names}

    def recall(self, tensor: torch.Tensor) -> Sharding:
        if not has_memory(tensor) or not (noted := self._spans.get(tensor.untyped_storage())):
            return ()
        unused = {span: names for span, names in noted.items() if span}
        return tuple(unused.pop(span, ()) for span in _spans(tensor))


def _spans(tensor: torch.Tensor) -> list[int]:
    return [n * step if n > 1 else 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)]


@functools.cache
def _trail_for(*options: Hashable) -> _Trail:
    """One trail for each mesh and set of globs: other graphs' splits mean nothing here."""
    return _Trail()


class Shardings:
    def __init__(self, segment: Segment, options: Options, is_first_graph: bool) -> None:
        self._must_divide = is_first_graph
        """Later calls, such as an epoch's last, run whole if they cannot be split."""
        self._segment, self._options = segment, options
        self._trail = _trail_for(segment.target, options.shard)

    def _choose(self, var: Var, slots: Slots) -> Sharding:
        found = sharding_for(var, self._options) if isinstance(var.type, TensorType) else ()
        return self._trail.recall(slots[var.index]) if found is None else found

    def follow(self, settings: Settings, slots: Slots) -> Settings:
        """The first call settles the splits, and each call leaves them for later graphs."""
        if not isinstance(settings, sharding.ShardedSettings):
            chosen = tuple(self._choose(var, slots) for var in self._segment.inputs)
            settings = sharding.ShardedSettings(**vars(settings), shardings=chosen)
        for var, axes in zip(self._segment.inputs, settings.shardings, strict=True):
            self._trail.note(slots[var.index], axes)
        return settings

    def of_buffers(self, variant: Variant) -> list[Sharding]:
        mesh = self._options.mesh
        return sharding.of_buffers(self._segment, variant.sizing, variant.settings, mesh)

    def split(self, var: Var, spec: BufferSpec, stored: Sharding) -> BufferSpec:
        for axis, names in enumerate(sharding_for(var, self._options) or ()):
            is_whole = stored[spec.order.index(axis)] != names
            if is_whole and self._must_divide and spec.shape[axis] > 1:
                raise OptionError(
                    f"option 'shard' splits axis {axis} of {var.name} over {' and '.join(names)}, "
                    f"but its size {spec.shape[axis]} is not divisible by "
                    f"{sharding.part_count(names, self._options.mesh)}, and cannot be padded"
                )
        return spec._replace(sharding=stored)

    def noting(self, var: Var, from_xla: FromXla) -> FromXla:
        self._must_divide = False

        def download(result: xla.Buffer) -> torch.Tensor:
            tensor = from_xla(result)
            by_axis = dict(zip(var.tensor.order, sharding_of(result) or (), strict=False))
            self._trail.note(tensor, tuple(by_axis.get(axis, ()) for axis in range(tensor.ndim)))
            return tensor

        return download
