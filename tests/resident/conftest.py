import pytest

import dynaxla


@pytest.fixture
def device():
    return dynaxla.device("cpu")


@pytest.fixture
def mesh():
    return dynaxla.device("cpu", mesh={"data": 2, "model": 2})
