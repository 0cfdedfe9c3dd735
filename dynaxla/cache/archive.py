"""A cache as one file: a zip of entries, whose comment ends in the SHA-256 of all before it.

A member's name is only ever compared with a key, and never used as a path.
"""

import contextlib
import hashlib
import os
import re
import secrets
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from dynaxla.cache import entry, folder
from dynaxla.cache.entry import Damaged, Header
from dynaxla.cache.store import Store

VERSION = 1

_DIGITS = 64
_COMMENT = re.compile(rb"dynaxla-cache (\d{1,9}) ([0-9a-f]{64})\Z")
_MEMBER = re.compile(r"([0-9a-f]{64})\.dxla")
_CHUNK = 1 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)


class Refused(OSError):
    """The message names the file and what is wrong with it."""


@dataclass
class Outcome:
    moved: list[str] = field(default_factory=list)
    """Keys."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason, by key."""


def _digest(file: BinaryIO) -> bytes:
    """Of all but the digest's own place."""
    left, digest = file.seek(0, os.SEEK_END) - _DIGITS, hashlib.sha256()
    file.seek(0)
    while left > 0 and (chunk := file.read(min(left, _CHUNK))):
        digest.update(chunk)
        left -= len(chunk)
    return digest.hexdigest().encode()


def _sound_entries(store: Store, outcome: Outcome) -> Iterator[tuple[str, bytes]]:
    """The least recently used first, so that they are that again after an import."""
    for file in reversed(store.files()):
        try:
            folder.require_private(store.path(file.key), store.path(file.key).stat())
            entry.decode(data := store.path(file.key).read_bytes(), file.key)
        except FileNotFoundError:
            continue
        except (Damaged, folder.Untrusted) as damage:
            outcome.skipped[file.key] = str(damage)
        else:
            outcome.moved.append(file.key)
            yield file.key, data


def pack(store: Store, path: Path) -> Outcome:
    """The file appears whole or not at all."""
    with contextlib.suppress(FileNotFoundError):
        store.require_private()
    outcome = Outcome()
    temporary = path.with_name(f".{secrets.token_hex(6)}{folder.TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "x+b") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.comment = b"dynaxla-cache %d %s" % (VERSION, b"0" * _DIGITS)
                for key, data in _sound_entries(store, outcome):
                    archive.writestr(store.path(key).name, data)
            digest = _digest(file)
            file.seek(-_DIGITS, os.SEEK_END)
            file.write(digest)
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    return outcome


def _check_whole(file: BinaryIO) -> None:
    file.seek(max(file.seek(0, os.SEEK_END) - 2 * _DIGITS, 0))
    if not (found := _COMMENT.search(file.read())):
        raise Damaged("it is cut short or damaged, or is not from `dynaxla cache export`")
    if found[2] != _digest(file):
        raise Damaged("it is damaged: its checksum does not match")
    if int(found[1]) != VERSION:
        raise Damaged(f"it has format {int(found[1])}, and this dynaxla reads format {VERSION}")


def _key_of(member: zipfile.ZipInfo) -> str:
    if not (found := _MEMBER.fullmatch(member.orig_filename)):
        raise Damaged(f"it holds {member.orig_filename!r}, which is no cache entry")
    return found[1]


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[bytes, Header]:
    with archive.open(member) as file:
        data = file.read(member.file_size)
    try:
        return data, entry.decode(data, _key_of(member)).header
    except Damaged as damage:
        raise Damaged(f"the entry {member.filename} is damaged: {damage}") from None


def unpack(path: Path, store: Store, limit: int, objection: Callable[[Header], str]) -> Outcome:
    """Store the entries to which there is no `objection`, or none if anything is damaged."""
    outcome, accepted, room = Outcome(), [], limit
    try:
        with open(path, "rb") as file:
            _check_whole(file)
            with zipfile.ZipFile(file) as archive:
                for member in reversed(archive.infolist()):
                    key = _key_of(member)
                    if member.file_size > room:
                        outcome.skipped[key] = "it does not fit within DYNAXLA_CACHE_SIZE"
                    elif reason := objection(_read(archive, member)[1]):
                        outcome.skipped[key] = reason
                    else:
                        accepted.append((key, member))
                        room -= member.file_size
                for key, member in reversed(accepted):
                    store.save(key, _read(archive, member)[0], limit)
                    outcome.moved.append(key)
    except (Damaged, *_ZIP_ERRORS) as damage:
        raise Refused(f"nothing was imported from {path}, because {damage}") from None
    return outcome
