"""Compile for an H100 on a machine that has none. Nothing is autotuned, and nothing can run."""

import functools
from collections.abc import Mapping
from typing import Any

from dynaxla.compat import cuda_plugin, pjrt, xla

NAME = "H100"
MEMORY_BYTES = 84_942_979_072
# The card's public data sheet, as a GpuTargetConfigProto.
_DESCRIPTION = f"""
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: {MEMORY_BYTES} memory_bandwidth: 3352320000000
}}
"""


@functools.cache
def _devices(count: int) -> tuple[xla.Device, ...]:
    return cuda_plugin.described_devices(_DESCRIPTION, count)


def compile_module(text: str, flags: Mapping[str, Any], axes: pjrt.Axes = ()) -> Any:
    mesh = pjrt.Mesh(_devices(pjrt.device_count(axes)), axes)
    return cuda_plugin.compile_only(mesh, text, flags)
