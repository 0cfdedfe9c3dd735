"""Run a kernel's tasks without XLA, on buffers that touch a page which cannot be read."""

import ctypes
import dataclasses
import functools
import mmap
import re

import torch
from llvmlite import ir

from dynaxla.kernels import float_mode, library, tiles
from dynaxla.kernels.code import f32
from dynaxla.kernels.formats import FORMATS
from tests.helpers import latest_executable

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "i8": torch.int8}
_libc = ctypes.CDLL(None)


class _EmulatedDot(tiles.DotInstruction):
    def on_words(self, code, total, x, weights):
        lanes, is_float = total.type.count, total.type.element == f32
        count = 2 if is_float else 4
        x, weights = (
            code.bitcast(v, ir.VectorType(ir.IntType(32 // count), count * lanes))
            for v in (x, weights)
        )
        for i in range(count):
            a, b = (code.shuffle(v, v, range(i, count * lanes, count)) for v in (x, weights))
            if is_float:
                total = code.multiply_add(*(FORMATS["bf16"].widen(code, v) for v in (a, b)), total)
            else:
                a = (code.zext if self.is_left_unsigned else code.sext)(a, total.type)
                total = code.add(total, code.mul(a, code.sext(b, total.type)))
        return total


def _on_this_cpu(tile):
    """A foreign tile's sizes with this CPU's instructions, which tests all but LLVM's back end."""
    own = tiles.runnable()[-1]
    dots = {
        name: _EmulatedDot(own.features[0], "", dot.is_left_unsigned)
        for name, dot in tile.dots.items()
    }
    return dataclasses.replace(
        tile, architecture=own.architecture, features=own.features, dots=dots
    )


TILES = [t if t in tiles.runnable() else _on_this_cpu(t) for t in tiles.TILES if tiles.runnable()]


def fenced(tensor, at_end):
    """A dense copy, whose last byte or else whose first is next to a forbidden page."""
    page, size = mmap.PAGESIZE, tensor.numel() * tensor.itemsize
    inside = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, inside + 2 * page), dtype=torch.uint8)
    for fence in (0, page + inside):
        assert not _libc.mprotect(ctypes.c_void_p(memory.data_ptr() + fence), page, 0)
    start = page + (inside - size if at_end else 0)
    return memory[start : start + size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@functools.cache
def _linked(kernel):
    engine = library.link(library.generate(kernel))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    return signature(engine.get_function_address("run_task")), engine


def run(kernel, sizes, operands, results):
    """`results` hold what a kernel finds there. Either order of tasks must give the same bits."""
    outcomes = []
    for at_end in (False, True):
        buffers = [
            fenced(x, at_end) for x in (torch.tensor(library.flattened(sizes)), *operands, *results)
        ]
        table = torch.tensor([x.data_ptr() for x in buffers])
        for task in sorted(range(sizes.tasks), reverse=at_end):
            _linked(kernel)[0](table.data_ptr(), task)
        outcomes.append([x.clone() for x in buffers[-len(results) :]])
    for a, b in zip(*outcomes, strict=True):
        assert torch.equal(a.view(torch.uint8), b.view(torch.uint8))
    return outcomes[0]


def kernels_called():
    text = latest_executable().hlo_modules()[0].to_string()
    names = re.findall(r'custom_call_target="(dynaxla_\w+)"', text)
    return [name for name in names if name != float_mode.ON_CALLER]


def small_integers(*shape, dtype=torch.float32):
    """Their products are exact in every form."""
    return torch.randint(-2, 3, shape).to(dtype)
