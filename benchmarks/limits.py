"""What the CPU can do at most: loops that only multiply and add, or only read."""

import ctypes
import os
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dynaxla.kernels import library, tiles
from dynaxla.kernels.code import CACHE_LINE, Variable, f32, i8, i16, i32, zeros

# By format: the type of an operand, the type of a total, and the products added to each total.
_ARITHMETIC = {"f32": (f32, f32, 1), "bf16": (i16, f32, 2), "i8": (i8, i32, 4)}
_PAGE = 4096


class _Sizes(NamedTuple):
    tasks: Any
    threads: Any


@dataclass(frozen=True)
class _Loop(library.Kernel):
    """Called without XLA, with its length in place of a task's number."""

    tile: tiles.Tile

    name = "loop"
    sizes_type = _Sizes
    buffer_count = 1


@dataclass(frozen=True)
class _MultiplyAdds(_Loop):
    """As many independent totals as a product's tile has, and no access to memory."""

    format_name: str

    @property
    def features(self):
        dot = self.tile.dots.get(self.format_name)
        return (*self.tile.features, *([dot.feature] if dot else []))

    def write_task(self, code, steps, sizes, data):
        operand, total, depth = _ARITHMETIC[self.format_name]
        lanes, dot = self.tile.lanes, self.tile.dots.get(self.format_name)
        x, y = ((data + i * CACHE_LINE).to(operand).load(lanes * depth) for i in range(2))
        # Totals that began equal would be merged into one.
        places = [data.to(total) + i * lanes for i in range(self.tile.rows * self.tile.columns)]
        totals = [Variable(code, place.load(lanes)) for place in places]
        with code.loop(0, steps):
            for t in totals:
                t.value = dot(code, t.value, x, y) if dot else code.multiply_add(x, y, t.value)
        data.to(total).store_all(t.value for t in totals)


@dataclass(frozen=True)
class _Reads(_Loop):
    """Several streams at once can draw more from memory than one does."""

    streams: int

    def write_task(self, code, size, sizes, data):
        part, lanes = size // self.streams, CACHE_LINE // 4
        total = Variable(code, zeros(i32, lanes))
        with code.loop(0, part, CACHE_LINE) as offset:
            for stream in range(self.streams):
                at = data + part * stream + offset
                (at + _PAGE).prefetch()
                total.value = code.add(total.value, at.to(i32).load(lanes))
        data.to(i32).store(total.value)


def _best_seconds(loop: _Loop, length: int, buffers: torch.Tensor, repeat: int) -> float:
    """A thread runs the loop on each of the buffers."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    with library.link(library.generate(loop)) as engine, ThreadPoolExecutor(len(buffers)) as pool:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        function: Callable = signature(engine.get_function_address("run_task"))
        tables = [(ctypes.c_void_p * 2)(*[buffer.data_ptr()] * 2) for buffer in buffers]

        def on_own_core(number):
            # In so short a run, the system may leave two threads on one core.
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, [cores[number % len(cores)]])
            function(tables[number], length)

        def run():
            list(pool.map(on_own_core, range(len(tables))))

        return min(timeit.repeat(run, number=1, repeat=repeat))


def peak_gflops(threads: int, steps: int = 5_000_000) -> dict[str, float]:
    """For float32, and for each narrow format that the CPU has a dot instruction for."""
    peaks = {}
    for tile in tiles.runnable()[:1]:
        for name in ["f32", *(name for name in tile.dots if tiles.has_dot(tile, name))]:
            buffers = torch.zeros(threads, _PAGE)
            seconds = _best_seconds(_MultiplyAdds(tile, name), steps, buffers, repeat=15)
            products = tile.rows * tile.columns * tile.lanes * _ARITHMETIC[name][2]
            peaks[name] = 2 * products * steps * threads / seconds / 1e9
    return peaks


def read_gigabytes(threads: int, size: int = 2**29) -> float:
    """The best of several ways to read `size` bytes, which should be more than any cache holds."""
    buffers = torch.ones(threads, size // threads // _PAGE * _PAGE // 4)
    seconds = timeit.repeat(buffers.sum, number=1, repeat=8)
    for tile in tiles.runnable()[:1]:
        loops = [_Reads(tile, streams) for streams in (1, 4)]
        seconds += [_best_seconds(loop, buffers[0].nbytes, buffers, repeat=8) for loop in loops]
    return buffers.nbytes / min(seconds) / 1e9
