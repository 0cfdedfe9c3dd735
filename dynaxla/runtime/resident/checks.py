"""The host runs ahead of the device, so it learns of a failed check later.

It looks before it takes a value, and before anything is written in place. A failure so never
reaches the weights or an optimizer's state. When it looks does not depend on timing, so that the
processes of a mesh all raise at the same call.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator

import torch

from dynaxla import hlo
from dynaxla.compat import xla
from dynaxla.compiler.executables import CheckFailed, Executable, is_out_of_memory

_MOST_PENDING = 64

_pending: collections.deque[tuple[Executable, xla.Buffer, Callable[[hlo.Check], str]]]
_pending = collections.deque()


@contextlib.contextmanager
def as_on_cuda() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not is_out_of_memory(error):
            raise
        raise torch.OutOfMemoryError(f"XLA ran out of memory: {error}") from None


def launch(
    executable: Executable,
    buffers: list[xla.Buffer],
    is_writing: bool,
    place_of: Callable[[hlo.Check], str],
) -> list[xla.Buffer]:
    """The results, without the flag of its checks."""
    settle(0 if is_writing else _MOST_PENDING)
    with as_on_cuda():
        results = executable.launch(buffers)
    if executable.checks:
        _pending.append((executable, results.pop(), place_of))
    return results


def settle(leaving: int = 0) -> None:
    while len(_pending) > leaving:
        executable, flag, place_of = _pending.popleft()
        with as_on_cuda():
            failure = executable.device.failed_check([flag])
        if failure:
            # Later failures may only follow from this one.
            _pending.clear()
            error = CheckFailed(check := executable.checks[failure - 1]).as_error()
            error.args = (f"{check.message}\n(in {place_of(check)}, which the device ran earlier)",)
            raise error
