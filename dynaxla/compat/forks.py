"""What JAX has started in this process."""

import sys
from pathlib import Path

from dynaxla.files import system_text


def jax_backend_started() -> bool:
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def is_xla_thread(task: Path) -> bool:
    """`task` is its folder in /proc."""
    return system_text(task / "comm").startswith("tf_")
