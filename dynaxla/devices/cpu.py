"""The CPU, where XLA reads torch's memory in place and torch keeps XLA's results."""

import re
import time
from collections.abc import Mapping
from typing import Any

import torch

from dynaxla.compat import xla
from dynaxla.compat.tensors import from_dlpack
from dynaxla.devices import forks, openmp, pool
from dynaxla.devices.base import Device, History
from dynaxla.kernels import float_mode
from dynaxla.targets import HOST
from dynaxla.targets.cpu import host

_START_OF_MAIN = re.compile(r"^ *func\.func (public )?@main\(.*\{\n", re.MULTILINE)


def _calling_first(name: str, text: str) -> str:
    """Edits text, since a bundle has no more than that, and since only this device has the call.

    XLA schedules an op that nothing reads before all others, and starts on the calling thread.
    """
    call = (
        f"stablehlo.custom_call @{name}() "
        "{api_version = 4 : i32, backend_config = {}, has_side_effect = true} : () -> ()\n"
    )
    edited, count = _START_OF_MAIN.subn(lambda start: start[0] + call, text, count=1)
    assert count, "the module has no function named main"
    return edited


class CPUDevice(Device):
    alignment = 64

    def __init__(self, threads: int, flushes_denormals: bool) -> None:
        """Both are fixed for a client's life, as calls from any thread share its pool."""
        super().__init__(HOST, xla.make_cpu_client(threads).local_devices()[0])
        self._keeps_denormals = not flushes_denormals and float_mode.register() is not None
        # A forked child runs nothing on XLA, and would hang in compiling.
        if self._keeps_denormals and not forks.xla_is_lost:
            text = _calling_first(float_mode.ON_POOL, "func.func @main() {\nreturn\n}")
            xla.load_on(self.handle, {}, self.handle.client.compile_and_load, text).execute([])

    @staticmethod
    def machine_parts() -> dict[str, str]:
        return {"cpu": host.identity()}

    def compile(self, text: str, flags: Mapping[str, Any]) -> xla.LoadedExecutable:
        if self._keeps_denormals:
            text = _calling_first(float_mode.ON_CALLER, text)
        return super().compile(text, flags)

    def get(self, buffer: xla.Buffer) -> torch.Tensor:
        tensor = from_dlpack(xla.buffer_to_dlpack(buffer))
        # Freeing at once costs microseconds, so a small result waits for jaxlib's next collection.
        return tensor if tensor.nbytes < pool.SMALLEST_BUFFER else xla.freed_when_dropped(tensor)

    def execute(
        self, loaded: xla.LoadedExecutable, buffers: list[xla.Buffer], history: History
    ) -> list[xla.Buffer]:
        if history.large_buffers:
            pool.reserve(history.large_buffers)
        if history.seconds > openmp.RESTART_SECONDS:
            openmp.pause_for(history.seconds)
        start = time.perf_counter()
        results = xla.execute(loaded, buffers, history.result_makers)
        history.seconds = time.perf_counter() - start
        if history.large_buffers is None:
            pool.note_new_executable()
            temporaries = loaded.get_compiled_memory_stats().temp_size_in_bytes
            sizes = [*(result.nbytes for result in results), temporaries]
            history.large_buffers = [size for size in sizes if size >= pool.SMALLEST_BUFFER]
        return results

    @staticmethod
    def make_room() -> bool:
        return pool.release()
