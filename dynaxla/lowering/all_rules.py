"""Importing this imports every module of `rules`, which fills the table."""

import importlib
import pkgutil
from types import ModuleType

from dynaxla.lowering import rules


def import_modules(package: ModuleType) -> None:
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


import_modules(rules)
