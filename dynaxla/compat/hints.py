"""Tell Dynamo things only while it traces, which costs a call nothing and leaves no mark."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch._dynamo

_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")
_BY_USER = ("_dynamo_dynamic_indices", "_dynamo_static_indices", "_dynamo_unbacked_indices")


@contextlib.contextmanager
def dynamic_axes(axes: Iterable[tuple[torch.Tensor, Sequence[int]]]) -> Iterator[None]:
    """Each stays a symbol unless the code needs its value. A user's own marks go first."""
    before = []
    for tensor, own in axes:
        attributes = vars(tensor)
        if type(tensor) is torch.Tensor and attributes.keys().isdisjoint(_BY_USER):
            marks = {name: attributes[name] for name in _MARKS if name in attributes}
            before.append((attributes, marks))
            attributes[_MARKS[0]] = set(marks.get(_MARKS[0], ()))
            torch._dynamo.maybe_mark_dynamic(tensor, list(own))
    try:
        yield
    finally:
        for attributes, marks in reversed(before):
            for name in _MARKS:
                attributes.pop(name, None)
            attributes.update(marks)


def without_notices() -> contextlib.AbstractContextManager[object]:
    """transformers gives loggers a `warning_once` and an `info_once`, which break graphs."""
    methods = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")}
    config = torch._dynamo.config
    return config.patch(ignore_logger_methods=config.ignore_logger_methods | (methods - {None}))


def can_trace_static_cache(model: torch.nn.Module) -> bool:
    """Whether this model of transformers' takes a cache whose length is a tensor."""
    return bool(getattr(model, "_can_compile_fullgraph", False))
