"""Run PyTorch programs on XLA: ``torch.compile(model, backend="dynaxla")``.

Only the names in ``__all__`` are public; every submodule is private. This module must not
import torch, because ``TORCH_LOGS=+dynaxla`` imports it during ``import torch``.
"""

import importlib
from typing import Any

from dynaxla.errors import (
    CompilationError,
    DynaxlaError,
    DynaxlaWarning,
    FallbackError,
    OptionError,
    VerificationError,
)
from dynaxla.events import reset_stats, stats

# Python binds a subpackage's name when it first loads it. Loading it here, before the function
# takes that name, means that no later import can take the name back.
from dynaxla.warmup import warmup

__version__ = "0.3.0.dev0"

__all__ = [
    "CompilationError",
    "DynaxlaError",
    "DynaxlaWarning",
    "FallbackError",
    "OptionError",
    "VerificationError",
    "device",
    "empty_cache",
    "explain",
    "export",
    "from_jax",
    "load",
    "optimize",
    "preview",
    "profile",
    "register_lowering",
    "reset_stats",
    "shard",
    "stats",
    "to_jax",
    "wait",
    "warmup",
]

_NEED_TORCH = {
    "device": "dynaxla.torch_device.registration",
    "empty_cache": "dynaxla.devices",
    "explain": "dynaxla.diagnostics.explain",
    "export": "dynaxla.bundles.exporting",
    "from_jax": "dynaxla.interop.jax_in_torch",
    "load": "dynaxla.bundles.bundle",
    "optimize": "dynaxla.optimizing.modules",
    "preview": "dynaxla.diagnostics.preview",
    "profile": "dynaxla.diagnostics.profile",
    "register_lowering": "dynaxla.interop.user_rules",
    "shard": "dynaxla.torch_device.sharding",
    "to_jax": "dynaxla.interop.torch_in_jax",
    "wait": "dynaxla.compiler.background",
}


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        from dynaxla.compat.versions import naming_missing_hooks

        with naming_missing_hooks():
            importlib.import_module("dynaxla.compat.quiet_jax")
            return getattr(importlib.import_module(_NEED_TORCH[name]), name)
    raise AttributeError(f"module 'dynaxla' has no attribute {name!r}")
