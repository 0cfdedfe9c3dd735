"""Stretch the main heap of glibc's malloc, for the pool, by allocating and freeing alone."""

import ctypes
import math
import mmap
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from dynaxla.files import system_text

if sys.platform == "linux":
    import resource

# The heap grows in pieces below 32 MiB: glibc would mmap a larger block that it has no room for.
_LARGEST_PIECE = 30 << 20
# Large enough to bypass malloc's thread cache, where a freed pin would still count as in use.
_PIN_BYTES = 4096
# For alignment, and for small blocks that may be cut from a free one before XLA gets to it.
_MARGIN = 16 << 10
_SCRAP_SIZES, _CACHED_SCRAPS = range(24, 121, 16), 7
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# The value of vm.overcommit_memory under which even untouched addresses count against a limit.
_NEVER_OVERCOMMIT = "2"


class _MallInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def addresses_are_limited() -> bool:
    """Whether `ulimit -v` or `-d` is set. A pool would then take addresses that tensors need."""
    as_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    data_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    return not as_limit == data_limit == resource.RLIM_INFINITY


class Heap:
    def __init__(self, libc: ctypes.CDLL, start: int) -> None:
        libc.mallinfo2.restype = _MallInfo
        libc.malloc.restype = libc.realloc.restype = libc.sbrk.restype = ctypes.c_void_p
        libc.malloc.argtypes = libc.malloc_trim.argtypes = libc.sbrk.argtypes = [ctypes.c_size_t]
        libc.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        libc.free.argtypes = [ctypes.c_void_p]
        libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        self._libc, self._start = libc, start
        self._advised: list[tuple[int, int]] = []
        self.pin = 0
        """The address of the live block that keeps glibc from trimming what lies below."""

    def in_use(self) -> int:
        return self._libc.mallinfo2().uordblks

    def missing(self, sizes: Sequence[int]) -> int:
        """How many bytes of blocks of these sizes would be fresh memory."""
        # The heap may have grown past the pin since, and its holes serve as well.
        end = self._libc.sbrk(0) if self.pin else 0
        if not self._beyond(end, sizes):
            return 0
        self._merge_scraps()
        return self._beyond(end, sizes)

    def _beyond(self, end: int, sizes: Sequence[int]) -> int:
        """The bytes that malloc would put outside the heap. Probing touches none of their pages."""
        blocks = [(self._libc.malloc(size + _MARGIN) or 0, size) for size in sizes]
        for block, _ in blocks:
            self._libc.free(block)
        end = min(end, self._libc.sbrk(0))
        return sum(size for block, size in blocks if not self._start <= block <= end - size)

    def _merge_scraps(self) -> None:
        """Aligning a buffer leaves scraps at its ends, which part its memory from its neighbours'.

        They wait in the thread's cache, and merge only if that is full when they are freed.
        """
        sizes = [size for size in _SCRAP_SIZES for _ in range(2 * _CACHED_SCRAPS)]
        for scrap in reversed([self._libc.malloc(size) for size in sizes]):
            self._libc.free(scrap)

    def grow(self, wanted: int) -> int:
        """Add about this much free memory at the end, and pin it. Return how much was added."""
        libc, end = self._libc, self._libc.sbrk(0)
        size = wanted // math.ceil(wanted / _LARGEST_PIECE)
        pieces, has_strayed = [], False
        try:
            # The heap's holes fill first. The first piece past the new stretch becomes the pin.
            while True:
                pieces.append(piece := libc.malloc(size) or 0)
                if not self._start <= piece < libc.sbrk(0):
                    if has_strayed:
                        return 0
                    # Freeing a mapped block makes glibc take later ones of its size from the heap.
                    libc.free(pieces.pop())
                    has_strayed = True
                elif piece > end + wanted - size // 2:
                    break
            older, self.pin = self.pin, libc.realloc(pieces.pop(), _PIN_BYTES)
            pieces.append(older)
        finally:
            for piece in pieces:
                libc.free(piece)
        # Huge pages spare the TLB, and most of the faults of the first use. Under the system's
        # other settings, "always" and "never", there is nothing to ask for.
        if "[madvise]" in system_text(_HUGE_PAGES):
            first = end - end % mmap.PAGESIZE
            self._advised.append((first, libc.sbrk(0) - first))
            libc.madvise(*self._advised[-1], mmap.MADV_HUGEPAGE)
        return self.pin - end

    def trim(self) -> None:
        """Return the pages of all free blocks to the system."""
        self._libc.malloc_trim(0)

    def shrink(self) -> None:
        """Undo `grow`."""
        while self._advised:
            self._libc.madvise(*self._advised.pop(), mmap.MADV_NOHUGEPAGE)
        pin, self.pin = self.pin, 0
        self._libc.free(pin)
        self.trim()


def main_heap() -> Heap | None:
    """None unless it is glibc, 2.33 or later, that allocates, and the system overcommits."""
    if platform.libc_ver()[0] != "glibc":
        return None
    # Keeps the GIL: these calls are short, and no other thread should allocate in between.
    libc, process = ctypes.PyDLL("libc.so.6"), ctypes.CDLL(None)
    # Detect another allocator by posix_memalign: a non-PIE Python has its own stub for `malloc`.
    own, used = (ctypes.cast(c.posix_memalign, ctypes.c_void_p).value for c in (libc, process))
    mapping = re.search(r"^(\w+)-.* \[heap\]$", system_text("/proc/self/maps"), re.MULTILINE)
    is_strict = system_text("/proc/sys/vm/overcommit_memory").strip() == _NEVER_OVERCOMMIT
    if own != used or not hasattr(libc, "mallinfo2") or not mapping or is_strict:
        return None
    return Heap(libc, int(mapping[1], 16))
