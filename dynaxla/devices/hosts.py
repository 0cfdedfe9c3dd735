"""Join the processes that torchrun or a TPU slice has started, and let them compare notes."""

import functools
import itertools
import os
import socket
import time
from typing import Any

import torch

from dynaxla.compat import coordination, xla
from dynaxla.errors import DynaxlaError
from dynaxla.targets import HOST

SILENCE_SECONDS = 20
"""A process that has not been heard of for so long counts as dead."""
PATIENCE_SECONDS = 600
"""For a live process, which may be compiling."""
_POLL_MILLISECONDS = 500


class Hosts:
    def __init__(self, rank: int, count: int) -> None:
        self.rank, self.count = rank, count
        self.coordinator: coordination.Coordinator = None
        self.address = ""
        """At which the others reach this process."""
        self._loss = ""
        self._rounds = itertools.count()

    def note_loss(self, *status: Any) -> None:
        self._loss = " ".join(map(str, status)).partition("\n")[0]

    def _heard_from(self, rank: int, key: str) -> str:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._loss and time.monotonic() < deadline:
            try:
                return self.coordinator.blocking_key_value_get(f"{key}/{rank}", _POLL_MILLISECONDS)
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    self.note_loss(error)
        if self._loss:
            raise DynaxlaError(
                f"a process of the mesh has ended, or cannot be reached: {self._loss}"
            )
        raise DynaxlaError(
            f"rank {self.rank} has waited {PATIENCE_SECONDS} s for rank {rank}. Every process must "
            "make the same calls on a mesh"
        )

    def agree(self, fact: str) -> None:
        """Raise in every process, unless all state the same. Each would else run another program."""
        number = next(self._rounds)
        key = f"dynaxla/{number}"
        try:
            self.coordinator.key_value_set(f"{key}/{self.rank}", fact)
            if number > 1:
                self.coordinator.key_value_delete(f"dynaxla/{number - 2}/{self.rank}")
        except RuntimeError as error:
            self.note_loss(error)
        facts = [self._heard_from(rank, key) for rank in range(self.count)]
        if len(set(facts)) > 1:
            ranks = {f: [str(r) for r, own in enumerate(facts) if own == f] for f in facts}
            told = "; ".join(f"rank {', '.join(own)}: {f}" for f, own in ranks.items())
            raise DynaxlaError(
                f"the processes of a mesh must give tensors of one shape, but they gave {told}. "
                "Pad them to a length that all have"
            )


def _own_address() -> str:
    """That of the interface which leads to the first process. Nothing is sent."""
    first = os.environ.get("MASTER_ADDR", "localhost")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((first, 1))
        return probe.getsockname()[0]


def _meeting_point(store: Any, rank: int, own: str) -> str:
    key = f"dynaxla/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/coordinator"
    if rank == 0:
        with socket.create_server((own, 0)) as free:
            port = free.getsockname()[1]
        store.set(key, f"{own}:{port}")
    return store.get(key).decode()


@functools.cache
def joined(platform: str) -> Hosts | None:
    """None if this process is alone."""
    given: dict[str, Any] = {}
    if found := coordination.torch_store():
        store, rank, count = found
        hosts = Hosts(rank, count)
        hosts.address = _own_address()
        meeting = _meeting_point(store, rank, hosts.address)
        if platform == HOST:
            facts = meeting, rank, count, SILENCE_SECONDS
            hosts.coordinator = coordination.connect(*facts, hosts.note_loss)
            return hosts
        given = {"coordinator_address": meeting, "num_processes": count, "process_id": rank}
        given |= {"coordinator_bind_address": meeting, "heartbeat_timeout_seconds": SILENCE_SECONDS}
        if platform == "cuda":
            given["local_device_ids"] = int(os.environ.get("LOCAL_RANK", 0))
    if (given or platform == "tpu") and (state := coordination.connect_through_jax(**given)):
        hosts = Hosts(*state[1:])
        hosts.coordinator = state[0]
        return hosts if hosts.count > 1 else None
    return None


_cpu_clients: dict[int, xla.Client] = {}


def cpu_client(hosts: Hosts, total: int) -> xla.Client:
    """With `total` devices in all processes."""
    if total % hosts.count:
        raise DynaxlaError(
            f"a mesh of {total} devices cannot be shared among {hosts.count} processes"
        )
    if not _cpu_clients:
        facts = hosts.coordinator, hosts.rank, hosts.count, hosts.address
        keywords = coordination.cpu_client_keywords(*facts)
        threads, own = torch.get_num_threads(), total // hosts.count
        _cpu_clients[total] = xla.make_cpu_client(threads, own, asynchronous=True, **keywords)
    if total not in _cpu_clients:
        raise DynaxlaError(f"these processes have {min(_cpu_clients)} devices already, not {total}")
    return _cpu_clients[total]
