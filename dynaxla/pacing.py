"""Keep the compiler's thread from holding the GIL against the calls that it is meant to spare.

A call that runs in ATen gives up the GIL in every op. Python would let a thread that is lowering
keep it for 5 ms each time, which makes a call of a few hundred ops last as long as the lowering.
So each long loop of a compilation calls `give_way`.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

# A turn is about as long as a small op, and the pause leaves a call four fifths of the time.
_TURN_SECONDS = 0.25e-3
_PAUSE_SECONDS = 1e-3

_calls: list[None] = []
"""One item for each call in progress; appending and popping need no lock."""


class _Turn(threading.local):
    ends = math.inf


_turn = _Turn()


@contextlib.contextmanager
def right_of_way() -> Iterator[None]:
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()


def take_turns() -> None:
    """From now on, this thread works in short turns while a call has right of way."""
    _turn.ends = 0.0


def give_way() -> None:
    if _calls and time.perf_counter() > _turn.ends:
        time.sleep(_PAUSE_SECONDS)
        _turn.ends = time.perf_counter() + _TURN_SECONDS
