"""The file format of one stored executable.

magic | version | SHA-256 of the rest | three lengths | JSON header | zlib StableHLO | code
"""

import hashlib
import json
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO

import msgspec

from dynaxla import bounded_json

VERSION = 1

_MAGIC = b"dynaxla\0"
_PREAMBLE = struct.Struct("<8sI32s")
_LENGTHS = struct.Struct("<IQQ")
_START = _PREAMBLE.size + _LENGTHS.size
_MAX_HEADER_BYTES = 1 << 26


class Damaged(Exception):
    """The message says what is wrong with the file."""


@dataclass(frozen=True)
class Header:
    name: str
    """The segment that was first compiled to this entry."""
    shapes: str
    parts: dict[str, str]
    """The key, by name."""
    checks: list[list[str]]
    created: float
    compile_seconds: float


@dataclass(frozen=True)
class Entry:
    header: Header
    packed_stablehlo: bytes
    code: bytes

    @staticmethod
    def of(header: Header, stablehlo: str, code: bytes) -> "Entry":
        return Entry(header, zlib.compress(stablehlo.encode(), 1), code)

    @property
    def stablehlo(self) -> str:
        return zlib.decompress(self.packed_stablehlo).decode()


def key_of(parts: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps([VERSION, sorted(parts.items())]).encode()).hexdigest()


def encode(entry: Entry) -> bytes:
    sections = json.dumps(vars(entry.header)).encode(), entry.packed_stablehlo, entry.code
    body = b"".join([_LENGTHS.pack(*map(len, sections)), *sections])
    return _PREAMBLE.pack(_MAGIC, VERSION, hashlib.sha256(body).digest()) + body


def _checksum(data: bytes) -> bytes:
    if len(data) < _START:
        raise Damaged("it is cut short")
    magic, version, checksum = _PREAMBLE.unpack_from(data)
    if magic != _MAGIC:
        raise Damaged("it does not begin like an entry")
    if version != VERSION:
        raise Damaged(f"it has format {version}, and this dynaxla reads format {VERSION}")
    return checksum


def _header(text: bytes) -> Header:
    try:
        header = msgspec.convert(bounded_json.loads(text), Header)
        if 0 <= header.created < 1e11:
            return header
    except bounded_json.TooDeep as problem:
        raise Damaged(f"its header {problem}") from None
    except (msgspec.ValidationError, ValueError):
        pass
    raise Damaged("its header is unreadable")


def decode(data: bytes, key: str) -> Entry:
    """XLA crashes or miscomputes on damaged code, so nothing is returned unchecked."""
    if _checksum(data) != hashlib.sha256(memoryview(data)[_PREAMBLE.size :]).digest():
        raise Damaged("its checksum does not match")
    header_length, text_length, _ = _LENGTHS.unpack_from(data, _PREAMBLE.size)
    text_start = _START + header_length
    header = _header(data[_START:text_start])
    if key_of(header.parts) != key:
        raise Damaged("it holds another key's executable")
    code_start = text_start + text_length
    return Entry(header, data[text_start:code_start], data[code_start:])


def peek(file: BinaryIO) -> Header:
    """The header alone, for listings. The checksum is not tested."""
    start = file.read(_START)
    _checksum(start)
    length = _LENGTHS.unpack_from(start, _PREAMBLE.size)[0]
    return _header(file.read(min(length, _MAX_HEADER_BYTES)))
