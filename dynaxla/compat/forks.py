"""What JAX has started in this process."""

import sys
from pathlib import Path


def jax_backend_started() -> bool:
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def is_xla_thread(task: Path) -> bool:
    """`task` is its folder in /proc."""
    try:
        return (task / "comm").read_bytes().startswith(b"tf_")
    except OSError:
        return False
