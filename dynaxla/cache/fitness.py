"""Whether an entry from elsewhere could ever be used here."""

import functools

import torch

from dynaxla import devices, targets
from dynaxla.cache import keys
from dynaxla.cache.entry import Header
from dynaxla.errors import DynaxlaError

_NOUNS = {"cpu": "CPU", "device": "device"}


@functools.cache
def _machines() -> list[dict[str, str]]:
    """The parts of a key that no program can change, for each device here."""
    versions, found = {"dynaxla": keys.SOURCE, "torch": str(torch.__version__)}, []
    for name in devices.visible():
        try:
            found.append(versions | devices.native(name, 1).key_parts())
        except DynaxlaError:
            continue  # XLA has no plugin for it.
    return found


def _candidates(header: Header) -> list[dict[str, str]]:
    """Another platform's client is not started for this: a TPU would then belong to this process.

    Its entries are kept if the versions agree. Their keys see to it that only its like loads them.
    """
    platform = header.parts.get("device", "").partition(" ")[0]
    if "devices" not in header.parts or platform == targets.HOST:
        return _machines()
    return [{part: _machines()[0][part] for part in ("dynaxla", "torch", "jaxlib")}]


def objection(header: Header) -> str:
    """Why the entry is of no use here; empty if it may be."""
    differences = [
        [
            f"another {_NOUNS.get(part, f'version of {part}')} "
            f"({header.parts.get(part, 'unknown')}; here {own})"
            for part, own in machine.items()
            if header.parts.get(part) != own
        ]
        for machine in _candidates(header)
    ]
    nearest = min(differences, key=len)
    return f"it was compiled for {' and '.join(nearest)}" if nearest else ""
