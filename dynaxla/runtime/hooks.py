"""The one way to change how programs run: a hook gets a program's stages, and returns others."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from dynaxla.compiler.records import GraphRecord, PlanRecord
from dynaxla.devices import forks
from dynaxla.ir.plan import Node, Plan
from dynaxla.runtime.aten import Slots, Step
from dynaxla.runtime.segment import SegmentRunner


class Stage(NamedTuple):
    run: Step
    freed: list[int]
    """The slots that can be emptied afterwards."""
    planned: Node | SegmentRunner


class Subject(NamedTuple):
    """What a hook may know about the program."""

    plan: Plan
    record: PlanRecord
    graph: GraphRecord


Hook = Callable[[Subject, list[Stage]], list[Stage]]

active: list[Hook] = []
"""Applied to every call in the process. The first is the outermost."""


@contextlib.contextmanager
def installed(hook: Hook) -> Iterator[None]:
    active.append(hook)
    try:
        yield
    finally:
        active.remove(hook)


def for_segments(stages: list[Stage], wrap: Callable[[SegmentRunner, Step], Step]) -> list[Stage]:
    """`wrap` gives each segment's new step, from its runner and its present step."""
    return [
        stage._replace(run=wrap(stage.planned, stage.run))
        if isinstance(stage.planned, SegmentRunner)
        else stage
        for stage in stages
    ]


def _within(context: Callable[[], contextlib.AbstractContextManager[object]], step: Step) -> Step:
    def run(slots: Slots) -> None:
        with context():
            step(slots)

    return run


def labelled(_: Subject, stages: list[Stage]) -> list[Stage]:
    """Give each segment its name in torch's profiler."""

    def label(runner: SegmentRunner, step: Step) -> Step:
        name = f"dynaxla::{runner.segment.name}"
        return _within(functools.partial(torch.profiler.record_function, name), step)

    return for_segments(stages, label)


def _without_xla(subject: Subject, stages: list[Stage]) -> list[Stage]:
    if not subject.record.segments:
        return stages
    stages = for_segments(stages, lambda runner, _: runner.run_in_aten)
    return [stage._replace(run=_within(forks.standing_in, stage.run)) for stage in stages]


def _note_fork() -> None:
    if forks.xla_is_lost and _without_xla not in active:
        active.insert(0, _without_xla)


_note_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
