"""``dynaxla doctor``. Each check returns what it found, or raises."""

import importlib.metadata
import os
import platform
import tempfile
import time

import click

import dynaxla
from dynaxla import options
from dynaxla.cache import folder
from dynaxla.cache.store import Store
from dynaxla.cli.output import json_option, print_json, size_text, table
from dynaxla.compat.versions import TESTED
from dynaxla.diagnostics.text import counted
from dynaxla.errors import OptionError


def _versions() -> str:
    found = [f"dynaxla {dynaxla.__version__}", f"Python {platform.python_version()}"]
    for name in ("torch", "jax", "jaxlib"):
        version = importlib.metadata.version(name)
        is_tested = name not in TESTED or ".".join(version.split(".")[:2]) in TESTED[name]
        found.append(f"{name} {version}" + ("" if is_tested else " (untested)"))
    return ", ".join(found)


def _settings() -> str:
    if mistyped := options.mistyped_variables():
        raise OptionError(" ".join(mistyped))
    options.resolve()
    names = sorted(name for name in os.environ if name.startswith(("DYNAXLA_", "XLA_")))
    return ", ".join(f"{name}={os.environ[name]}" for name in names) or "all defaults"


def _devices() -> str:
    import torch

    from dynaxla.compat import required  # noqa: F401

    # isort: split
    from dynaxla import devices

    threads = torch.get_num_threads()
    host, *others = devices.visible()
    devices.native(host, threads)
    found = [f"{host} ({platform.machine()}, {counted(threads, 'thread')})"]
    for name in others:
        try:
            state = devices.native(name, threads).handle.device_kind
        except Exception as error:
            state = f"XLA cannot use it: {error}"
        found.append(f"{name} ({state})")
    return ", ".join(found)


def _cache() -> str:
    if not options.resolve().cache:
        return "turned off"
    store = Store(folder.location())
    store.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    store.require_private()
    with tempfile.TemporaryFile(dir=store.root, buffering=0) as probe:
        probe.write(b"?")
    files, limit = store.files(), options.cache_size_limit()
    used = f"{size_text(sum(file.size for file in files))} of {size_text(limit)}"
    return f"{store.root}: {counted(len(files), 'entry', 'entries')}, {used}"


def _compilation() -> str:
    import torch

    def layer(x: torch.Tensor) -> torch.Tensor:
        return torch.softmax(x @ x.T, dim=1)

    x, start = torch.linspace(-1, 1, 12).view(3, 4), time.perf_counter()
    before = dynaxla.stats().executions
    settings: dict[str, str | int | bool] = {"fallback": "error", "cache": False}
    result = torch.compile(layer, backend="dynaxla", fullgraph=True, options=settings)(x)  # type: ignore[arg-type]
    if dynaxla.stats().executions == before:
        raise RuntimeError("XLA never ran; is TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?")
    torch.testing.assert_close(result, layer(x))
    return f"a small graph ran on XLA and matches eager ({time.perf_counter() - start:.2f} s)"


_CHECKS = {
    "versions": _versions,
    "settings": _settings,
    "devices": _devices,
    "cache": _cache,
    "compilation": _compilation,
}


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check versions, devices and the cache, and compile a small graph."""
    results = []
    for name, check in _CHECKS.items():
        try:
            passed, detail = True, check()
        except Exception as error:
            passed, detail = False, " ".join(str(error).split("\n\n")[0].split())
        results.append((name, passed, detail))
    if as_json:
        print_json([dict(zip(("check", "ok", "detail"), row, strict=True)) for row in results])
    else:
        rows = [[name, "ok" if passed else "FAILED", detail] for name, passed, detail in results]
        table(["check", "result", "detail"], rows)
    if not all(passed for _, passed, _ in results):
        raise SystemExit(1)
