"""Import jax before jaxlib, which otherwise prints a start-up log, and undo how jax quiets that.

jax sets a variable that is read at once. Left set, it would quiet TensorFlow and child processes.
"""

import importlib
import os
import sys

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"

if "jax" not in sys.modules:
    _was_set = _LOG_LEVEL in os.environ
    importlib.import_module("jax")
    if not _was_set:
        os.environ.pop(_LOG_LEVEL, None)
