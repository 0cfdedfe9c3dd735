"""The disk cache as the runtime uses it: whatever goes wrong there, the program goes on."""

import contextlib
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from dynaxla import events, hlo
from dynaxla.cache import entry, folder
from dynaxla.cache.entry import Damaged, Entry, Header
from dynaxla.cache.store import Store
from dynaxla.compat import artifacts, serialized, xla
from dynaxla.devices import Device
from dynaxla.errors import DynaxlaWarning
from dynaxla.files import require_private
from dynaxla.kernels import library
from dynaxla.options import Options, cache_size_limit, warn_once

_HEADERS_SEARCHED = 2000
_Code = tuple[dict[str, bytes], bytes]
"""An entry's kernels and executable. Its key covers our source, so no other release reads it."""


def is_on(options: Options) -> bool:
    if not options.cache or torch.compiler.config.force_disable_caches:
        return False
    try:
        folder.location()
    except OSError as error:
        warn_once(f"dynaxla has no disk cache, so the next process will compile again: {error}")
        return False
    return True


class Disk:
    def __init__(self, root: Path) -> None:
        self.store = Store(root)
        self.has_warned = False

    def _warn(self, error: OSError) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"dynaxla cannot use its disk cache in {self.store.root}, so the next process will "
                f"compile again: {error}. DYNAXLA_CACHE_DIR names another folder, and "
                "DYNAXLA_CACHE=0 turns the cache off.",
                DynaxlaWarning,
                stacklevel=2,
            )

    def load(self, key: str) -> tuple[Entry | None, str]:
        """The entry, or else what was wrong; that is empty if it simply is not there."""
        try:
            found = self.store.load(key) or (self.store.load(key) if self._receive(key) else None)
        except Damaged as damage:
            return None, f"the entry was rebuilt, because {damage}"
        except OSError as error:
            self._warn(error)
            return None, str(error)
        if found:
            artifacts.offer(key, self.store.path(key))
        return found, ""

    def _receive(self, key: str) -> bool:
        """Move into the store what ``torch.compiler.load_cache_artifacts()`` brought."""
        for path in artifacts.delivered(key):
            try:
                for place in (path, *path.parents[:3]):
                    require_private(place, place.lstat(), trust_own_group=True)
                data = path.read_bytes()
                entry.decode(data, key)
            except (OSError, Damaged):
                continue
            self.store.save(key, data, cache_size_limit())
            with contextlib.suppress(OSError):
                path.unlink()
                path.parent.rmdir()
            return True
        return False

    def save(self, key: str, new: Entry) -> None:
        try:
            self.store.save(key, entry.encode(new), cache_size_limit())
        except OSError as error:
            self._warn(error)
        else:
            artifacts.offer(key, self.store.path(key))

    def load_executable(
        self, key: str, device: Device, flags: Mapping[str, Any]
    ) -> tuple[xla.LoadedExecutable | None, tuple[hlo.Check, ...], str]:
        """With its checks, or else with what was wrong."""
        found, problem = self.load(key)
        if not found:
            return None, (), problem
        try:
            kernels, code = msgspec.msgpack.decode(found.code, type=_Code)
            library.restore(kernels)
            loaded = serialized.load(device.handle, code, flags)
        except Exception as error:
            return None, (), f"XLA could not load the entry: {error}"
        events.count("disk_hits")
        return loaded, tuple(hlo.Check(*check) for check in found.header.checks), ""

    def save_executable(
        self,
        key: str,
        header: Header,
        device: Device,
        loaded: xla.LoadedExecutable,
        module: hlo.Module | None = None,
    ) -> str:
        """Returns what was wrong, if XLA could not store it."""
        try:
            kernels = library.provide(module.kernels if module else ())
            code = msgspec.msgpack.encode((kernels, serialized.dump(device.handle, loaded)))
        except Exception as error:
            return f"XLA cannot store this executable: {error}"
        self.save(key, Entry.of(header, module.text if module else "", code))
        return ""

    @functools.cached_property
    def _earlier(self) -> dict[str, list[Header]]:
        """The stored headers by segment name, read once, to explain a miss by its nearest entry."""
        by_name: dict[str, list[Header]] = {}
        with contextlib.suppress(OSError):
            for file in self.store.files()[:_HEADERS_SEARCHED]:
                if header := self.store.peek(file.key):
                    by_name.setdefault(header.name, []).append(header)
        return by_name

    def explain_miss(self, name: str, parts: Mapping[str, str]) -> str:
        differences = [
            [part for part in parts if header.parts.get(part) != parts[part]]
            for header in self._earlier.get(name, ())
        ]
        if nearest := min(filter(None, differences), key=len, default=None):
            return f"the nearest entry differs in {', '.join(nearest)}"
        return "no earlier entry"


_at = functools.lru_cache(maxsize=8)(Disk)


def current() -> Disk:
    return _at(folder.location())
