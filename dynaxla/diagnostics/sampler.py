"""Find the modules that run in eager, by looking at the threads' stacks now and then.

A hook on every module would be traced by Dynamo, and so change the graphs that it is to observe.
"""

import _thread
import os
import sys
import time
import traceback
from types import CodeType, FrameType

from dynaxla.diagnostics.report import EagerModule

_PAUSE_SECONDS = 0.01
_FEWEST_SECONDS, _SMALLEST_SHARE = 0.05, 0.15
_RUNNING = os.path.join("dynaxla", "runtime", "")
_COMPILING = tuple(
    os.path.join(*parts)
    for parts in (
        ("_dynamo", "convert_frame"),
        ("dynaxla", "compiler", "build"),
        ("torch", "export", ""),
    )
)


class Sampler:
    def __init__(self) -> None:
        self._in_eager: dict[CodeType, float] = {}
        self._compiled = 0.0
        self._is_on = True
        # A `threading.Thread` would show in the program's own list of threads.
        _thread.start_new_thread(self._watch, ())

    def _watch(self) -> None:
        before = time.perf_counter()
        while self._is_on:
            time.sleep(_PAUSE_SECONDS)
            now = time.perf_counter()
            self._look(now - before)
            before = now

    def _look(self, seconds: float) -> None:
        for frame in sys._current_frames().values():
            self._note(frame, seconds)

    def _note(self, innermost: FrameType, seconds: float) -> None:
        codes = [frame.f_code for frame, _ in traceback.walk_stack(innermost)]
        if any(part in code.co_filename for code in codes for part in _COMPILING):
            return
        if any(_RUNNING in code.co_filename for code in codes):
            self._compiled += seconds
            return
        forwards = [code for code in codes if code.co_qualname.endswith(".forward")]
        forwards = [code for code in forwards if "<" not in code.co_qualname]
        if forwards:
            # Within a compiled call, the outer modules are partly on XLA.
            is_within = any(code.co_name == "compile_wrapper" for code in codes)
            if not is_within or len(forwards) > 1:
                code = forwards[-1 - is_within]
                self._in_eager[code] = self._in_eager.get(code, 0.0) + seconds

    def stop(self) -> None:
        self._is_on = False

    def heavy_modules(self) -> list[EagerModule]:
        """Those with a large share of the time that all modules took."""
        taken = dict(self._in_eager)
        fewest = max(_FEWEST_SECONDS, _SMALLEST_SHARE * (sum(taken.values()) + self._compiled))
        return [
            EagerModule(
                code.co_qualname.removesuffix(".forward"),
                f"{code.co_filename}:{code.co_firstlineno}",
                seconds,
            )
            for code, seconds in sorted(taken.items(), key=lambda item: -item[1])
            if seconds >= fewest
        ]
