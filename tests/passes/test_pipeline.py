"""The verifier, the printer, and what the passes make of small graphs."""

import dataclasses
import pickle

import pytest
import torch

from dynaxla.ir.plan import Place, Segment
from dynaxla.ir.printer import plan_text
from dynaxla.ir.verifier import MalformedPlan, verify
from dynaxla.options import Options
from dynaxla.passes import pipeline
from tests.passes.plans import names, traced


def planned(fn, *args, **options):
    return pipeline.run(traced(fn, *args), Options(**options))


def steps_of(plan):
    return [names(s.nodes) if isinstance(s, Segment) else names([s])[0] for s in plan.steps]


FAULTS = {
    "before they are defined": lambda graph: graph.nodes.reverse(),
    "a second time": lambda graph: graph.nodes.append(graph.nodes[-1]),
    "result needs": lambda graph: graph.nodes.pop(),
    "too many arguments": lambda graph: setattr(graph.nodes[0], "args", graph.inputs * 2),
    "has a keyword": lambda graph: graph.nodes[0].kwargs.update(dim=0),
    "placed as a view": lambda graph: setattr(graph.nodes[0], "place", Place.VIEW),
    "after a write-back": lambda graph: setattr(graph.nodes[0], "place", Place.WRITE_BACK),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_verifier_finds(message):
    plan = traced(lambda x: [x.sin().cos()], torch.ones(2))
    verify(plan)
    FAULTS[message](plan.graph)
    with pytest.raises(MalformedPlan, match=message):
        verify(plan)


def test_a_faulty_pass_is_named(monkeypatch):
    def lose_a_step(plan, options):
        plan.steps[0].outputs = []

    monkeypatch.setattr(pipeline, "PASSES", [*pipeline.PASSES, lose_a_step])
    with pytest.raises(MalformedPlan, match=r"the last step needs") as raised:
        planned(lambda x: [x.sin()], torch.ones(2))
    assert "lose_a_step" in raised.value.__notes__[0]


def test_a_plan_is_logged_as_text(monkeypatch):
    logged = []
    monkeypatch.setattr(pipeline.log, "isEnabledFor", lambda level: True)
    monkeypatch.setattr(pipeline.log, "debug", lambda text, *args: logged.append(text % args))
    planned(lambda x: [x.sin()[:, 1]], torch.ones(2, 3))
    assert logged[-1].splitlines() == [
        "plan f:",
        "  input %0: float32[2, 3]  # x",
        "  segment f/0 on cpu: [%0] -> [%1]",
        "    %1: float32[2, 3] = aten.sin.default(%0)",
        "  %2: float32[2] strides [3] offset 1 = aten.select.int(%1, 1, 1)  # host",
        "  return [%2]",
    ]


def test_a_finished_plan_is_frozen_also_when_unpickled():
    built = planned(lambda x: [torch.cat([x, x]).sin()], torch.ones(2))
    for plan in (built, pickle.loads(pickle.dumps(built))):
        assert plan_text(plan) == plan_text(built)
        [segment], node = plan.segments, plan.graph.nodes[0]
        records = {"name": plan, "nodes": plan.graph, "sizing": segment, "place": node}
        for field, record in (records | {"type": node.results[0]}).items():
            with pytest.raises(dataclasses.FrozenInstanceError, match=field):
                setattr(record, field, None)
        for container in (plan.steps, plan.symbols, segment.exact, node.args[0], node.kwargs):
            with pytest.raises(TypeError):
                container.clear()


def test_writes_to_inputs_come_last_and_read_old_values():
    def swap(x, y):
        total = x + y
        y.copy_(x)
        x.copy_(total)
        return [total.sin()]

    plan = planned(swap, torch.ones(2), torch.ones(2))
    assert steps_of(plan) == [["add.Tensor", "clone", "sin"], "copy_", "copy_"]


def test_dead_code_goes_but_random_ops_take_their_seeds():
    def f(x):
        x.cos(), torch.rand(2)
        return [x.sin()]

    assert steps_of(planned(f, torch.ones(2))) == ["next_seed", ["rand", "sin"]]
