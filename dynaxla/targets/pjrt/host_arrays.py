"""Copy CPU tensors to devices and back, and count the bytes."""

import ctypes
import functools

import jax.numpy as jnp
import numpy as np
import torch

from dynaxla import events
from dynaxla.compat import pjrt, xla
from dynaxla.compat.tensors import address_of


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """JAX has taught NumPy bfloat16 and the float8 types, under torch's names."""
    return jnp.dtype(str(dtype).removeprefix("torch."))


def _memory_of(tensor: torch.Tensor) -> np.ndarray:
    """Of a dense tensor. Its `numpy` would count as a write, and forbid resizing for good."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(address_of(tensor))
    return np.frombuffer(memoryview(memory), _numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def upload(tensor: torch.Tensor, placement: pjrt.Placement) -> xla.Buffer:
    buffer, moved = placement.upload(_memory_of(tensor))
    events.add("uploaded_bytes", moved)
    return buffer


def download(result: pjrt.Result) -> torch.Tensor:
    tensor = torch.empty(result.layout.shape, dtype=getattr(torch, result.dtype.name), device="cpu")
    result.download(_memory_of(tensor))
    events.add("downloaded_bytes", tensor.nbytes)
    return tensor
