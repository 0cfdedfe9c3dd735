"""Let threads share the executables that any of them builds, with no lock held meanwhile."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

import torch

from dynaxla import locks
from dynaxla.compat import xla
from dynaxla.compiler.executables import CheckFailed, Executable, Unloaded, admit
from dynaxla.devices.transfer import FromXla

Key = TypeVar("Key", bound=Hashable)


def _is_unloaded(future: Future[Executable | None]) -> bool:
    return future.done() and ((built := future.result()) is None or built.loaded is None)


class BuiltOnce(Generic[Key]):
    def __init__(self) -> None:
        self._futures: dict[Key, Future[Executable | None]] = {}
        self._lock = locks.new()

    def keys(self) -> list[Key]:
        """Of the executables that are loaded, or being built."""
        with self._lock:
            return [key for key, future in self._futures.items() if not _is_unloaded(future)]

    def loaded(self) -> dict[Key, Executable]:
        with self._lock:
            done = {key: future.result() for key, future in self._futures.items() if future.done()}
        return {key: built for key, built in done.items() if built and built.loaded is not None}

    def get(self, key: Key, build: Callable[[], Executable]) -> Executable:
        """If the thread that builds it fails or is interrupted, a waiting one tries next."""
        while True:
            own: Future[Executable | None] = Future()
            with self._lock:
                self._futures = {k: f for k, f in self._futures.items() if not _is_unloaded(f)}
                future = self._futures.setdefault(key, own)
            if future is own:
                built = None
                try:
                    built = build()
                finally:
                    own.set_result(built)
            if executable := future.result():
                return executable

    def run(
        self,
        key: Key,
        build: Callable[[], Executable],
        buffers: list[xla.Buffer],
        outputs: Sequence[FromXla],
    ) -> list[torch.Tensor]:
        """For a caller that waits for XLA, and has no ops to repeat in ATen when a check fails."""
        while True:
            try:
                return self.get(key, lambda: admit(build)).run(buffers, outputs)
            except Unloaded:
                continue
            except CheckFailed as failure:
                raise failure.as_error() from None
