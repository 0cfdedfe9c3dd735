"""Fake tensors and symbolic numbers of our own, apart from those that Dynamo is tracing with."""

import contextlib
from collections.abc import Iterator

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import tracing
from torch._subclasses import FakeTensorMode, fake_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

is_fake = fake_tensor.is_fake
"""Also under the wrappers of functionalization and `torch.func`."""


class Sandbox:
    """No guard that arises in here reaches the user's graph."""

    def __init__(self) -> None:
        self.env = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)

    def symbol(self, name: str, hint: int) -> torch.SymInt:
        source = ConstantSource(name)
        positive = True if hint > 1 else None
        symbol = self.env.create_symbol(
            hint, source, DimDynamic.DYNAMIC, None, positive, do_not_specialize_zero_one=hint < 2
        )
        return self.env.create_symintnode(symbol, hint=hint)  # type: ignore[return-value]

    def has_specialized(self) -> bool:
        """Whether an op has taken a symbol's hint for its only value."""
        return any(value.is_number for value in self.env.replacements.values())

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _disable_current_modes(), tracing(None), enable_python_dispatcher(), self.mode:
            yield
