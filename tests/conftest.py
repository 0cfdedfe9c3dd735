import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import dynaxla
from tests.helpers import IS_OLDEST_TORCH

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """torch cannot forget a device, so all other tests run before the first is made."""
    items.sort(key=lambda item: item.path.parent.name == "resident")


def pytest_collection_finish():
    """All is imported by now, and the collector need not walk it again and again."""
    gc.freeze()


def pytest_unconfigure():
    """Or else nanobind reports what is frozen as leaked."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path):
    """No test sees another's graphs, counters or caches, nor the developer's settings."""
    for name in [name for name in os.environ if name.startswith("DYNAXLA_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DYNAXLA_CACHE_DIR", str(tmp_path / "dynaxla-cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch-cache"))
    torch._dynamo.reset()
    if IS_OLDEST_TORCH:
        # Threads that call under `fullgraph=True` can leave it set, and Dynamo then skips frames.
        frames = torch._C._dynamo.eval_frame
        frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)
    dynaxla.reset_stats()
    torch.manual_seed(0)
