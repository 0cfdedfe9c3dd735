"""What `dynaxla run` starts: ``child REPORT PROFILE (script | module) NAME [ARGS]...``.

PROFILE is empty unless one is wanted.
"""

import atexit
import contextlib
import os
import runpy
import sys
from pathlib import Path

from dynaxla import events
from dynaxla.diagnostics.recorder import Recorder


def _profile_from_first_graph(path: Path) -> None:
    """The profiler imports torch, and the program may have variables to set before that."""
    stack, pid = contextlib.ExitStack(), os.getpid()

    def start(_graph: object) -> None:
        from dynaxla.diagnostics.profiler import Profiler

        events.listeners.remove(start)
        profiler = Profiler()
        stack.enter_context(profiler.active(from_now=False))
        stack.callback(lambda: profiler.profile.save(path) if os.getpid() == pid else None)

    events.listeners.append(start)
    atexit.register(stack.close)


def main() -> None:
    report, profile, kind, *sys.argv = sys.argv[1:]
    if profile:
        _profile_from_first_graph(Path(profile))
    recorder = Recorder(Path(report))
    events.listeners.append(recorder)
    atexit.register(recorder.save, complete=True)
    target = sys.argv[0]
    try:
        if kind == "module":
            sys.path.insert(0, os.getcwd())
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
            runpy.run_path(target, run_name="__main__")
    except Exception as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals in (globals(), vars(runpy)):
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(1)


if __name__ == "__main__":
    main()
