import threading

import pytest

import dynaxla
from dynaxla.compiler import background


@pytest.fixture
def hold():
    """Calling this stops the background queue; calling its result lets the queue run empty."""
    gates = []

    def stop():
        gates.append(gate := threading.Event())
        background.submit(gate.wait)

        def release():
            gate.set()
            assert dynaxla.wait()

        return release

    yield stop
    for gate in gates:
        gate.set()
