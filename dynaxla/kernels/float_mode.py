"""Custom calls that make XLA's threads compute with denormals, which XLA has them take for zero.

That mode belongs to a thread. XLA sets it in a pool's threads as they start, so `ON_POOL` undoes
that once for a client. In the calling thread XLA sets it before each execution and restores it
afterwards, so `ON_CALLER` must be the first thing that an executable runs.
"""

import functools
import platform
import struct

from llvmlite import binding as llvm
from llvmlite import ir

from dynaxla.compat import ffi
from dynaxla.kernels import handler, library
from dynaxla.kernels.code import Code, Int, Pointer, address, i32, i64, void

ON_CALLER, ON_POOL = "dynaxla_keep_denormals", "dynaxla_keep_denormals_in_pool"

# From its bits, since this thread may be flushing already.
[_DENORMAL] = struct.unpack("<d", struct.pack("<q", 1))
_ARCHITECTURE = platform.machine().replace("arm64", "aarch64")
_X86_FLUSH_TO_ZERO, _X86_DENORMALS_ARE_ZERO, _ARM_FLUSH_TO_ZERO = 1 << 15, 1 << 6, 1 << 24
_NAP_MICROSECONDS = 20


def is_flushing() -> bool:
    """Whether `torch.set_flush_denormal(True)` holds in this thread. torch has no getter."""
    return _DENORMAL == 0.0


def _keep_on_x86(code: Code) -> None:
    mode = code.on_stack(i32)
    code.external("llvm.x86.sse.stmxcsr", void, mode.value)
    mode.store(code.and_(mode.load(), i32(~(_X86_FLUSH_TO_ZERO | _X86_DENORMALS_ARE_ZERO))))
    code.external("llvm.x86.sse.ldmxcsr", void, mode.value)


def _keep_on_arm(code: Code) -> None:
    mode = code.external("llvm.aarch64.get.fpcr", i64)
    code.external("llvm.aarch64.set.fpcr", void, code.and_(mode, i64(~_ARM_FLUSH_TO_ZERO)))


KEEPERS = {"x86_64": _keep_on_x86, "aarch64": _keep_on_arm}


def _wait_until(counter: Pointer, count: Int) -> None:
    with counter.code.while_(lambda: handler.look(counter) < count):
        counter.code.external("usleep", i32, i32(_NAP_MICROSECONDS))


def generate(architecture: str) -> bytes:
    module, keep = ir.Module(), KEEPERS[architecture]

    code = Code(module, ON_CALLER, address, address)
    handler.answer_metadata(code.arguments[0])
    keep(code)
    code.ret(address(None))

    # Each visit holds its thread until all have begun, so that every thread gets one.
    visit = Code(module, "visit", void, address)
    threads, begun, ended = (visit.arguments[0].to(i64) + i for i in range(3))
    keep(visit)
    handler.count_up(begun, i64(1))
    _wait_until(begun, Int(visit, threads.load()))
    handler.count_up(ended, i64(1))
    visit.ret_void()

    code = Code(module, ON_POOL, address, address)
    [frame] = code.arguments
    handler.answer_metadata(frame)
    threads = code.on_stack(i64, 3)
    threads.clear(3 * 8)
    # Only without a pool does either request fail, and the count then stays zero.
    handler.try_pool(frame, "count_threads", threads.value)
    count, ended = Int(code, threads.load()), threads + 2
    with code.loop(0, count):
        handler.try_pool(frame, "schedule", visit.function, threads.value)
    _wait_until(ended, count)
    code.ret(address(None))
    return library.compile_ir(module, architecture, ())


@functools.cache
def register() -> llvm.ExecutionEngine | None:
    """Have XLA know both calls. None if they cannot run here."""
    if _ARCHITECTURE not in KEEPERS or not ffi.version():
        return None
    engine = library.link(generate(_ARCHITECTURE))
    for name in (ON_CALLER, ON_POOL):
        ffi.register(name, engine.get_function_address(name))
    return engine
