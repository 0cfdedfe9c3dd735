"""The processor that this process runs on."""

import functools
import hashlib
import platform

import torch

_FIELDS = ("model name", "flags", "Features", "CPU part")


@functools.cache
def _facts() -> dict[str, str]:
    facts = {}
    try:
        with open("/proc/cpuinfo", errors="replace") as lines:
            for line in iter(lines.readline, ""):
                name, _, value = (part.strip() for part in line.partition(":"))
                if not name:
                    break
                if name in _FIELDS:
                    facts[name] = value
    except OSError:
        # macOS and Windows. Sizes of caches and counts of cores do not change the code.
        found = torch.cpu.get_capabilities()
        features = " ".join(sorted(name for name, value in found.items() if value is True))
        facts = {"model name": found.get("cpu_name") or platform.processor(), "flags": features}
    return facts


@functools.cache
def identity() -> str:
    digest = hashlib.sha256(repr(_facts()).encode()).hexdigest()[:32]
    return f"{platform.machine()} {_facts().get('model name', '')} {digest}"


@functools.cache
def has_bfloat16_products() -> bool:
    """Without such instructions, a product in bfloat16 is slower than one in float32."""
    features = f"{_facts().get('flags', '')} {_facts().get('Features', '')}".split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(features)
