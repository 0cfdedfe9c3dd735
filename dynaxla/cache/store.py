"""A folder of entries, one file each, that many processes may use at once without locks.

A file's modification time is its last use. Only files named like ours are ever deleted, because
the folder may be any that the user names.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from dynaxla.cache import entry
from dynaxla.cache.entry import Damaged, Entry, Header
from dynaxla.files import TEMPORARY_SUFFIX, Untrusted, require_private, write_atomically

_SUFFIX = ".dxla"
_ENTRY = re.compile(r"[0-9a-f]{64}" + re.escape(_SUFFIX))
_TEMPORARY = re.compile(r"[\w-]+\.[0-9a-f]{12}" + re.escape(TEMPORARY_SUFFIX))
_ABANDONED_SECONDS = 3600
# Other processes write too, so our own tally of the folder's size goes stale.
_WRITES_BETWEEN_SCANS = 32


class File(NamedTuple):
    key: str
    size: int
    last_used: float


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._tally = 0
        self._writes_until_scan = 0

    def path(self, key: str) -> Path:
        return self.root / f"{key}{_SUFFIX}"

    def require_private(self) -> None:
        require_private(self.root, self.root.stat())

    @contextlib.contextmanager
    def _open(self, key: str) -> Iterator[tuple[IO[bytes], int]]:
        """The file and its size."""
        with open(self.path(key), "rb") as file:
            try:
                require_private(self.path(key), status := os.fstat(file.fileno()))
            except Untrusted as exposed:
                raise Damaged(str(exposed)) from None
            yield file, status.st_size

    def check(self, key: str) -> None:
        with self._open(key) as (file, size):
            entry.check(file.read, key, size)

    def read(self, key: str) -> Entry:
        """This does not count as a use."""
        with self._open(key) as (file, size):
            entry.check(file.read, key, size, only_header=True)
            file.seek(0)
            return entry.decode(file.read(size), key)

    def load(self, key: str) -> Entry | None:
        """The entry, fit to be run. Raises `Damaged`, `Untrusted` or another OSError."""
        try:
            self.require_private()
            found = self.read(key)
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path(key))
        return found

    def peek(self, key: str) -> Header | None:
        try:
            with open(f"{self.root}{os.sep}{key}{_SUFFIX}", "rb", buffering=0) as file:
                return entry.peek(file.read)
        except (OSError, Damaged):
            return None

    def save(self, key: str, data: bytes, limit: int) -> None:
        """Store an encoded entry, and keep the folder within `limit` bytes."""
        if len(data) > limit:
            return
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.require_private()
        write_atomically(self.path(key), data)
        self._tally += len(data)
        self._writes_until_scan -= 1
        if self._tally > limit or self._writes_until_scan < 0:
            self.prune(limit)

    def _scan(self, pattern: re.Pattern[str]) -> list[tuple[str, os.stat_result]]:
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.root) as children:
            for child in children:
                if pattern.fullmatch(child.name) and child.is_file(follow_symlinks=False):
                    try:
                        found.append((child.name, child.stat(follow_symlinks=False)))
                    except FileNotFoundError:
                        continue
        return found

    def files(self) -> list[File]:
        """Most recently used first."""
        files = [File(name[:64], s.st_size, s.st_mtime) for name, s in self._scan(_ENTRY)]
        return sorted(files, key=lambda file: -file.last_used)

    def remove(self, files: Iterable[File]) -> None:
        for file in files:
            self.path(file.key).unlink(missing_ok=True)

    def _remove_temporaries(self, written_before: float) -> None:
        for name, status in self._scan(_TEMPORARY):
            if status.st_mtime <= written_before:
                (self.root / name).unlink(missing_ok=True)

    def prune(self, limit: int, unused_for: float = float("inf")) -> list[File]:
        """Remove the least recently used entries, and return them."""
        now, files, removed = time.time(), self.files(), []
        total = sum(file.size for file in files)
        while files and (total > limit or now - files[-1].last_used > unused_for):
            removed.append(files.pop())
            total -= removed[-1].size
        self.remove(removed)
        self._remove_temporaries(now - _ABANDONED_SECONDS)
        self._tally, self._writes_until_scan = total, _WRITES_BETWEEN_SCANS
        return removed

    def clear(self) -> list[File]:
        files = self.files()
        self.remove(files)
        self._remove_temporaries(float("inf"))
        return files
