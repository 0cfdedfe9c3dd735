"""What every device does: hold a client, take tensors in, run executables, give tensors back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from dynaxla import hlo
from dynaxla.compat import serialized, stablehlo, xla
from dynaxla.compat.pjrt import Sharding
from dynaxla.compat.tensors import from_dlpack, to_dlpack
from dynaxla.devices import forks
from dynaxla.hlo import printer


@dataclasses.dataclass(slots=True)
class History:
    """What a device has learned from running one executable, to make the next run cheaper."""

    result_makers: list[xla.ResultMaker] = dataclasses.field(default_factory=list)
    large_buffers: list[int] | None = None
    """The bytes of each that a run allocates; known after the first."""
    seconds: float = 0.0
    """Of the last run."""


class Device:
    """One of XLA's devices, or a mesh of them."""

    alignment: ClassVar[int] = 0
    """If not zero, XLA reads a tensor in place where it starts at a multiple of this."""
    is_remote: ClassVar[bool] = False
    """Its memory is not where the tensors live, so it pays to keep weights there."""
    first_calls: tuple[str, ...] = ()
    """Custom calls with which each of its executables starts."""

    def __init__(self, home: str, handle: xla.Device) -> None:
        self.home = home
        """torch's name for where the tensors live, such as ``cuda:1``."""
        self.handle = handle
        forks.keep_alive.append(lambda: [self])

    @staticmethod
    def machine_parts() -> dict[str, str]:
        """What this kind of device adds to `key_parts`."""
        return {}

    def key_parts(self) -> dict[str, str]:
        """What an executable depends on besides its program and flags."""
        client = self.handle.client
        kind = dict.fromkeys([client.platform, self.handle.device_kind, client.platform_version])
        parts = {"jaxlib": serialized.JAXLIB_VERSION, "device": " ".join(" ".join(kind).split())}
        return parts | self.machine_parts()

    def compile(self, module: hlo.Module | bytes, flags: Mapping[str, Any]) -> xla.LoadedExecutable:
        """Bytes are a portable artifact."""
        if isinstance(module, bytes):
            text = stablehlo.from_portable(module, [*map(printer.effect_text, self.first_calls)])
        else:
            text = module.text_calling_first(self.first_calls)
        return xla.compile_module(self.handle, text, flags)

    def put(self, tensor: torch.Tensor, sharding: Sharding = ()) -> xla.Buffer:
        """`tensor` is dense. The buffer may share its memory, and XLA never writes to that."""
        return xla.buffer_from_dlpack(to_dlpack(tensor), self.handle, None)

    def donate(self, tensor: torch.Tensor, sharding: Sharding = ()) -> xla.Buffer:
        """A copy in XLA's own memory, for an argument that a module aliases to a result.

        The execution consumes it and writes the result there, which can be passed on in turn.
        """
        return xla.copy_buffer(self.put(tensor, sharding))

    def get(self, buffer: xla.Buffer) -> torch.Tensor:
        return from_dlpack(xla.buffer_to_dlpack(buffer))

    def execute(
        self, loaded: xla.LoadedExecutable, buffers: list[xla.Buffer], history: History
    ) -> list[xla.Buffer]:
        return xla.execute(loaded, buffers, history.result_makers)

    def failed_check(self, flags: Sequence[xla.Buffer]) -> int:
        """From the results that follow the outputs: zero, or the number of the first failure."""
        return int(self.get(flags[-1]).item())

    @staticmethod
    def make_room() -> bool:
        """Free the memory that is only cached or pooled. Return whether there was any."""
        return False
