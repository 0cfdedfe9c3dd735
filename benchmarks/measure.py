"""Measure one row.

Every contender has a process of its own, forked from one that has imported torch and
transformers and nothing of a compiler's. So none profits from another's imports or warm-up, and
each has its own peak memory. Only one of them works at a time, and they take turns.
"""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from benchmarks import peers, report, worker
from benchmarks.workloads import WORKLOADS

_MIN_ROUNDS = 3
# Idle threads spin for a while, and would take cores from the next contender.
_PAUSE_SECONDS = 0.02


@dataclass(frozen=True)
class Settings:
    backends: tuple[str, ...] = ()
    """Run only these. Empty means each row's own."""
    tuned: bool = False
    seconds: float = 5.0
    warm_start: bool = True
    inductor_cache: Path | None = None
    peers: bool = False
    other_checkout: Path | None = None
    progress: Callable[[str], None] = lambda message: None


@contextmanager
def process():
    """Yields a function that makes a call in a new process, the same one every time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.worker"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def _spread(samples: list[list[float]]) -> dict:
    totals = [sum(sample) for sample in samples]
    low, median, high = statistics.quantiles(totals, n=4, method="inclusive")
    each = [statistics.median(column) for column in zip(*samples, strict=True)]
    return {"median": median, "quartiles": [low, high], "rounds": len(totals), "each_call": each}


class _Row:
    def __init__(self, name: str, settings: Settings, scratch: Path, stack: ExitStack) -> None:
        self.name, self.workload = name, WORKLOADS[name]
        self.settings, self.scratch, self.stack = settings, scratch, stack
        self.results: dict[str, dict] = {}
        self.running: dict[str, Callable] = {}
        self.flops = 0

    def contenders(self) -> list[str]:
        own, chosen = self.workload.backends, self.settings.backends
        names = list(chosen or own)
        if self.settings.tuned and "inductor" in own and self.workload.group != "shapes":
            names.append("inductor-tuned")
        if self.settings.peers and self.workload.group in ("transformers", "convnets"):
            names += ["dynaxla-tuned"] * (not chosen) + list(peers.NAMES)
        if self.settings.peers and self.workload.engines:
            names += ["dynaxla-tuned"] * (not chosen) + list(self.workload.engines)
        if "dynaxla" in names:
            names += ["dynaxla-other"] * bool(self.settings.other_checkout)
            names += self.workload.variants
        # Eager comes first, for its first call gives the reference.
        return sorted(dict.fromkeys(names), key=lambda name: name != "eager")

    @contextmanager
    def step(self, contender: str, doing: str):
        """A contender that fails is reported and dropped, and the others go on."""
        self.settings.progress(f"{self.name}: {contender}, {doing}")
        try:
            yield self.results.setdefault(contender, {})
        except Exception as error:
            self.results[contender]["failure"] = f"{type(error).__name__}: {error}"
            self.running.pop(contender, None)

    def keeps_cache(self, contender: str) -> bool:
        return contender.startswith("inductor") and self.settings.inductor_cache is not None

    def reference(self, variant: str | None, call: Callable | None = None) -> Path:
        """Made once, in the process of `call` or else in a new one."""
        path = self.scratch / f"eager-{variant}.pt"
        if not path.exists():
            with nullcontext(call) if call else process() as call:
                call(worker.prepare, self.name, variant, "eager", self.scratch / "eager")
                # Counting is slow. Decoding is bound by memory, and the others show no rate.
                counts = not self.workload.tokens and self.workload.group not in report.UNRATED
                count = call(worker.save_reference, path, counts and not variant)
            self.flops = self.flops if variant else count
        return path

    def first_call(self, contender: str, call: Callable) -> dict:
        workload = self.workload
        variant = contender if contender in workload.variants | workload.engines else None
        reference = self.reference(variant)
        caches = self.settings.inductor_cache if self.keeps_cache(contender) else self.scratch
        folder = "onnx" if contender in peers.NAMES else contender
        backend = "dynaxla" if contender in workload.variants else contender
        if contender == "dynaxla-other":
            call(worker.use_checkout, self.settings.other_checkout)
        call(worker.prepare, self.name, variant, backend, caches / folder)
        first = call(worker.first_call, reference)
        tolerance = (variant and workload.variant_tolerance) or workload.tolerance
        if contender in workload.engines:
            tolerance = workload.engines[contender].tolerance
        if not first["error"] <= tolerance:
            raise ValueError(f"the output differs from eager's by {first['error']:.2g} of its norm")
        return first

    def start(self, contender: str) -> None:
        with self.step(contender, "first call") as result:
            call = self.stack.enter_context(process())
            if contender == "eager":
                self.reference(None, call)
            else:
                caches = "kept_cache" if self.keeps_cache(contender) else "cold"
                result[caches] = self.first_call(contender, call)
            if not self.workload.first_call_only:
                call(worker.warm_up)
                self.running[contender] = call

    def take_turns(self) -> None:
        self.settings.progress(f"{self.name}: timing")
        samples: dict[str, list] = {contender: [] for contender in self.running}
        deadline, rounds = time.monotonic() + self.settings.seconds, 0
        while self.running and (rounds < _MIN_ROUNDS or time.monotonic() < deadline):
            order = list(self.running)
            for contender in order[rounds % len(order) :] + order[: rounds % len(order)]:
                time.sleep(_PAUSE_SECONDS)
                samples[contender].append(self.running[contender](worker.sample))
            rounds += 1
        for contender, taken in samples.items():
            self.results[contender] |= _spread(taken)

    def measure(self) -> None:
        for contender in self.contenders():
            self.start(contender)
        delegates = self.results.get("dynaxla", {}).get("cold", {}).get("delegated_ops")
        if delegates and not self.settings.backends:
            self.start("dynaxla-pure")
        self.take_turns()
        for contender, call in self.running.items():
            self.results[contender] |= call(worker.sampled_facts)
            if report.shows_memory(self.name, self.workload.group):
                self.results[contender] |= call(worker.peak_memory)
        # Ending the processes first also lets them finish writing their caches.
        self.stack.close()
        if self.workload.warm_start and self.settings.warm_start:
            for contender in [name for name in ("inductor", "dynaxla") if name in self.running]:
                with self.step(contender, "first call, warm caches") as result, process() as call:
                    result["warm"] = self.first_call(contender, call)


def measure_row(name: str, settings: Settings) -> dict:
    workload = WORKLOADS[name]
    row = {"name": name, "group": workload.group, "title": workload.title}
    with tempfile.TemporaryDirectory(prefix="dynaxla-bench-") as scratch, ExitStack() as stack:
        run = _Row(name, settings, Path(scratch), stack)
        try:
            run.measure()
        except Exception as error:
            row["failure"] = f"{type(error).__name__}: {error}"
    row |= {"flops": run.flops, "arithmetic": workload.arithmetic, "tokens": workload.tokens}
    return row | {"contenders": run.results}
