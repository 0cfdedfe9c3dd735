"""Turns kernels into object code, and object code into targets of XLA's custom calls."""

import abc
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from llvmlite import binding as llvm
from llvmlite import ir

from dynaxla import locks
from dynaxla.compat import ffi
from dynaxla.kernels import tiles
from dynaxla.kernels.code import Code, Int, Pointer, address, i64, void
from dynaxla.kernels.handler import add_handler
from dynaxla.kernels.tiles import Tile

# By architecture: a CPU with no more features than any tile has, and common costs of instructions.
_PLAIN_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}
_NEXT_OBJECT = b"\0dynaxla: the next object file\0"


class Kernel(abc.ABC):
    """Its first operand holds the fields of `sizes_type` as int64: `tasks`, `threads`, and more."""

    tile: Tile
    sizes_type: ClassVar[Any]

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """Says all that the code depends on, besides the tile."""

    @property
    @abc.abstractmethod
    def buffer_count(self) -> int:
        """The other operands, and the results, at most."""

    @property
    def features(self) -> tuple[str, ...]:
        return self.tile.features

    @abc.abstractmethod
    def write_task(self, code: Code, task: Int, sizes: Any, *buffers: Pointer) -> None: ...

    def split(self) -> tuple["Kernel", ir.Module | None]:
        """A kernel that others share, and the functions that it calls in the case of this one."""
        return self, None


def best_tile() -> Tile | None:
    """None if no kernel can run here."""
    return next(iter(tiles.runnable()), None) if ffi.version() else None


def flattened(sizes: tuple[Any, ...]) -> list[Any]:
    """A field may itself be a named tuple."""
    return [x for size in sizes for x in (flattened(size) if isinstance(size, tuple) else [size])]


def _filled(kind: Any, numbers: Iterator[Int]) -> Any:
    fields = kind.__annotations__.values()
    return kind(*(next(numbers) if field is Any else _filled(field, numbers) for field in fields))


def _machine(architecture: str, features: Iterable[str]) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = llvm.get_process_triple()
    if not triple.replace("arm64", "aarch64").startswith(architecture):
        triple = f"{architecture}-unknown-linux-gnu"
    return llvm.Target.from_triple(triple).create_target_machine(
        _PLAIN_CPUS[architecture], ",".join(f"+{name}" for name in features), opt=2, jit=True
    )


def generate(kernel: Kernel) -> bytes:
    """Object code with ``handler(frame)`` for XLA, which calls ``run_task(buffers, task)``."""
    shared, own = kernel.split()
    if own is None:
        return _generate(kernel)
    architecture = kernel.tile.architecture
    return _generate(shared) + _NEXT_OBJECT + compile_ir(own, architecture, kernel.features)


@functools.cache
def _generate(kernel: Kernel) -> bytes:
    module = ir.Module()
    code = Code(module, "run_task", void, address, i64)
    code.function.attributes.add("noinline")
    table, task = code.arguments
    count = 1 + kernel.buffer_count
    first, *buffers = (Pointer(code, (table.to(address) + i).load()) for i in range(count))
    numbers = (Int(code, (first.to(i64) + i).load()) for i in itertools.count())
    kernel.write_task(code, task, _filled(kernel.sizes_type, numbers), *buffers)
    code.ret_void()
    add_handler(module, code.function, count)
    return compile_ir(module, kernel.tile.architecture, kernel.features)


def compile_ir(module: ir.Module, architecture: str, features: Iterable[str]) -> bytes:
    machine = _machine(architecture, features)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # A context of our own leaves nothing behind in the one that Numba uses.
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(parsed, passes)
        return machine.emit_object(parsed)


def link(object_code: bytes) -> llvm.ExecutionEngine:
    """The code stays in memory for as long as the engine does."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    for part in object_code.split(_NEXT_OBJECT):
        engine.add_object_file(llvm.ObjectFileRef.from_data(part))
    engine.finalize_object()
    return engine


_lock = locks.new()
_named: dict[str, Kernel] = {}
# XLA cannot forget a target, so these are never unloaded. There are only so many kernels.
_loaded: dict[str, tuple[bytes, llvm.ExecutionEngine]] = {}


def target_of(kernel: Kernel) -> str:
    """The name to call it by. Nothing is generated until a module with that name is compiled."""
    name = f"dynaxla_{kernel.name}_{kernel.tile.name}"
    _named[name] = kernel
    return name


def kernel_of(target: str) -> Kernel | None:
    return _named.get(target)


def _load(name: str, object_code: bytes) -> None:
    engine = link(object_code)
    ffi.register(name, engine.get_function_address("handler"))
    _loaded[name] = object_code, engine


def provide(names: Iterable[str]) -> dict[str, bytes]:
    """Have XLA know those targets that are ours. Returns their object code, for `restore`."""
    provided = {}
    for name in filter(_named.__contains__, names):
        with _lock:
            if name not in _loaded:
                _load(name, generate(_named[name]))
            provided[name] = _loaded[name][0]
    return provided


def restore(provided: Mapping[str, bytes]) -> None:
    for name, object_code in provided.items():
        with _lock:
            if name not in _loaded:
                _load(name, object_code)
