"""Keep the compiler's thread from holding the GIL against the calls that it is meant to spare.

A call that runs in ATen gives up the GIL in every op. Python would let a thread that is lowering
keep it for 5 ms each time, which makes a call of a few hundred ops last as long as the lowering.
"""

import contextlib
import sys
import time
from collections.abc import Iterator

# A turn is about as long as a small op, and the pause leaves a call four fifths of the time.
_TURN_SECONDS = 0.25e-3
_PAUSE_SECONDS = 1e-3

_calls: list[None] = []
"""One item for each call in progress; appending and popping need no lock."""


@contextlib.contextmanager
def right_of_way() -> Iterator[None]:
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()


@contextlib.contextmanager
def giving_way() -> Iterator[None]:
    """Within this, the thread's Python code runs in short turns while a call has right of way."""
    turn_ends = 0.0

    def on_function_call(*_: object) -> None:
        nonlocal turn_ends
        if _calls and time.perf_counter() > turn_ends:
            time.sleep(_PAUSE_SECONDS)
            turn_ends = time.perf_counter() + _TURN_SECONDS

    if sys.gettrace() is not None:  # A debugger's, or a coverage tool's.
        yield
        return
    sys.settrace(on_function_call)
    try:
        yield
    finally:
        sys.settrace(None)
