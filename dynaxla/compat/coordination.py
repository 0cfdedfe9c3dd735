"""XLA's coordination service, which joins the processes of one mesh."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from typing import Any

from dynaxla.compat import xla  # noqa: F401

# isort: split
import jax
import torch.distributed as dist
from jax._src import distributed
from jaxlib import _jax

Coordinator = Any


def torch_store() -> tuple[Any, int, int] | None:
    """The store, rank and number of the processes that torch has started, if there are several."""
    if dist.is_available() and dist.is_initialized():
        found = dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
        return found if found[2] > 1 else None
    return next(dist.rendezvous("env://")) if int(os.environ.get("WORLD_SIZE") or 1) > 1 else None


def connect(address: str, rank: int, count: int, silence: int, lost: Callable[..., None]) -> Any:
    """Rank 0 hosts the service. After `silence` seconds without a word from a rank, it is `lost`."""
    kept = []
    if rank == 0:
        kept.append(_jax.get_distributed_runtime_service(address, count, heartbeat_timeout=silence))
    coordinator = _jax.get_distributed_runtime_client(
        address,
        rank,
        heartbeat_timeout=silence,
        missed_heartbeat_callback=lost,
        shutdown_on_destruction=False,
    )
    coordinator.connect()
    # Their destructors would wait for ranks that may be gone.
    for each in (*kept, coordinator):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
    return coordinator


def cpu_client_keywords(coordinator: Coordinator, rank: int, count: int, host: str) -> Any:
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    where = {"interface": interface} if interface else {"hostname": host}
    collectives = _jax.make_gloo_tcp_collectives(distributed_client=coordinator, **where)
    return {
        "distributed_client": coordinator,
        "node_id": rank,
        "num_nodes": count,
        "collectives": collectives,
    }


def connect_through_jax(**given: Any) -> tuple[Coordinator, int, int] | None:
    """For an accelerator, whose client JAX shares. Without `given`, JAX asks the cluster."""
    if not jax.distributed.is_initialized():
        with contextlib.nullcontext() if given else contextlib.suppress(ValueError, RuntimeError):
            jax.distributed.initialize(**given)
    state = distributed.global_state
    return (state.client, state.process_id, state.num_processes) if state.client else None
