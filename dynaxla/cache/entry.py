"""The file format of one stored executable.

magic | version | SHA-256 of the rest | three lengths | JSON header | zlib StableHLO | code
"""

import hashlib
import io
import json
import struct
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from dynaxla import bounded_json

VERSION = 1

_MAGIC = b"dynaxla\0"
_PREAMBLE = struct.Struct("<8sI32s")
_LENGTHS = struct.Struct("<IQQ")
_START = _PREAMBLE.size + _LENGTHS.size
_MAX_HEADER_BYTES = 2 << 20
_CHUNK = 1 << 20

Read = Callable[[int], bytes]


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


def _start(read: Read) -> tuple[bytes, tuple[int, ...], bytes]:
    """The checksum, the three lengths and the header's text."""
    if len(start := read(_START)) < _START:
        raise Damaged("it is cut short")
    magic, version, checksum = _PREAMBLE.unpack_from(start)
    if magic != _MAGIC:
        raise Damaged("it does not begin like an entry")
    if version != VERSION:
        raise Damaged(f"it has format {version}, and this dynaxla reads format {VERSION}")
    lengths = _LENGTHS.unpack_from(start, _PREAMBLE.size)
    if lengths[0] > _MAX_HEADER_BYTES:
        raise Damaged(f"its header is larger than {_MAX_HEADER_BYTES >> 20} MiB")
    return checksum, lengths, read(lengths[0])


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


def peek(read: Read) -> Header:
    """The header alone, for listings. The checksum is not tested."""
    return _header(_start(read)[2])


def check(read: Read, key: str, size: int, only_header: bool = False) -> Header:
    """Test an entry of `size` bytes, holding little of it in memory at a time."""
    checksum, lengths, text = _start(read)
    if _START + sum(lengths) != size:
        raise Damaged(f"it has {size} bytes, and should have {_START + sum(lengths)}")
    header = _header(text)
    if key_of(header.parts) != key:
        raise Damaged("it holds another key's executable")
    if not only_header:
        digest, left = hashlib.sha256(_LENGTHS.pack(*lengths) + text), sum(lengths[1:])
        while left and (chunk := read(min(left, _CHUNK))):
            digest.update(chunk)
            left -= len(chunk)
        if left or read(1) or digest.digest() != checksum:
            raise Damaged("its checksum does not match")
    return header


def decode(data: bytes, key: str) -> Entry:
    """XLA crashes or miscomputes on damaged code, so nothing is returned unchecked."""
    header = check(io.BytesIO(data).read, key, len(data))
    header_length, text_length, _ = _LENGTHS.unpack_from(data, _PREAMBLE.size)
    code_start = _START + header_length + text_length
    return Entry(header, data[_START + header_length : code_start], data[code_start:])
