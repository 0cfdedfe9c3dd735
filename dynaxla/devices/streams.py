"""Order torch's and XLA's work on a GPU by events, so that the host need not wait for either.

XLA starts once torch's current stream has produced the inputs, and that stream goes on once XLA
has finished. So torch cannot overwrite or reuse an input early. Results are copied into torch's
memory, where `record_stream` works; XLA's own is held until that copy has run.
"""

import collections

import torch

from dynaxla import locks
from dynaxla.compat import xla
from dynaxla.compat.tensors import from_dlpack, to_dlpack

# DLPack's name for the default stream, which torch calls 0.
_LEGACY_DEFAULT_STREAM = 1
# The host runs ahead of the GPU until this much of XLA's memory waits to be copied. That is many
# decoding steps, and less than one training step, whose results would pile up.
_MOST_HELD_BYTES = 1 << 30


class Streams:
    def __init__(self) -> None:
        self._held: collections.deque[tuple[torch.cuda.Event, torch.Tensor]] = collections.deque()
        self._held_bytes = 0
        self._lock = locks.new()

    def to_xla(self, tensor: torch.Tensor, xla_device: xla.Device) -> xla.Buffer:
        ready = xla_device.get_stream_for_external_ready_events()
        current = torch.cuda.current_stream(tensor.device)
        torch.cuda.ExternalStream(ready, tensor.device).wait_stream(current)
        return xla.buffer_from_dlpack(to_dlpack(tensor), xla_device, ready)

    def to_torch(self, buffer: xla.Buffer) -> torch.Tensor:
        current = torch.cuda.current_stream(buffer.device.local_hardware_id)
        handle = current.cuda_stream or _LEGACY_DEFAULT_STREAM
        borrowed = from_dlpack(xla.buffer_to_dlpack(buffer, handle))
        result = borrowed.clone()
        with self._lock:
            self._held.append((current.record_event(), borrowed))
            self._held_bytes += borrowed.nbytes
        return result

    def release(self, keep_at_most: int = _MOST_HELD_BYTES) -> None:
        """Give XLA back the results that have been copied, and wait for any above the limit."""
        with self._lock:
            while self._held and (self._held_bytes > keep_at_most or self._held[0][0].query()):
                copied, borrowed = self._held.popleft()
                copied.synchronize()
                self._held_bytes -= borrowed.nbytes
