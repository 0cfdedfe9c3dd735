"""A cache as one file: a zip of entries, whose comment ends in the SHA-256 of all before it.

`zipfile` writes it but does not read it, because it loads the whole directory, however large,
before the first member can be checked. A member's name is never used as a path.
"""

import hashlib
import os
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from dynaxla import files
from dynaxla.cache import entry
from dynaxla.cache.entry import Damaged, Header
from dynaxla.cache.store import Store

VERSION = 1

_DIGITS = 64
_COMMENT = re.compile(rb"dynaxla-cache (\d{1,9}) ([0-9a-f]{64})\Z")
_NAME = re.compile(rb"([0-9a-f]{64})\.dxla")
_CHUNK = 1 << 16

# Zip's two records of a member: one before its data, and one in the directory at the end. Both
# give the flags, the method, the packed size, the size, and the lengths of what follows.
_LOCAL, _LOCAL_MAGIC = struct.Struct("<2xHH8xIIHH"), b"PK\3\4"
_LISTED, _LISTED_MAGIC = struct.Struct("<4xHH8xIIHHH12x"), b"PK\1\2"
_ZIP64_SIZES, _SEE_ZIP64 = struct.Struct("<4xQQ"), 0xFFFFFFFF
_ENCRYPTED, _UTF8_NAME = 1, 0x800


class Refused(OSError):
    """The message names the file and what is wrong with it."""


@dataclass
class Outcome:
    moved: list[str] = field(default_factory=list)
    """Keys."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason, by key."""


def _digest(file: IO[bytes]) -> bytes:
    """The SHA-256 of the file, without the last bytes, where that digest is stored."""
    left, digest = file.seek(0, os.SEEK_END) - _DIGITS, hashlib.sha256()
    file.seek(0)
    while left > 0 and (chunk := file.read(min(left, _CHUNK))):
        digest.update(chunk)
        left -= len(chunk)
    return digest.hexdigest().encode()


def _write(store: Store, file: IO[bytes]) -> Outcome:
    outcome = Outcome()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = b"dynaxla-cache %d %s" % (VERSION, b"0" * _DIGITS)
        # The least recently used first, so that they are that again after an import.
        for key, _, _ in reversed(store.files()):
            try:
                data = entry.encode(store.read(key))
            except FileNotFoundError:
                continue
            except Damaged as damage:
                outcome.skipped[key] = str(damage)
            else:
                archive.writestr(store.path(key).name, data)
                outcome.moved.append(key)
    digest = _digest(file)
    file.seek(-_DIGITS, os.SEEK_END)
    file.write(digest)
    return outcome


def _comment(file: IO[bytes]) -> re.Match[bytes] | None:
    file.seek(max(file.seek(0, os.SEEK_END) - 2 * _DIGITS, 0))
    return _COMMENT.search(file.read(2 * _DIGITS))


def _is_replaceable(path: Path) -> bool:
    """Nothing, an empty file, or an archive, even one that is cut short."""
    if not path.is_file():
        return not path.exists()
    with open(path, "rb") as file:
        start = file.read(256)
        begins_as_one = start.startswith(_LOCAL_MAGIC) and _NAME.match(start, 4 + _LOCAL.size)
        return bool(not start or begins_as_one or _comment(file))


def pack(store: Store, path: Path) -> Outcome:
    """The file appears whole or not at all, and only its owner can read it."""
    if not _is_replaceable(path):
        raise Refused(f"{path} is not a cache archive, so it was not replaced; name another file")
    if not store.files():
        raise Refused(f"{path} was not written, because there is no cache entry in {store.root}")
    store.require_private()
    place = Path(os.path.realpath(path))
    try:
        # The slow part goes to a file without a name, which the system removes if we are killed.
        with tempfile.TemporaryFile(dir=place.parent) as unnamed:
            if not (outcome := _write(store, unnamed)).moved:
                raise OSError(f"every entry in {store.root} is damaged")
            unnamed.seek(0)
            with files.replacing(place) as new, files.create_private(new) as file:
                shutil.copyfileobj(unnamed, file)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None
    return outcome


class _Member(NamedTuple):
    key: str
    start: int
    packed_size: int
    size: int


class _Inflated:
    """A member's bytes. No more is inflated than is asked for."""

    def __init__(self, file: IO[bytes], member: _Member) -> None:
        self.file, self.left = file, member.packed_size
        self.inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        file.seek(member.start)

    def read(self, count: int) -> bytes:
        parts = []
        while count and not self.inflater.eof:
            if not (packed := self.inflater.unconsumed_tail):
                packed = self.file.read(min(self.left, _CHUNK))
                self.left -= len(packed)
            try:
                parts.append(self.inflater.decompress(packed, count))
            except zlib.error as error:
                raise Damaged(f"it cannot be inflated ({error})") from None
            if not packed and not parts[-1]:
                break
            count -= len(parts[-1])
        return b"".join(parts)


def _key_of(name: bytes, flags: int, method: int) -> str:
    if not (found := _NAME.fullmatch(name)):
        raise Damaged(f"it holds {name[:100].decode(errors='replace')!r}, which is no cache entry")
    if flags & _ENCRYPTED:
        raise Damaged(f"{name.decode()} is encrypted")
    if flags & ~_UTF8_NAME or method != zipfile.ZIP_DEFLATED:
        raise Damaged(
            f"{name.decode()} has compression method {method} and flags {flags}, "
            "but `dynaxla cache export` uses plain deflate"
        )
    return found[1].decode()


def _members(file: IO[bytes]) -> Iterator[_Member]:
    """Yield each one as it is met, and then check that the directory lists exactly those."""
    found: dict[str, _Member] = {}
    file.seek(0)
    while (magic := file.read(4)) == _LOCAL_MAGIC:
        flags, method, packed, size, name, extra = _LOCAL.unpack(file.read(_LOCAL.size))
        key, more = _key_of(file.read(name), flags, method), file.read(extra)
        if size == _SEE_ZIP64:
            size, packed = _ZIP64_SIZES.unpack_from(more)
        if key in found:
            raise Damaged(f"it holds the entry {key} twice")
        found[key] = member = _Member(key, file.tell(), packed, size)
        yield member
        file.seek(min(member.start + packed, file.seek(0, os.SEEK_END)))
    for member in found.values():
        if magic != _LISTED_MAGIC:
            raise Damaged(f"its directory lacks the entry {member.key}")
        flags, method, packed, size, name, *rest = _LISTED.unpack(file.read(_LISTED.size))
        agrees = (packed, size) in ((member.packed_size, member.size), (_SEE_ZIP64, _SEE_ZIP64))
        if _key_of(file.read(name), flags, method) != member.key or not agrees:
            raise Damaged(f"its directory misstates the entry {member.key}")
        file.seek(sum(rest), os.SEEK_CUR)
        magic = file.read(4)
    if magic not in (b"PK\5\6", b"PK\6\6"):
        raise Damaged("it holds more than its entries and their directory")


def _checked_members(file: IO[bytes], limit: int) -> list[_Member]:
    """Of an entry that is too large to be imported, only the header is checked."""
    if not (comment := _comment(file)):
        raise Damaged("it is cut short or damaged, or is not from `dynaxla cache export`")
    if int(comment[1]) != VERSION:
        raise Damaged(f"it has format {int(comment[1])}, and this dynaxla reads format {VERSION}")
    members = []
    for member in _members(file):
        try:
            read = _Inflated(file, member).read
            entry.check(read, member.key, member.size, only_header=member.size > limit)
        except Damaged as damage:
            raise Damaged(f"the entry {member.key} is damaged: {damage}") from None
        members.append(member)
    if comment[2] != _digest(file):
        raise Damaged("it is damaged: its checksum does not match")
    return members


def unpack(path: Path, store: Store, limit: int, objection: Callable[[Header], str]) -> Outcome:
    """Store the entries to which there is no `objection`, or none if anything is damaged."""
    outcome, accepted, room = Outcome(), [], limit
    try:
        if not path.is_file():
            raise Damaged("it is not a plain file" if path.exists() else "there is no such file")
        with open(path, "rb") as file:
            for member in reversed(_checked_members(file, limit)):
                if member.size > room:
                    outcome.skipped[member.key] = "it does not fit within DYNAXLA_CACHE_SIZE"
                elif reason := objection(entry.peek(_Inflated(file, member).read)):
                    outcome.skipped[member.key] = reason
                else:
                    accepted.append(member)
                    room -= member.size
            for member in reversed(accepted):
                store.save(member.key, _Inflated(file, member).read(member.size), limit)
                outcome.moved.append(member.key)
    except (Damaged, struct.error) as error:
        cause = error if isinstance(error, Damaged) else "one of its zip records is cut short"
        raise Refused(f"nothing was imported from {path}, because {cause}") from None
    return outcome
