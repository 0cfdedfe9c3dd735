"""The parameters, buffers and modes of a module that `to_jax` has converted."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental import io_callback

from dynaxla.compat import aot_split, jax_modules
from dynaxla.errors import DynaxlaError
from dynaxla.interop.programs import to_numpy
from dynaxla.interop.results import from_words, to_words
from dynaxla.interop.tracing import JAX_TYPES, ArrayType


def _no_tangent(array: Any) -> Any:
    """A callback refuses any tangent, and `stop_gradient` would leave those of integers."""
    return jax.lax.bitcast_convert_type(array, array.dtype)


class ModuleState:
    """Buffers that the module writes stay its own. The others are copied, as constants."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.parameters = {name: ArrayType.of(p) for name, p in module.named_parameters()}
        self.trained = [p.requires_grad for p in module.parameters()]
        self.buffers = {name: ArrayType.of(b) for name, b in module.named_buffers()}
        self.written: set[str] = set()
        """The buffers that any call traced so far writes."""
        self._constants = dict(zip(self.buffers, self._read(list(self.buffers)), strict=True))
        self._modes = {part: part.training for part in module.modules()}

    @contextlib.contextmanager
    def _in_its_modes(self) -> Iterator[None]:
        now = {part: part.training for part in self._modes}
        try:
            for part, training in self._modes.items():
                part.training = training
            yield
        finally:
            for part, training in now.items():
                part.training = training

    def call(
        self, tensors: Sequence[torch.Tensor], arguments: Callable[..., Any]
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        """Trace the module on its parameters, its buffers, and the arrays among its arguments.

        Returns its result and the new values of the buffers that it writes.
        """
        # Copies take the module's writes, and cost nothing once lowered.
        copies = (tensor.clone() for tensor in tensors)
        before = {name: next(copies) for name in (*self.parameters, *self.buffers)}
        after = dict(before)
        with self._in_its_modes():
            result = torch.func.functional_call(self.module, after, *arguments(copies))
        updates = {
            name: new
            for name, new in after.items()
            if new is not before[name] or aot_split.has_been_written(new)
        }
        for name, new in updates.items():
            if name in self.parameters:
                raise DynaxlaError(
                    f"the module writes to its parameter {name}, but apply cannot change the "
                    "params that it is given; make that update outside the module"
                )
            if new is None or ArrayType.of(new) != self.buffers[name]:
                raise DynaxlaError(f"the module changes the shape or dtype of its buffer {name}")
        self.written.update(updates)
        return result, updates

    def _read(self, names: Sequence[str]) -> list[np.ndarray]:
        buffers = (self.module.get_buffer(name).to(self.buffers[name].dtype) for name in names)
        return [to_words(to_numpy(buffer)) for buffer in buffers]

    def _write(self, names: Sequence[str], failure: Any, *arrays: Any) -> Any:
        if failure:
            return failure
        for name, array in zip(names, arrays, strict=True):
            shape, dtype, _ = self.buffers[name]
            data = from_words(array, JAX_TYPES[dtype]).reshape(-1).view(np.uint8)
            with torch.inference_mode():
                self.module.get_buffer(name).copy_(torch.from_numpy(data).view(dtype).view(shape))
        return failure

    def load(self, changing: Sequence[str]) -> list[Any]:
        """Within a JAX trace: every buffer, with those that change read each time that it runs."""
        arrays = dict(self._constants)
        if changing:
            # JAX never hoists the read of a Ref from a loop, as it would the callback.
            token, like = _no_tangent(jax_modules.outer_ref()[...]), [arrays[n] for n in changing]
            current = io_callback(lambda _: self._read(changing), like, token, ordered=True)
            arrays.update(zip(changing, current, strict=True))
        return list(arrays.values())

    def store(self, names: Sequence[str], arrays: Sequence[Any], failure: Any) -> None:
        """Within a JAX trace: write to the module each time that it runs, unless a check failed."""
        if names:
            write = functools.partial(self._write, names)
            plain = map(_no_tangent, (failure, *arrays))
            # The gradient of a loop would drop a callback whose result is not written anywhere.
            jax_modules.outer_ref()[...] = io_callback(write, np.int32(0), *plain, ordered=True)
