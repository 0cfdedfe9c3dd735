"""The function that XLA calls, which shares a kernel's tasks among XLA's own threads.

The calling thread works too, and waits only for tasks that have begun. A helper may thus start
after the call has returned, so the job lives on the heap, and its last holder frees it.
"""

import ctypes
from typing import Any

from llvmlite import ir

from dynaxla.compat import ffi
from dynaxla.kernels.code import Code, Int, Pointer, Value, Variable, address, i32, i64, void

# A job's fields, by their offsets. The counters that threads change have a cache line each.
_TAKEN, _FINISHED, _HOLDERS, _TASKS, _THREADS, _BUFFERS = 0, 64, 128, 192, 200, 208
# After this many looks at an unfinished job, its last thread has probably lost its core.
_SPINS = 1 << 14


def _field(base: Pointer, structure: Any, name: str) -> Pointer:
    return base + getattr(structure, name).offset


def _follow(at: Pointer) -> Pointer:
    return Pointer(at.code, at.to(address).load())


def _number(at: Pointer) -> Int:
    return Int(at.code, at.to(i64).load())


def _is_set(at: Pointer) -> Value:
    return Int(at.code, at.code.ptrtoint(at.value, i64)) > 0


def look(at: Pointer) -> Int:
    return Int(at.code, at.code.load_atomic(at.value, "acquire", 8, typ=i64))


def count_up(at: Pointer, amount: Value) -> Int:
    """Returns the count before."""
    return Int(at.code, at.code.atomic_rmw("add", at.value, amount, "acq_rel"))


def _release(job: Pointer) -> None:
    with job.code.if_then(count_up(job + _HOLDERS, i64(-1)).equals(1)):
        job.code.external("free", void, job.value)


def _worker(module: ir.Module, run_task: ir.Function) -> ir.Function:
    """Takes runs of neighbouring tasks, which read on where the last stopped, ever shorter."""
    code = Code(module, "work", void, address)
    code.function.attributes.add("noinline")
    [job] = code.arguments
    tasks, threads = _number(job + _TASKS), _number(job + _THREADS)
    with code.while_(lambda: look(job + _TAKEN) < tasks):
        left = tasks - code.minimum(look(job + _TAKEN), tasks)
        share = left // (threads * 2) + 1
        first = code.minimum(count_up(job + _TAKEN, share.value), tasks)
        stop = code.minimum(first + share, tasks)
        with code.loop(first, stop) as task:
            code.call(run_task, [(job + _BUFFERS).value, task.value])
        count_up(job + _FINISHED, (stop - first).value)
    code.ret_void()
    return code.function


def _helper(module: ir.Module, work: ir.Function) -> ir.Function:
    code = Code(module, "help", void, address)
    [job] = code.arguments
    code.call(work, [job.value])
    _release(job)
    code.ret_void()
    return code.function


def _call_xla(frame: Pointer, name: str, result: ir.Type, *arguments: Value) -> Value:
    code, fields = frame.code, [i64(16 + 8 * len(arguments)), address(None), *arguments]
    request = code.on_stack(i64, len(fields))
    for position, value in enumerate(fields):
        (request + position).store(value)
    entry = _field(_follow(_field(frame, ffi.CallFrame, "api")), ffi.Api, name)
    function = entry.to(ir.FunctionType(result, [address]).as_pointer()).load()
    return code.call(function, [request.value])


def try_pool(frame: Pointer, name: str, *arguments: Value) -> Value:
    """Whether it failed, as where XLA has no thread pool. The calling thread then does it all."""
    context = _follow(_field(frame, ffi.CallFrame, "context"))
    error = Pointer(frame.code, _call_xla(frame, name, address, context.value, *arguments))
    has_failed = _is_set(error)
    with frame.code.if_then(has_failed):
        _call_xla(frame, "destroy_error", void, error.value)
    return has_failed


def answer_metadata(frame: Pointer) -> None:
    """XLA calls a handler once without buffers, to ask for its version."""
    code, version = frame.code, ffi.version()
    assert version is not None
    extension = _follow(_field(frame, ffi.CallFrame, "extension_start"))
    with code.if_then(_is_set(extension)):
        kind = _field(extension, ffi.Extension, "type").to(i32).load()
        with code.if_then(code.icmp_signed("==", kind, i32(ffi.METADATA_EXTENSION))):
            metadata = _follow(_field(extension, ffi.Extension, "metadata"))
            own = _field(metadata, ffi.Metadata, "version")
            _field(own, ffi.Version, "struct_size").store(i64(ctypes.sizeof(ffi.Version)))
            _field(own, ffi.Version, "extension_start").store(address(None))
            _field(own, ffi.Version, "major").store(i32(version[0]))
            _field(own, ffi.Version, "minor").store(i32(version[1]))
            _field(metadata, ffi.Metadata, "traits").store(i32(0))
            _field(metadata, ffi.Metadata, "state_type").store(i64(0))
            code.ret(address(None))


def _gather_buffers(frame: Pointer, most: int) -> Pointer:
    """The addresses of the operands, and then of the results."""
    code = frame.code
    into = buffers = code.on_stack(address, most)
    for side in ("operands", "results"):
        listed = _field(frame, ffi.CallFrame, side)
        count = _number(_field(listed, ffi.Buffers, "count"))
        items = _follow(_field(listed, ffi.Buffers, "items")).to(address)
        with code.loop(0, count) as index:
            (into + index).store(_follow(_field(_follow(items + index), ffi.Buffer, "data")).value)
        into = into + count
    return buffers


def add_handler(module: ir.Module, run_task: ir.Function, buffer_count: int) -> None:
    """The first buffer starts with the number of tasks, and of the threads that they are worth."""
    work = _worker(module, run_task)
    helper = _helper(module, work)
    code = Code(module, "handler", address, address)
    [frame] = code.arguments
    answer_metadata(frame)
    buffers = _gather_buffers(frame, buffer_count)
    tasks = _number(_follow(buffers))
    wanted = code.minimum(_number(_follow(buffers) + 8), tasks)

    pool, heap = Variable(code, i64(1)), Variable(code, address(None))
    with code.if_then(wanted > 1):
        try_pool(frame, "count_threads", pool.slot.value)
    threads = code.minimum(Int(code, pool.value), wanted)
    with code.if_then(threads > 1):
        heap.value = code.external("calloc", address, i64(1), i64(_BUFFERS + 8 * buffer_count))
    job = Pointer(code, heap.value)
    with code.if_then(code.not_(_is_set(job))):
        with code.loop(0, tasks) as task:
            code.call(run_task, [buffers.value, task.value])
        code.ret(address(None))

    for offset, number in ((_HOLDERS, threads), (_TASKS, tasks), (_THREADS, threads)):
        (job + offset).store(number.value)
    (job + _BUFFERS).store(buffers.load(buffer_count))
    with code.loop(1, threads), code.if_then(try_pool(frame, "schedule", helper, job.value)):
        _release(job)
    code.call(work, [job.value])
    spins = Variable(code, i64(0))
    with code.while_(lambda: look(job + _FINISHED) < tasks):
        spins.value = code.add(spins.value, i64(1))
        with code.if_then(Int(code, spins.value) > _SPINS):
            code.external("sched_yield", i32)
    _release(job)
    code.ret(address(None))
