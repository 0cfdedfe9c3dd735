"""Read JSON that may be damaged, so that nothing after it meets endless nesting."""

import json
from typing import Any

MAX_DEPTH = 256
"""Far beyond any real file, and shallow enough to be walked within Python's recursion limit."""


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
