"""What is known of PJRT platforms on which torch keeps no tensors."""

import functools
import threading
from collections.abc import Mapping

import torch

from dynaxla.compat import pjrt, xla
from dynaxla.compat.tensors import float32_precision
from dynaxla.devices import forks
from dynaxla.errors import DynaxlaError, require
from dynaxla.ir.plan import Node, SymbolInfo, TensorType
from dynaxla.lowering.table import PORTABLE
from dynaxla.settings import Settings
from dynaxla.targets.base import CostModel, Target
from dynaxla.targets.cuda import client as cuda

_lock = threading.Lock()


class Plugin(Target):
    """Any accelerator. It is assumed to lack double precision, as a TPU does."""

    # From the data sheet of a TPU v5e, where a float32 product takes six passes.
    cost_model = CostModel(flops=30e12, weight_bytes=0.8e12, activation_bytes=0.8e12)
    rules = PORTABLE

    def __init__(self, platform: str) -> None:
        self.name = platform

    def precisions(self) -> tuple[str, str]:
        """Its default is bfloat16, which is coarser than the TF32 that "high" allows."""
        asked = float32_precision("mkldnn", "matmul"), float32_precision("mkldnn", "conv")
        matmul, convolution = ("bf16" if precision == "bf16" else "ieee" for precision in asked)
        return matmul, convolution

    def try_lowering(
        self, node: Node, symbols: Mapping[str, SymbolInfo], settings: Settings
    ) -> frozenset[str]:
        for var in (*node.reads(), *node.results):
            if isinstance(type_ := var.type, TensorType):
                # A Python float that changes is such a scalar, and XLA emulates those.
                is_number = type_.dtype is torch.float64 and not type_.shape
                lacks = type_.dtype in (torch.float64, torch.complex128) and not is_number
                require(not lacks, f"{self.name} has no {type_.dtype}")
        return super().try_lowering(node, symbols, settings)


def _plugin_client(platform: str) -> xla.Client:
    if platform == "tpu" and not pjrt.has_libtpu():
        raise DynaxlaError(
            "device 'tpu' needs libtpu, which is not installed. On a TPU machine, run: "
            "pip install 'jax[tpu]'. Elsewhere, dynaxla.preview('tpu', ...) shows what would run"
        )
    if platform not in pjrt.platforms():
        raise DynaxlaError(
            f"no PJRT plugin for device {platform!r} is installed. Install its vendor's plugin for "
            f"JAX with pip, or set PJRT_NAMES_AND_LIBRARY_PATHS={platform}:/path/to/plugin.so. "
            "dynaxla knows 'cpu', 'cuda' (pip install 'jax[cuda13]') and 'tpu' ('jax[tpu]')"
        )
    try:
        return pjrt.make_client(platform)
    except Exception as error:
        raise DynaxlaError(f"the PJRT plugin for {platform!r} did not start: {error}") from error


@functools.cache
def _client(platform: str, cpu_devices: int) -> xla.Client:
    if platform == "cpu":
        return xla.make_cpu_client(torch.get_num_threads(), cpu_devices, asynchronous=True)
    return cuda.client() if platform == "cuda" else _plugin_client(platform)


def devices(platform: str, first: int, count: int) -> tuple[xla.Device, ...]:
    """The CPU has as many as are asked for."""
    with _lock:
        found = _client(platform, first + count if platform == "cpu" else 0).local_devices()
    forks.note_xla_started()
    if len(found) < first + count:
        raise DynaxlaError(
            f"the options 'device' and 'mesh' need {first + count} {platform} devices, "
            f"but this machine has {len(found)}"
        )
    return tuple(found[first : first + count])
