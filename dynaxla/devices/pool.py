"""A pool for XLA's large buffers: free memory that glibc's heap keeps between calls.

glibc maps each large block anew and returns the top of its heap to the system, so every call would
fault in its results and temporaries page by page. But a block is only mapped if no free one fits,
and the heap is only trimmed above its last live block. So the pool is a stretch of the heap that
we have allocated and freed, below one small block that we keep, the pin. What is in use stays
malloc's business: a result that someone holds cannot be overwritten.

Unlike donation, this also serves XLA's arena of temporaries, and buffers of changing size. There is
no pool under another allocator or a limit on addresses, and it serves the main thread alone: glibc
gives other threads other heaps.
"""

import threading
import time
from collections.abc import Sequence

from dynaxla import locks
from dynaxla.compat import xla
from dynaxla.devices import glibc
from dynaxla.options import pool_size_limit

SMALLEST_BUFFER = 128 << 10
"""glibc serves smaller blocks from its heap in any case."""
# A call with less takes under a tenth of a millisecond to fault in.
_SMALLEST_CALL = 512 << 10
_SPARE_BYTES = 2 << 20
# A training step holds the buffers of forward, backward and the optimizer at once.
_CALLS_HELD = 4
# The pool may span this many times its limit in addresses, with no memory behind the rest.
_ADDRESS_SPACE = 3
# An attempt to grow walks glibc's whole heap, so after one that failed there is a pause.
_PAUSE_SECONDS = 1.0
_IDLE_SECONDS = 10.0
_PATIENCE_WHEN_BUSY = 12


class _Pool:
    """Decides when the heap grows, and when it is given back."""

    def __init__(self, heap: glibc.Heap) -> None:
        self.heap = heap
        self.lock = locks.new()
        self.is_watched = False
        self.size = self.trimmed = self.largest_call = self.in_use_before = 0
        self.last_used = self.paused_until = 0.0
        self.has_new_work = False
        """An executable has had its first run since `in_use_before` was taken."""

    def reserve(self, buffers: Sequence[int]) -> None:
        if glibc.addresses_are_limited():
            if self.heap.pin:
                self.release()
            return
        with self.lock:
            self.last_used = time.monotonic()
            self.largest_call = max(self.largest_call, sum(buffers))
            if self.last_used < self.paused_until or not (missing := self.heap.missing(buffers)):
                return
            if not self._grow(max(missing, *buffers), missing):
                self.paused_until = time.monotonic() + _PAUSE_SECONDS
            elif not self.is_watched:
                self.is_watched = True
                threading.Thread(target=self._watch, name="dynaxla pool", daemon=True).start()

    def _grow(self, wanted: int, missing: int) -> bool:
        """Grow the pool, unless that would pass its limit: glibc then maps buffers as usual."""
        limit = min(_CALLS_HELD * self.largest_call, pool_size_limit())
        in_use = self.heap.in_use()
        if self.has_new_work or not self.heap.pin:
            # Models and code loaded since the last growth may have used up the pool's memory.
            self.size = max(self.size - max(in_use - self.in_use_before, 0), self.trimmed)
            self.in_use_before, self.has_new_work = in_use, False
        is_held_by_results = in_use - self.in_use_before + missing > limit
        if is_held_by_results or self.size + missing > _ADDRESS_SPACE * limit:
            return False
        if self.size - self.trimmed + missing > limit:
            # The pool is full, but too fragmented to serve: return its pages, and grow anew.
            self.heap.trim()
            self.trimmed = self.size
        added = self.heap.grow(wanted * 9 // 8 + _SPARE_BYTES)
        self.size += added
        return added > 0

    def _watch(self) -> None:
        while True:
            cpu_seconds = time.process_time()
            time.sleep(_IDLE_SECONDS / 2)
            # A process that computes is not idle, however long its calls or its other work take.
            is_busy = time.process_time() - cpu_seconds > _IDLE_SECONDS / 4
            patience = _IDLE_SECONDS * (_PATIENCE_WHEN_BUSY if is_busy else 1)
            is_unused = time.monotonic() - self.last_used > patience
            if self.heap.pin and (is_unused or glibc.addresses_are_limited()):
                self.release()
            with self.lock:
                if not self.heap.pin:
                    self.is_watched = False
                    return

    def release(self) -> bool:
        with self.lock:
            was_held = bool(self.heap.pin)
            self.heap.shrink()
            self.size = self.trimmed = self.largest_call = 0
            self.paused_until = 0.0
        return was_held


_pool = _Pool(heap) if (heap := glibc.main_heap()) else None


def reserve(buffers: Sequence[int]) -> None:
    """See that buffers of these sizes can be allocated without fresh memory."""
    is_main = threading.current_thread() is threading.main_thread()
    if _pool and is_main and sum(buffers) >= _SMALLEST_CALL:
        _pool.reserve(buffers)


def note_new_executable() -> None:
    if _pool:
        _pool.has_new_work, _pool.paused_until = True, 0.0


def release() -> bool:
    """Give back the pool, and the results that were dropped. Return whether there was a pool."""
    xla.collect_garbage()
    return _pool is not None and _pool.release()
