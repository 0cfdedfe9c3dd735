"""Before a call that joins the processes of a mesh, they compare what each is about to run.

A call on replicated tensors joins nobody, so a process may make it alone. Its results get a digest
of how they were made, their lineage, which the next joint call on them compares.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dynaxla.devices import hosts
from dynaxla.devices.remote import memory_of
from dynaxla.ir.plan import Node, leaves
from dynaxla.runtime.resident import storage as storages
from dynaxla.runtime.resident.storage import Storage, storage_of
from dynaxla.targets import HOST


def type_text(dtype: torch.dtype, shape: Iterable[Any]) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


def node_text(node: Node) -> str:
    given = leaves([*node.args, *node.kwargs.values()])
    return f"{node.op.name} with {[x for x in given if isinstance(x, int | float | str)]}"


def number_text(number: object) -> str:
    return f"the size or number {number}"


def storage_text(storage: Storage) -> str:
    return f"{type_text(*storage.held[:2])} with the values #{storage.lineage}"


def checksum(tensor: torch.Tensor) -> str:
    dense = tensor.detach().to(HOST).resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))
    return f"{zlib.crc32(memory_of(flat.view(torch.uint8)).data):08x}"


def values_text(tensor: torch.Tensor) -> str:
    """For a tensor of the host."""
    return f"{type_text(tensor.dtype, tensor.shape)} with the values #{checksum(tensor)}"


def note_upload(target: torch.Tensor, source: torch.Tensor) -> None:
    """Parts are not compared: each process loads a checkpoint's in an order of its own."""
    if (storage := storage_of(target)).owner.hosts:
        storage.lineage = "" if storages.whole_order(target) is None else checksum(source)


def before_call(
    others: hosts.Hosts, facts: Sequence[str], is_split: bool, seeds: list[int]
) -> tuple[str, list[int]]:
    """The lineage of its results, and the first process's seeds, which keep replicas equal."""
    if is_split or seeds:
        return "", others.agree(facts, seeds)[0]
    return hosts.digest(facts), seeds
