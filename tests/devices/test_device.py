"""What every device does, on the CPU's own and on a second client that really copies."""

import pytest
import torch

from dynaxla import devices, hlo, targets
from dynaxla.compat import xla
from dynaxla.compiler.executables import Executable
from dynaxla.devices import transfer


def doubling(device):
    with hlo.Builder("portable").active() as builder:
        x = builder.main.add_argument([64], hlo.f32)
        builder.main.results = [x + x]
        module = hlo.Module("double", builder.main, aliases={0: 0})
    return Executable(module.name, device, xla.compile_module(device.handle, module.text, {}))


@pytest.mark.parametrize("target", ["cpu", "pjrt cpu"])
def test_a_donated_buffer_is_consumed_and_the_tensor_is_not(target):
    device, x = devices.for_target(targets.named(target), "cpu", 1), torch.ones(64)
    executable, donated = doubling(device), device.donate(x)
    address = donated.unsafe_buffer_pointer()
    [result] = executable.run([donated], [lambda buffer: buffer])
    assert result.unsafe_buffer_pointer() == address
    assert device.get(result).eq(2).all() and x.eq(1).all()


def test_the_gaps_of_a_result_hold_no_stray_memory():
    device = devices.native("cpu", 1)
    spec = transfer.BufferSpec(torch.float32, (64,), (64,), (0,), strides=(2,))
    others = [torch.full((127,), 7.0) for _ in range(8)]
    del others
    result = transfer.from_xla(spec, device)(device.put(torch.ones(64)))
    assert torch.empty(0).set_(result.untyped_storage()).tolist() == [1, 0] * 63 + [1]
