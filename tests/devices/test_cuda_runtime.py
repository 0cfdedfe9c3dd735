"""The logic of the CUDA runtime, with stand-ins for the driver. test_cuda.py needs the real one."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

import dynaxla
from dynaxla import targets
from dynaxla.compat import cuda_plugin, xla
from dynaxla.compat.tensors import to_dlpack
from dynaxla.devices import cuda, streams
from dynaxla.devices.cpu import CPUDevice
from dynaxla.runtime.replay import raise_eagers_error
from dynaxla.settings import Settings
from tests.devices.plans import plan_on
from tests.helpers import on_xla

CUDA = targets.named("cuda")


def test_one_client_serves_each_gpu_by_its_hardware_id(monkeypatch):
    devices = [SimpleNamespace(local_hardware_id=index) for index in (1, 3)]
    monkeypatch.setattr(cuda, "client", lambda: SimpleNamespace(local_devices=lambda: devices))
    assert [cuda.CUDADevice(name).handle for name in ("cuda:3", "cuda:1")] == devices[::-1]
    with pytest.raises(dynaxla.DynaxlaError, match=r"\[1, 3\], but not cuda:0"):
        cuda.CUDADevice("cuda:0")


def test_the_pool_grows_on_demand_unless_xlas_variables_say_otherwise(monkeypatch):
    assert cuda.options()["preallocate"] is False
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.4")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    asked = {"memory_fraction": 0.4, "allocator": "cuda_async", "preallocate": True}
    assert asked.items() <= cuda.options().items()


def test_the_key_has_the_libraries_versions(monkeypatch):
    platform = SimpleNamespace(platform="gpu", platform_version="cuda 13000")
    monkeypatch.setattr(cuda_plugin, "library_versions", lambda: {"cuDNN": "91200"})
    gpu = SimpleNamespace(client=platform, device_kind="NVIDIA H100", local_hardware_id=0)
    monkeypatch.setattr(cuda, "client", lambda: SimpleNamespace(local_devices=lambda: [gpu]))
    parts = cuda.CUDADevice("cuda:0").key_parts()
    assert parts["cuDNN"] == "91200" and "H100" in parts["device"]


def test_deterministic_mode_reaches_xla_and_keeps_cudnns_attention_out():
    free, fixed = (
        CUDA.settings(Settings(deterministic=d), CUDA.unguarded()) for d in (False, True)
    )
    assert free.fused_attention and not fixed.fused_attention
    assert [CUDA.flags(s).get("xla_gpu_deterministic_ops") for s in (free, fixed)] == [None, True]


@pytest.mark.parametrize(
    "fn",
    [
        lambda gpu, cpu: torch.ops.aten.copy(gpu, cpu),
        lambda gpu, cpu: torch.zeros_like(gpu).sum() + torch.ones_like(cpu),
    ],
)
def test_no_segment_spans_two_devices(fn):
    def device_of(node):
        return "cpu" if node.name == "cpu_1" else "cuda:0"

    plan = plan_on(device_of, fn, (3,), (3,))
    assert [step.reason for step in plan.steps if step not in plan.segments] == [
        "it changes the device"
    ]
    assert all(v.tensor.device == s.device for s in plan.segments for v in s.inputs + s.outputs)


def test_a_bad_index_is_replayed_without_the_gpu():
    [segment] = plan_on("cuda:0", lambda x: x[torch.arange(4)], (3,)).segments
    arange, index = segment.nodes
    arange = dataclasses.replace(arange, kwargs={"device": torch.device("cuda:0")})
    segment = dataclasses.replace(segment, nodes=[arange, index])
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        raise_eagers_error(segment, [torch.ones(3), None, None])


def test_out_of_memory_is_retried_while_torch_can_free_some(monkeypatch):
    fast, execute, failures = on_xla(torch.sin), xla.execute, [1]

    def failing(*args):
        if failures and failures.pop():
            raise RuntimeError("RESOURCE_EXHAUSTED")
        return execute(*args)

    freed = iter([True, False])
    monkeypatch.setattr(xla, "execute", failing)
    monkeypatch.setattr(CPUDevice, "make_room", lambda _: next(freed))
    assert fast(torch.zeros(2)).eq(0).all() and dynaxla.stats().executions == 1
    failures.append(1)
    with pytest.raises(torch.OutOfMemoryError):
        fast(torch.zeros(2))


def test_streams_wait_for_each_other_and_the_host_for_neither(monkeypatch):
    log = []
    event = SimpleNamespace(query=lambda: False, synchronize=lambda: log.append("host waits"))
    current = SimpleNamespace(cuda_stream=0, record_event=lambda: event)

    def external(handle, device):
        return SimpleNamespace(wait_stream=lambda other: log.append((handle, other)))

    def export(buffer, stream):
        log.append(f"stream {stream} waits for XLA")
        return to_dlpack(buffer.memory)

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
    monkeypatch.setattr(torch.cuda, "ExternalStream", external)
    monkeypatch.setattr(
        xla, "buffer_from_dlpack", lambda _, __, s: log.append(f"XLA waits for {s}")
    )
    monkeypatch.setattr(xla, "buffer_to_dlpack", export)
    gpu = SimpleNamespace(get_stream_for_external_ready_events=lambda: 77, local_hardware_id=0)
    ordered, memory = streams.Streams(), torch.ones(4)
    ordered.to_xla(memory, gpu)
    result = ordered.to_torch(SimpleNamespace(device=gpu, memory=memory))
    ordered.release()
    assert log == [(77, current), "XLA waits for 77", "stream 1 waits for XLA"]
    assert result.equal(memory) and result.data_ptr() != memory.data_ptr()
    assert memory._use_count() > 1
    ordered.release(keep_at_most=0)
    assert log[-1] == "host waits" and memory._use_count() == 1
