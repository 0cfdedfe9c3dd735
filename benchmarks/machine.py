"""The CPU, the versions, its limits, and how fast torch and XLA multiply plain matrices."""

import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

import torch

_NARROW_DOTS = ("avx512_bf16", "amx_bf16", "avx512_vnni", "avx_vnni", "amx_int8", "bf16", "i8mm")


def _cpu_name() -> str:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        text = ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    # A virtual machine often hides the product's name, but not these numbers.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def _instructions() -> str:
    """Vector width, and the dot products of narrow types."""
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        flags = set()
    narrow = [name for name in _NARROW_DOTS if name in flags] or ["no bf16 or VNNI instructions"]
    return ", ".join([torch.backends.cpu.get_cpu_capability(), *narrow])


def _best_rate(multiply, matrices) -> float:
    rates = []
    for matrix in matrices:
        for _ in range(8):
            start = time.perf_counter()
            multiply(matrix)
            rates.append(2 * len(matrix) ** 3 / (time.perf_counter() - start) / 1e9)
    return max(rates)


def describe() -> dict:
    # Imported here, so that no contender's process inherits them.
    import jax

    from benchmarks import limits

    threads = torch.get_num_threads()
    peaks, read_rate = limits.peak_gflops(threads), limits.read_gigabytes(threads)
    matrices = [torch.randn(size, size) for size in (1024, 2048)]
    with jax.default_device(jax.devices("cpu")[0]):
        square = jax.jit(lambda a: a @ a)
        arrays = [jax.numpy.asarray(matrix.numpy()) for matrix in matrices]
        xla_rate = _best_rate(lambda a: square(a).block_until_ready(), arrays)
    return {
        "cpu": _cpu_name(),
        "instructions": _instructions(),
        "read_gigabytes": read_rate,
        "peak_gflops": peaks,
        "threads": threads,
        "versions": {name: version(name) for name in ("torch", "jaxlib", "transformers")},
        "matmul_gflops": {"torch": _best_rate(lambda a: a @ a, matrices), "xla": xla_rate},
    }
