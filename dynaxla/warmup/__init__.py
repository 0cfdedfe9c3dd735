"""`dynaxla.warmup`: the calls that compile all that a range of sizes needs.

`import dynaxla` loads this module, so it imports torch only once it is called.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WarmUp:
    """What `warmup` did."""

    calls: int
    graphs: int
    xla_compiles: int
    disk_hits: int
    seconds: float


def warmup(call: Callable[..., Any], /, **ranges: tuple[int, int]) -> WarmUp:
    """Compile all that ``call(**sizes)`` needs for any sizes in `ranges`, ends included::

        warmup(lambda batch, n: fast(torch.ones(batch, n)), batch=(1, 8), n=(1, 512))

    `call` is really called, a few times for each graph and once for each bucket, in this thread.
    It must call as the real callers will: with their dtypes, and their ``no_grad``.
    """
    from dynaxla.compat.versions import naming_missing_hooks

    with naming_missing_hooks():
        from dynaxla.warmup import campaign

    return campaign.run(call, ranges)
