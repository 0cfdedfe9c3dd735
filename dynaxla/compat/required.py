"""Import, before anything else does, the private names that dynaxla cannot work without."""

import importlib

from dynaxla.compat.versions import naming_missing_hooks

with naming_missing_hooks():
    for _module in (
        "xla",
        "tensors",
        "operators",
        "symbolic",
        "aot",
        "dynamo",
        "frame_hooks",
        "input_overlap",
        "python_numbers",
        "python_random",
    ):
        importlib.import_module(f"dynaxla.compat.{_module}")
