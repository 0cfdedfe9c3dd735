"""Join the processes that torchrun or a TPU slice has started, and let them compare notes."""

import functools
import hashlib
import itertools
import json
import os
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dynaxla.compat import coordination, xla
from dynaxla.errors import DynaxlaError
from dynaxla.targets import HOST

SILENCE_SECONDS = 20
"""A process that has not been heard of for so long counts as dead."""
PATIENCE_SECONDS = 600
"""For a live process, which may be compiling."""


class Hosts:
    def __init__(self, coordinator: coordination.Coordinator, rank: int, count: int) -> None:
        self.coordinator, self.rank, self.count = coordinator, rank, count
        self.address = ""
        """At which the others reach this process."""
        self._rounds = itertools.count()
        self._failure = ""

    def _meet(self) -> str:
        """Wait until each process has come here or has ended. Return what is wrong, if anything."""
        everyone, answers = range(self.count), queue.SimpleQueue[Any]()
        # XLA's call has no time limit, and cannot be interrupted.
        ask = self.coordinator.get_live_nodes
        threading.Thread(target=lambda: answers.put(ask(everyone)), daemon=True).start()
        try:
            live = answers.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            return (
                f"rank {self.rank} has waited {PATIENCE_SECONDS} s for the others. Every process "
                "must make the same calls on a mesh"
            )
        ended = ", ".join(str(rank) for rank in everyone if rank not in live)
        return ended and f"rank {ended} of the mesh has ended, or cannot be reached"

    def _exchange(self, own: Any) -> list[Any]:
        number = next(self._rounds)
        self.coordinator.key_value_set(f"dynaxla/{number}/{self.rank}", json.dumps(own))
        if number > 1:
            self.coordinator.key_value_delete(f"dynaxla/{number - 2}/{self.rank}")
        self._failure = self._failure or self._meet()
        if self._failure:
            raise DynaxlaError(self._failure)
        stated = dict(self.coordinator.key_value_dir_get(f"dynaxla/{number}/"))
        return [json.loads(stated[f"dynaxla/{number}/{rank}"]) for rank in range(self.count)]

    def agree(self, facts: Sequence[str], own: Any = None) -> list[Any]:
        """Raise in every process unless all state the same `facts`, whose first names the call.

        Return what each rank has given as its `own`.
        """
        digests, given = zip(*self._exchange([digest(facts), own]), strict=True)
        if len(set(digests)) == 1:
            return list(given)
        rows = itertools.zip_longest(*self._exchange(facts), fillvalue="nothing more")
        raise disagreement(facts[0], next(row for row in rows if len(set(row)) > 1))


def digest(facts: Sequence[str]) -> str:
    return hashlib.blake2b("\n".join(facts).encode(), digest_size=8).hexdigest()


def disagreement(call: str, by_rank: Sequence[str]) -> DynaxlaError:
    ranks = {f: [str(rank) for rank, own in enumerate(by_rank) if own == f] for f in by_rank}
    told = "; ".join(f"rank {', '.join(own)}: {fact}" for fact, own in ranks.items())
    return DynaxlaError(
        f"the processes of a mesh differ at {call} ({told}). They run one program, so they must "
        "make the same calls, with the same sizes, numbers and replicated values. Give each "
        "process's own rows to dynaxla.shard, padded to a length that all have"
    )


def _own_address() -> str:
    """That of the interface which leads to the first process. Nothing is sent."""
    first = os.environ.get("MASTER_ADDR", "localhost")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((first, 1))
        return probe.getsockname()[0]


def _from_first(store: Any, rank: int, make: Callable[[], list[Any]]) -> list[Any]:
    key = f"dynaxla/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/coordinator"
    if rank == 0:
        store.set(key, json.dumps(make()))
    return json.loads(store.get(key))


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as free:
        return free.getsockname()[1]


def _join_cpus(store: Any, rank: int, count: int) -> Hosts:
    own = _own_address()
    first, *ports = _from_first(
        store, rank, lambda: [own, *coordination.start_service(own, count, SILENCE_SECONDS)]
    )
    hosts = Hosts(coordination.connect(first, ports, rank, SILENCE_SECONDS), rank, count)
    hosts.address = own
    return hosts


@functools.cache
def joined(platform: str) -> Hosts | None:
    """None if this process is alone."""
    given: dict[str, Any] = {}
    if found := coordination.torch_store():
        if platform == HOST:
            return _join_cpus(*found)
        (store, rank, count), own = found, _own_address()
        [meeting] = _from_first(store, rank, lambda: [f"{own}:{_free_port(own)}"])
        given = {"coordinator_address": meeting, "num_processes": count, "process_id": rank}
        given |= {"coordinator_bind_address": meeting, "heartbeat_timeout_seconds": SILENCE_SECONDS}
        if platform == "cuda":
            given["local_device_ids"] = int(os.environ.get("LOCAL_RANK", 0))
    if (given or platform == "tpu") and (state := coordination.connect_through_jax(**given)):
        return Hosts(*state) if state[2] > 1 else None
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
