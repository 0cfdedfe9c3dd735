"""Devices with memory of their own, alone or as a mesh: clients, executables and transfers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxlib import _jax, xla_client

Axes = tuple[tuple[str, int], ...]
"""A mesh's names and sizes."""
Sharding = tuple[tuple[str, ...], ...]
"""For each leading axis of an array, the mesh's axes over which it is split."""
Box = tuple[range, ...]
"""A part of an array."""


def device_count(axes: Axes) -> int:
    return math.prod(size for _, size in axes)


def trimmed(sharding: Iterable[tuple[str, ...]]) -> Sharding:
    """Without the last axes that are whole, so that equal shardings compare equal."""
    axes = list(sharding)
    while axes and not axes[-1]:
        axes.pop()
    return tuple(axes)


def platforms() -> list[str]:
    """Those whose plugins JAX finds. This starts none of JAX's own backends."""
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()
    return sorted(xla_bridge._backend_factories)


def has_libtpu() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.get_tpu_library_path() is not None


def client_of(platform: str, make: Callable[[], Any] | None = None) -> Any:
    """The process's one client: JAX's own if it has one, or else one that JAX will take over.

    A TPU belongs to one client, and a GPU's plugin keeps one pool of memory.
    """
    from jax._src import xla_bridge

    with xla_bridge._backend_lock:
        if platform in xla_bridge._backends:
            return xla_bridge._backends[platform]
        known = xla_bridge._backend_factories[platform]
        if not isinstance(known.factory, _Shared):
            shared = _Shared(make() if make else xla_bridge._init_backend(platform))
            known = xla_bridge._backend_factories[platform] = dataclasses.replace(
                known, factory=shared
            )
        return known.factory()


@dataclasses.dataclass(frozen=True)
class _Shared:
    client: Any

    def __call__(self) -> Any:
        return self.client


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
    def local(self) -> list[Any]:
        """The devices of this process."""
        return [d for d in self.devices if d.process_index == self.client.process_index()]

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
        self._devices = mesh.local
        self._sharding = NamedSharding(mesh.in_jax, PartitionSpec(*(a or None for a in sharding)))

    def boxes(self, shape: tuple[int, ...]) -> list[Box]:
        """The part of each of this process's devices."""
        indices: Any = self._sharding.devices_indices_map(shape)
        pairs = (zip(indices[device], shape, strict=True) for device in self._devices)
        return [tuple(range(*index.indices(n)) for index, n in own) for own in pairs]

    def upload(self, shape: tuple[int, ...], parts: Sequence[Any]) -> Any:
        """From a NumPy array, or a part that is there already, for each of `boxes`."""
        # One by one, for jaxlib fails on a batch in which only some parts are equal.
        pairs = zip(self._devices, parts, strict=True)
        copies = [_copy_to(*pair) if isinstance(pair[1], np.ndarray) else pair[1] for pair in pairs]
        whole = jax.core.ShapedArray(shape, parts[0].dtype)
        uploaded = xla_client.ArrayImpl(whole, self._sharding, copies, True, _skip_checks=True)
        return uploaded.block_until_ready()


def parts_of(array: Any) -> list[tuple[Box, Any]]:
    """On each of this process's devices, in the mesh's order."""
    if len(parts := array._arrays) == 1 and parts[0].shape == array.shape:
        return [(tuple(map(range, array.shape)), parts[0])]
    indices = array.sharding.devices_indices_map(array.shape)
    pairs = (zip(indices[part.device], array.shape, strict=True) for part in parts)
    return [(tuple(range(*i.indices(n)) for i, n in own), part) for own, part in zip(pairs, parts)]  # noqa: B905


@functools.cache
def _named(sharding: Any) -> Sharding | None:
    if not isinstance(sharding, NamedSharding):
        return None
    return trimmed((a,) if isinstance(a, str) else tuple(a or ()) for a in sharding.spec)


def sharding_of(array: Any) -> Sharding | None:
    """None if it is split over a part of one of the mesh's axes, which has no name."""
    return _named(array.sharding)


def replicated(array: Any, mesh: Mesh) -> Any:
    return jax.device_put(array, NamedSharding(mesh.in_jax, PartitionSpec()))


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


def _result_type(mesh: Mesh, proto: Any, part: Any) -> tuple[Any, Any]:
    """The whole of which `part` is on one device, and how XLA has chosen to split it."""
    from jax._src import sharding_impls

    split = proto and xla_client.HloSharding.from_proto(proto)
    shape, spec = tuple(part.shape), PartitionSpec()
    if split and split.is_tiled():
        shape = tuple(
            n * k for n, k in zip(shape, split.tile_assignment_dimensions(), strict=False)
        )
        try:
            [spec] = sharding_impls.parse_flatten_op_sharding(split, mesh.in_jax)
        except Exception:
            unnamed = sharding_impls.GSPMDSharding(mesh.devices, split)
            return jax.core.ShapedArray(shape, part.dtype), unnamed
    return jax.core.ShapedArray(shape, part.dtype), NamedSharding(mesh.in_jax, spec)


class MeshExecutable:
    """A loaded executable whose results are whole arrays, as its arguments are."""

    def __init__(self, loaded: Any, mesh: Mesh) -> None:
        self.loaded = loaded
        self._mesh = mesh
        self._types: list[tuple[Any, Any]] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loaded, name)

    def _result_types(self, parts: Sequence[Any]) -> list[tuple[Any, Any]]:
        is_split = len(self._mesh.devices) > 1
        protos = (is_split and self.loaded.get_output_shardings()) or [None] * len(parts)
        return list(map(functools.partial(_result_type, self._mesh), protos, parts))

    def execute(self, buffers: list[Any]) -> list[Any]:
        results = self.loaded.execute_sharded(buffers).disassemble_into_single_device_arrays()
        if self._types is None:
            self._types = self._result_types([parts[0] for parts in results])
        return [
            xla_client.ArrayImpl(whole, sharding, parts, True, _skip_checks=True)
            for (whole, sharding), parts in zip(self._types, results, strict=True)
        ]

    def outline(self) -> list[jax.ShapeDtypeStruct]:
        """The types of its results, without running it."""
        proto = self.loaded.hlo_modules()[0].as_serialized_hlo_module_proto()
        whole = xla_client.XlaComputation(proto).program_shape().result_shape()
        shapes = whole.tuple_shapes() if whole.is_tuple() else [whole]
        parts = [jax.ShapeDtypeStruct(each.dimensions(), each.numpy_dtype()) for each in shapes]
        types = self._result_types(parts)
        return [jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=split) for t, split in types]


def outline(mesh: Mesh, shape: Sequence[int], dtype: Any, sharding: Sharding) -> Any:
    """Stands for an array, and has no values."""
    split = NamedSharding(mesh.in_jax, PartitionSpec(*(a or None for a in sharding)))
    return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=split)
