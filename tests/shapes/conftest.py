import pytest
import torch

from dynaxla.devices import transfer


def _poisoned(shape, *, dtype, device):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.full(shape, float("nan"), dtype=dtype, device=device)
    wild = True if dtype is torch.bool else torch.iinfo(dtype).max - 3
    return torch.full(shape, wild, dtype=dtype, device=device)


@pytest.fixture(autouse=True)
def poisoned_padding(monkeypatch):
    """Padding holds NaN and wild indices, so that any leak shows."""
    monkeypatch.setattr(transfer, "allocate_padded", _poisoned)


@pytest.fixture
def data_dependent():
    flags = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(**flags):
        yield
