"""XLA's coordination service, which joins the processes of one mesh."""

import contextlib
import ctypes
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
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


def start_service(host: str, count: int, silence: int) -> tuple[int, int]:
    """The two ports of `coordination_service.py`, which runs in a process of its own."""
    script = Path(__file__).with_name("coordination_service.py")
    command = [sys.executable, "-P", str(script), host, str(count), str(silence)]
    quiet: Any = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, **quiet)
    assert process.stdout
    _keep(process)
    if not (ports := process.stdout.readline().split()):
        raise RuntimeError(f"XLA's coordination service did not start: {shlex.join(command)}")
    return int(ports[0]), int(ports[1])


def connect(host: str, ports: Sequence[int], rank: int, silence: int) -> Coordinator:
    _keep(socket.create_connection((host, ports[1])))
    coordinator = _jax.get_distributed_runtime_client(
        f"{host}:{ports[0]}", rank, heartbeat_timeout=silence, shutdown_on_destruction=False
    )
    coordinator.connect()
    _keep(coordinator)
    return coordinator


def _keep(value: object) -> None:
    """Until the process ends. A destructor would wait for ranks that may be gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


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
