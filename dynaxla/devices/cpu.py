"""The CPU, where XLA reads torch's memory in place and torch keeps XLA's results."""

import time

import torch

from dynaxla import hlo
from dynaxla.compat import xla
from dynaxla.compat.tensors import from_dlpack
from dynaxla.devices import forks, openmp, pool
from dynaxla.devices.base import Device, History
from dynaxla.kernels import float_mode
from dynaxla.targets import HOST
from dynaxla.targets.cpu import host


class CPUDevice(Device):
    alignment = 64

    def __init__(self, threads: int, flushes_denormals: bool) -> None:
        """Both are fixed for a client's life, as calls from any thread share its pool."""
        super().__init__(HOST, xla.make_cpu_client(threads).local_devices()[0])
        # A forked child runs nothing on XLA, and would hang in compiling.
        if not flushes_denormals and float_mode.register() and not forks.xla_is_lost:
            self.first_calls = (float_mode.ON_CALLER,)
            text = hlo.Module("denormals", hlo.Block()).text_calling_first([float_mode.ON_POOL])
            xla.load_on(self.handle, {}, self.handle.client.compile_and_load, text).execute([])

    @staticmethod
    def machine_parts() -> dict[str, str]:
        return {"cpu": host.identity()}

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
