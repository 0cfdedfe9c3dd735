"""Read JSON that may be damaged, within limits on its size and its nesting."""

import json
import os
from pathlib import Path
from typing import Any

MAX_DEPTH = 256
"""Far beyond any real file, and shallow enough to be walked within Python's recursion limit."""
MAX_VALUES = 16_000_000
_START_BYTES = 1 << 20


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"is nested more than {MAX_DEPTH} levels deep")


def check_depth(document: Any) -> None:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise TooDeep


def loads(data: bytes) -> Any:
    """Raises a ValueError whose message is a predicate, such as "is not JSON"."""
    # msgspec's parser would refuse the lone surrogates that stand for bytes in a file's name.
    try:
        document = json.loads(data)
    except RecursionError:
        raise TooDeep from None
    except ValueError as error:
        raise ValueError(f"is not JSON ({error})") from None
    check_depth(document)
    return document


def read(path: Path, format_name: str, max_mib: int) -> Any:
    """As `loads`. A large file is read on only if its start mentions `format_name`."""
    with open(path, "rb") as file:
        data, limit = file.read(_START_BYTES), max_mib << 20
        if len(data) == _START_BYTES:
            # In UTF-16, as PowerShell saves it, every other byte is zero.
            if format_name.encode() not in data.replace(b"\0", b""):
                raise ValueError(f"does not begin as a {format_name} does")
            is_too_large = os.fstat(file.fileno()).st_size > limit  # A pipe has no size.
            if is_too_large or len(data := data + file.read(limit)) > limit:
                raise ValueError(f"is larger than the limit of {max_mib} MiB")
    # A value takes 3 bytes in a file, and 70 once it is parsed.
    if sum(map(data.count, b"[{,")) > MAX_VALUES:
        raise ValueError(f"holds more than the limit of {MAX_VALUES:,} values")
    return loads(data)
