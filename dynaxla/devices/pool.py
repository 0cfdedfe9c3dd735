"""A pool for XLA's large buffers: free memory that the C library's heap keeps between calls.

glibc maps each large block anew and returns the top of its heap to the system, so every call would
fault in its results and temporaries page by page. But a block is only mapped if no free one fits,
and the heap is only trimmed above its last live block. So the pool is a stretch of the heap that
we have allocated and freed, below one small block that we keep. No setting is changed, and what
is in use stays malloc's business: a result that someone holds cannot be overwritten.

Unlike donation, this also serves XLA's arena of temporaries, and buffers of changing size. It
does nothing under another allocator, or outside the main thread, whose heap alone can hold it.
"""

import ctypes
import mmap
import os
import platform
import threading
import time
from collections.abc import Sequence

from dynaxla.options import pool_size_limit

SMALLEST_BUFFER = 128 << 10
"""glibc serves smaller blocks from its heap in any case."""
# A call with less takes under a tenth of a millisecond to fault in.
_SMALLEST_CALL = 512 << 10
# The pool is allocated in pieces that glibc does not map: the first if it can, else the second.
_LARGE_PIECE, _PIECE = 30 << 20, SMALLEST_BUFFER - 4096
# For alignment, and for small blocks that may be cut from a free one before XLA gets to it.
_MARGIN = 16 << 10
_SCRAP_SIZES, _CACHED_SCRAPS = range(24, 121, 16), 7
# A training step holds the buffers of forward, backward and the optimizer at once.
_CALLS_HELD = 4
# The pool may span this many times its limit in addresses, with no memory behind the rest.
_ADDRESS_SPACE = 3
# An attempt to grow walks glibc's whole heap, so after one that failed there is a pause.
_PAUSE_SECONDS = 1.0
_IDLE_SECONDS = 10.0
_PATIENCE_WHEN_BUSY = 12
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25


class _HeapFacts(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    # Keeps the GIL: these calls are short, and no other thread should allocate in between.
    libc = ctypes.PyDLL(None)
    if not hasattr(libc, "mallinfo2"):
        return None
    libc.mallinfo2.restype = _HeapFacts
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.malloc.argtypes = libc.malloc_trim.argtypes = libc.sbrk.argtypes = [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


class _Pool:
    def __init__(self, libc: ctypes.CDLL) -> None:
        self.libc = libc
        self.lock = threading.Lock()
        self.is_watched = False
        self.pin = 0
        """The live block above the pool."""
        self.size = self.trimmed = self.largest_call = self.in_use_before = 0
        self.last_used = self.paused_until = self.cpu_seconds = 0.0
        self.has_new_work = False
        """An executable has had its first run since `in_use_before` was taken."""

    def reserve(self, buffers: Sequence[int]) -> None:
        total = sum(buffers)
        is_main = threading.current_thread() is threading.main_thread()
        if total < _SMALLEST_CALL or not is_main or not self.lock.acquire(blocking=False):
            return
        try:
            self.last_used, self.largest_call = time.monotonic(), max(self.largest_call, total)
            if self.last_used < self.paused_until:
                return
            # The heap may have grown past the pool since, and its holes serve as well.
            end = self.libc.sbrk(0) if self.pin else 0
            if self._missing(buffers, end) and (missing := self._missing_once_merged(buffers, end)):
                pin = self.pin
                self._grow_within_limits(buffers, missing)
                if self.pin == pin:
                    self.paused_until = time.monotonic() + _PAUSE_SECONDS
        finally:
            self.lock.release()

    def _missing(self, buffers: Sequence[int], end: int) -> int:
        """Ask malloc where it would put them. That touches none of their pages."""
        blocks = [(self.libc.malloc(size + _MARGIN), size) for size in buffers]
        for block, _ in blocks:
            self.libc.free(block)
        end = min(end, self.libc.sbrk(0))
        return sum(size for block, size in blocks if not block or block + size > end)

    def _missing_once_merged(self, buffers: Sequence[int], end: int) -> int:
        """Aligning a buffer leaves scraps at its ends, which part its memory from its neighbours'.

        They wait in the thread's cache, and merge only if that is full when they are freed.
        """
        scraps = [
            self.libc.malloc(size) for size in _SCRAP_SIZES for _ in range(2 * _CACHED_SCRAPS)
        ]
        for scrap in reversed(scraps):
            self.libc.free(scrap)
        return self._missing(buffers, end)

    def _grow_within_limits(self, buffers: Sequence[int], missing: int) -> None:
        """Beyond them, glibc maps the buffers as usual."""
        limit = min(_CALLS_HELD * self.largest_call, pool_size_limit())
        in_use = self.libc.mallinfo2().uordblks
        if self.has_new_work or not self.pin:
            # Models and compiled code have come since, and may have taken the pool's place.
            self.size = max(self.size - max(in_use - self.in_use_before, 0), self.trimmed)
            self.in_use_before, self.has_new_work = in_use, False
        is_held_by_results = in_use - self.in_use_before + missing > limit
        if is_held_by_results or self.size + missing > _ADDRESS_SPACE * limit:
            return
        if self.size - self.trimmed + missing > limit:
            # What is free is in pieces too small to serve.
            self.libc.malloc_trim(0)
            self.trimmed = self.size
        self._grow(buffers, missing)

    def _grow(self, buffers: Sequence[int], missing: int) -> None:
        libc, top = self.libc, self.libc.sbrk(0)
        pieces, wanted = [], max(missing, *buffers) * 9 // 8 + _HUGE_PAGE
        # Freeing a mapped block makes glibc take later ones of that size from its heap.
        libc.free(libc.malloc(_LARGE_PIECE))
        # The heap's holes fill first. A piece beyond its end is mapped, or in another heap.
        largest = _LARGE_PIECE
        while (rest := top + wanted - libc.sbrk(0)) > 0:
            pieces.append(libc.malloc(min(max(rest, _PIECE), largest)))
            if not pieces[-1] or pieces[-1] > libc.sbrk(0):
                libc.free(pieces.pop())
                if largest == _PIECE:
                    break
                largest = _PIECE
        else:
            while (pin := libc.malloc(_PIECE)) and pin < max(pieces, default=0):
                pieces.append(pin)
            if top < pin < libc.sbrk(0):
                self._pin(pin, top, pieces)
            else:
                pieces.append(pin)
        for piece in pieces:
            libc.free(piece)

    def _pin(self, block: int, start: int, pieces: list[int]) -> None:
        if not self.is_watched:
            self.is_watched = True
            threading.Thread(
                target=self._shrink_when_idle, name="dynaxla-pool", daemon=True
            ).start()
        self.libc.free(self.pin)
        self.pin, self.size = block, self.size + block - start
        # Huge pages spare the TLB, and most of the faults of the first use.
        start -= start % mmap.PAGESIZE
        self.libc.madvise(start, block - start, mmap.MADV_HUGEPAGE)
        # Where malloc has written a piece's header there are small pages already.
        for page in {piece - piece % _HUGE_PAGE for piece in pieces if piece > start + _HUGE_PAGE}:
            self.libc.madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)

    def _stays_watched(self) -> bool:
        with self.lock:
            self.is_watched = bool(self.pin)
            return self.is_watched

    def _shrink_when_idle(self) -> None:
        while self._stays_watched():
            time.sleep(_IDLE_SECONDS / 2)
            # A process that computes is not idle, however long its calls or its other work take.
            used, self.cpu_seconds = time.process_time() - self.cpu_seconds, time.process_time()
            patience = _IDLE_SECONDS * (_PATIENCE_WHEN_BUSY if used > _IDLE_SECONDS / 4 else 1)
            if time.monotonic() - self.last_used > patience:
                self.release()

    def release(self) -> bool:
        with self.lock:
            was_held = bool(self.pin)
            self.libc.free(self.pin)
            self.pin = self.size = self.trimmed = self.largest_call = 0
            self.paused_until = 0.0
            self.libc.malloc_trim(0)
        return was_held


_libc = _glibc()
_pool = _libc and _Pool(_libc)


def _renew() -> None:
    """A forked child has neither the thread that shrinks the pool nor a use for it."""
    global _pool
    _pool = _libc and _Pool(_libc)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)


def reserve(buffers: Sequence[int]) -> None:
    """See that buffers of these sizes can be allocated without fresh memory."""
    if _pool:
        _pool.reserve(buffers)


def note_new_executable() -> None:
    if _pool:
        _pool.has_new_work, _pool.paused_until = True, 0.0


def release() -> bool:
    """Whether there was a pool."""
    return _pool is not None and _pool.release()
