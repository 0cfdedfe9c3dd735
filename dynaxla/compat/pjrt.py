"""Devices with memory of their own, alone or as a mesh: clients, executables and transfers."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxlib import _jax, xla_client

Axes = tuple[tuple[str, int], ...]
"""A mesh's names and sizes."""
Sharding = tuple[tuple[str, ...], ...]
"""For each leading axis of an array, the mesh's axes over which it is split."""


def device_count(axes: Axes) -> int:
    return math.prod(size for _, size in axes)


def platforms() -> list[str]:
    """Those whose plugins JAX finds. This starts none of JAX's own backends."""
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()
    return sorted(xla_bridge._backend_factories)


def has_libtpu() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.get_tpu_library_path() is not None


def make_client(platform: str) -> Any:
    """JAX's own, if it has one: a TPU belongs to one client."""
    from jax._src import xla_bridge

    return xla_bridge._backends.get(platform) or xla_bridge._init_backend(platform)


@dataclasses.dataclass(frozen=True)
class Mesh:
    """Takes a single device's place. Without axes, it is one device."""

    devices: tuple[Any, ...]
    axes: Axes

    @property
    def client(self) -> Any:
        return self.devices[0].client

    @property
    def device_kind(self) -> str:
        return self.devices[0].device_kind

    @functools.cached_property
    def in_jax(self) -> jax.sharding.Mesh:
        names, sizes = zip(*self.axes or [("only", 1)], strict=True)
        return jax.sharding.Mesh(np.array(self.devices).reshape(sizes), names)

    def configure(self, options: Any) -> None:
        """Have a compilation partition its program over these devices."""
        options.num_partitions = len(self.devices)
        ids = np.array([[device.id for device in self.devices]])
        options.device_assignment = xla_client.DeviceAssignment.create(ids)
        if self.axes:
            build = options.executable_build_options
            build.use_spmd_partitioning = build.use_shardy_partitioner = True
            # Otherwise each result is gathered onto every device.
            build.allow_spmd_sharding_propagation_to_output = [True]


class Placement:
    """Where the parts of an array go."""

    def __init__(self, mesh: Mesh, sharding: Sharding) -> None:
        self._devices = list(mesh.devices)
        self._sharding = NamedSharding(mesh.in_jax, PartitionSpec(*(a or None for a in sharding)))

    def upload(self, array: np.ndarray) -> tuple[Any, int]:
        """A copy, complete when this returns, and the bytes that were moved."""
        indices: Any = self._sharding.devices_indices_map(array.shape)
        parts = [np.asarray(array[(*indices[d], ...)], order="C") for d in self._devices]
        # One by one, for jaxlib fails on a batch in which only some parts are equal.
        copies = list(map(_copy_to, self._devices, parts))
        whole = jax.core.ShapedArray(array.shape, array.dtype)
        uploaded = xla_client.ArrayImpl(whole, self._sharding, copies, True, _skip_checks=True)
        return uploaded.block_until_ready(), sum(part.nbytes for part in parts)


def _copy_to(device: Any, array: np.ndarray) -> Any:
    return _jax.batched_device_put(
        jax.core.ShapedArray(array.shape, array.dtype),
        jax.sharding.SingleDeviceSharding(device),
        [array],
        [device],
        force_copy=True,
        host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_UNTIL_TRANSFER_COMPLETES,
        # Otherwise 64-bit types are cut to 32 bits.
        enable_x64=True,
    )


class Layout(NamedTuple):
    """How XLA has chosen to split a result."""

    shape: tuple[int, ...]
    places: dict[int, Any]
    """Where each distinct part belongs, by the position of a device that has it."""
    sharding: Sharding


class Result(NamedTuple):
    parts: Sequence[Any]
    layout: Layout

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype

    def download(self, into: np.ndarray) -> None:
        for position, place in self.layout.places.items():
            into[(*place, ...)] = np.asarray(self.parts[position])


def _layout(mesh: Mesh, proto: Any, part_shape: tuple[int, ...]) -> Layout:
    from jax._src import sharding_impls

    split = proto and xla_client.HloSharding.from_proto(proto)
    if not split or not split.is_tiled():
        return Layout(part_shape, {0: ()}, ())
    counts = split.tile_assignment_dimensions()
    shape = tuple(n * count for n, count in zip(part_shape, counts, strict=False))
    replicas, places = math.prod(counts[len(shape) :]), {}
    for tile, position in enumerate(list(split.tile_assignment_devices())[::replicas]):
        index = np.unravel_index(tile, counts[: len(shape)])
        pairs = zip(index, part_shape, strict=True)
        places[position] = tuple(slice(i * n, (i + 1) * n) for i, n in pairs)
    try:
        [spec] = sharding_impls.parse_flatten_op_sharding(split, mesh.in_jax)
    except Exception:
        # It is split over a part of one of the mesh's axes, which has no name.
        return Layout(shape, places, ())
    return Layout(shape, places, tuple((a,) if isinstance(a, str) else a or () for a in spec))


class MeshExecutable:
    """A loaded executable whose results are `Result`."""

    def __init__(self, loaded: Any, mesh: Mesh) -> None:
        self.loaded = loaded
        self._mesh = mesh
        self._layouts: list[Layout] | None = None

    def execute(self, buffers: list[Any]) -> list[Result]:
        results = self.loaded.execute_sharded(buffers).disassemble_into_single_device_arrays()
        if self._layouts is None:
            is_split = len(self._mesh.devices) > 1
            protos = (is_split and self.loaded.get_output_shardings()) or [None] * len(results)
            self._layouts = [
                _layout(self._mesh, proto, parts[0].shape)
                for proto, parts in zip(protos, results, strict=False)
            ]
        return list(map(Result, results, self._layouts))
