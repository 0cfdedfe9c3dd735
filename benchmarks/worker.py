"""What runs in a contender's own process, one request at a time."""

import contextlib
import ctypes
import gc
import importlib.util
import os
import re
import resource
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from benchmarks import flops, peers
from benchmarks.workloads import WORKLOADS

_dynaxla = partial(torch.compile, backend="dynaxla")

BACKENDS = {
    "eager": lambda function: function,
    "eager-channels-last": lambda model: model.to(memory_format=torch.channels_last),
    "inductor": torch.compile,
    "inductor-tuned": partial(torch.compile, options={"freezing": True, "max_autotune": True}),
    "dynaxla": _dynaxla,
    "dynaxla-frozen": partial(_dynaxla, options={"freeze": True}),
    "dynaxla-tuned": partial(_dynaxla, options={"freeze": True, "max_autotune": True}),
    # From the checkout that `--against` names.
    "dynaxla-other": _dynaxla,
    "onnxruntime": peers.onnxruntime,
    "openvino": peers.openvino,
    "dynaxla-exact": partial(_dynaxla, options={"shapes": "exact"}),
    # Nothing is delegated to ATen under this option.
    "dynaxla-pure": partial(_dynaxla, options={"fallback": "error"}),
}

_SAMPLE_SECONDS = 0.05
_state = SimpleNamespace()


def use_checkout(path: Path) -> None:
    sys.path.insert(0, str(path.resolve()))
    if not Path(importlib.util.find_spec("dynaxla").origin).is_relative_to(path.resolve()):
        raise ImportError(f"dynaxla would not be imported from {path}")


def prepare(row: str, variant: str | None, backend: str, caches: Path) -> None:
    """`variant` may also name an engine. Under the backend "eager", its reference is built."""
    caches.mkdir(parents=True, exist_ok=True, mode=0o700)
    os.environ["DYNAXLA_CACHE_DIR"] = str(caches / "dynaxla")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(caches / "torch")
    # Inductor keeps precompiled headers in the temporary folder, wherever its cache is.
    tempfile.tempdir = str(caches)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    if backend == "inductor-tuned":
        # Dynamo must see this too, or it passes the weights as inputs.
        torch._inductor.config.freezing = True

    def timed_compile(function):
        start = time.perf_counter()
        compiled = BACKENDS[backend](function)
        _state.set_up += time.perf_counter() - start
        return compiled

    workload, _state.set_up = WORKLOADS[row], 0.0
    if workload.primed:
        BACKENDS[backend](lambda x: (x @ x).softmax(0))(torch.ones(4, 4))
    torch.manual_seed(0)
    build = workload.variants.get(variant, workload.build)
    if engine := workload.engines.get(variant):
        build = engine.reference if backend == "eager" else engine.build
    _state.run, _state.calls = build(timed_compile)


def _vectors(outputs: list) -> list[torch.Tensor]:
    """One vector for each output; a list, such as all the gradients, counts as one."""
    parts = [part for out in outputs for part in (out if isinstance(out, tuple) else [out])]
    groups = [part if isinstance(part, list) else [part] for part in parts]
    return [torch.cat([t.detach().flatten() for t in group]) for group in groups if group]


def save_reference(path: Path, counts_flops: bool) -> int:
    """Store eager's outputs, and return the floating-point operations that they took."""
    counter, run = flops.counter(), getattr(_state.run, "reference", _state.run)
    with counter if counts_flops else contextlib.nullcontext():
        outputs = [run(*arguments) for arguments in _state.calls]
    torch.save(_vectors(outputs), path)
    return counter.get_total_flops()


def first_call(reference: Path) -> dict:
    start = time.perf_counter()
    outputs = [_state.run(*arguments) for arguments in _state.calls]
    seconds = time.perf_counter() - start + _state.set_up
    pairs = zip(_vectors(outputs), torch.load(reference, mmap=True), strict=True)
    errors = [(got.double() - want).norm() / want.double().norm() for got, want in pairs]
    return {"seconds": seconds, "error": torch.stack(errors).max().item(), **_counters()}


def _counters() -> dict:
    return dict(vars(sys.modules["dynaxla"].stats())) if "dynaxla" in sys.modules else {}


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _forget_peak() -> bool:
    """Return what the compiler freed to the system, and restart the count. Needs Linux."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError, TypeError):
        return False
    return True


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def warm_up() -> None:
    """A second pass may compile again: an optimizer has state now, and a size is dynamic."""
    _state.repeats, _state.faults, _state.steps = 1, [], []
    seconds = sum(sample())
    for _ in range(2):
        if seconds < 1:
            seconds = sum(sample())
            _state.repeats = max(1, int(_SAMPLE_SECONDS / seconds))
    _state.faults.clear()
    _state.steps.clear()


def sample() -> list[float]:
    """The seconds that each of the calls takes."""
    run, repeats, seconds = _state.run, _state.repeats, []
    for arguments in _state.calls:
        if repeats > 1:
            run(*arguments)
        faults, start = _page_faults(), time.perf_counter()
        for _ in range(repeats):
            run(*arguments)
        seconds.append((time.perf_counter() - start) / repeats)
        _state.faults.append((_page_faults() - faults) / repeats)
        _state.steps.append(getattr(run, "step_seconds", 0))
    return seconds


def sampled_facts() -> dict:
    return {
        "page_faults": statistics.median(_state.faults),
        "step_seconds": statistics.median(_state.steps),
        "bytes_read": getattr(_state.run, "bytes_read", 0),
    }


def peak_memory() -> dict:
    """The resident peak of the whole process in a warm call, and how much the call added."""
    if not _forget_peak():
        return {}
    before = _resident_bytes("VmRSS")
    for arguments in _state.calls:
        _state.run(*arguments)
    peak = _resident_bytes("VmHWM")
    return {"peak_bytes": peak, "added_bytes": peak - before}
