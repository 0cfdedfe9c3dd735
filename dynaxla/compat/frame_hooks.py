"""Change how Dynamo traces a frame, while it traces that frame for dynaxla and no longer.

A backend is called only once a frame has been traced, and not at all if the frame gave no graph.
So this registers one of Dynamo's hooks, which runs before each frame. All that is patched from
there is restored when that frame's compilation ends.
"""

import contextlib
import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType
from typing import Any
from unittest.mock import patch

from torch._dynamo import convert_frame
from torch._dynamo.callback import CallbackTrigger, callback_handler
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import register_hook_for_recompile_user_context
from torch._guards import CompileContext

Correction = Callable[[], contextlib.AbstractContextManager[Any]]

_corrections: list[Correction] = []
_first_traced: weakref.WeakKeyDictionary[Any, CodeType] = weakref.WeakKeyDictionary()
"""By the backend object that each ``torch.compile`` makes."""
_allowance: ContextVar[tuple[int, Counter[Any]] | None] = ContextVar("allowance", default=None)
_uncounted: Counter[Any] = Counter()
"""For each of Dynamo's frame ids, the compilations that do not count towards its limits."""


def install(*corrections: Correction) -> None:
    """Each is a context manager, to be in force while a frame is compiled for dynaxla."""
    if not _corrections:
        register_hook_for_recompile_user_context(_before_frame)
    _corrections.extend(corrections)


def is_for_dynaxla(tracer: Any) -> bool:
    backend = innermost_fn(tracer.output.compiler_fn)
    return "dynaxla" in (getattr(backend, name, "") for name in ("compiler_name", "_compiler_name"))


def is_outermost_frame() -> bool:
    """Whether the frame being compiled is the first that its ``torch.compile`` has traced."""
    try:
        tracer = InstructionTranslator.current_tx()
    except AttributeError:
        return False
    return tracer is not None and _first_traced.get(tracer.output.compiler_fn) is tracer.f_code


def _before_frame() -> str:
    vars(callback_handler)["install_callbacks"] = _around_frame
    _discount_limits(CompileContext.current_compile_id())
    return ""


@contextlib.contextmanager
def _around_frame(trigger: CallbackTrigger, compile_id: str) -> Iterator[None]:
    """Takes the place of the context that runs Dynamo's callbacks, for one frame.

    Those callbacks would not do: they run only for the first compilation to start and the last to
    end, and that may be a backward graph's in another thread.
    """
    with contextlib.ExitStack() as patches:
        install = type(callback_handler).install_callbacks
        patches.enter_context(install(callback_handler, trigger, compile_id))
        if trigger is CallbackTrigger.DYNAMO:
            del callback_handler.install_callbacks
            _correct_when_run(patches, compile_id)
        yield


def _correct_when_run(patches: contextlib.ExitStack, compile_id: str) -> None:
    """Only the tracer knows its backend, so the corrections wait for it to run."""
    run, is_corrected = InstructionTranslator.run, False

    def corrected_run(tracer: Any) -> Any:
        nonlocal is_corrected
        # A frame that is compiled meanwhile, within this one, has its own patches.
        is_own = str(CompileContext.current_compile_id()) == compile_id
        if is_own and not is_corrected and is_for_dynaxla(tracer):
            is_corrected = True
            _first_traced.setdefault(tracer.output.compiler_fn, tracer.f_code)
            for correction in _corrections:
                patches.enter_context(correction())
        return run(tracer)

    patches.enter_context(patch.object(InstructionTranslator, "run", corrected_run))


@contextlib.contextmanager
def beyond_recompile_limits(graphs: int, used: Counter[Any]) -> Iterator[None]:
    """Within this, each function gets so many graphs that never count towards Dynamo's limits.

    `used` counts them. An allowance that is in force already stays so.
    """
    token = _allowance.set(_allowance.get() or (graphs, used))
    try:
        yield
    finally:
        _allowance.reset(token)


def uncounted_graphs() -> int:
    """Of the frame being compiled."""
    return _uncounted[getattr(CompileContext.current_compile_id(), "frame_id", None)]


def _discount_limits(compile_id: Any) -> None:
    """Dynamo checks its limits right after the hook. This replaces that one check."""
    frame = compile_id.frame_id
    if not compile_id.frame_compile_id:
        _uncounted.pop(frame, None)  # Ids start from zero again after a reset.
    if allowance := _allowance.get():
        most, used = allowance
        if used[frame] < most:
            used[frame] += 1
            _uncounted[frame] += 1
    if not (free := _uncounted[frame]):
        return
    exceeds = convert_frame.exceeds_recompile_limit

    def discounted(counts: Any, compile_id: Any) -> tuple[bool, str]:
        convert_frame.exceeds_recompile_limit = exceeds
        fewer = {name: count - free for name, count in vars(counts).items()}
        earlier = dataclasses.replace(
            compile_id, frame_compile_id=compile_id.frame_compile_id - free
        )
        return exceeds(dataclasses.replace(counts, **fewer), earlier)

    convert_frame.exceeds_recompile_limit = discounted  # type: ignore[assignment]
