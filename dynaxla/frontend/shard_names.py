"""Which glob of the option `shard` a tensor's name matches."""

import fnmatch
import re

from dynaxla.compat.pjrt import Sharding
from dynaxla.ir.plan import Var
from dynaxla.options import Options

_SUBSCRIPT = re.compile(r"\[(\d+)\]|\['([^']*)'\]")


def dotted(name: str) -> str:
    return _SUBSCRIPT.sub(lambda found: f".{found[1] or found[2]}", name)


def matches(glob: str, name: str) -> bool:
    """``self.layers[0].weight`` also goes by ``layers.0.weight``, as in a state dict."""
    spellings = [whole := dotted(name), whole.partition(".")[2]]
    return any(s and fnmatch.fnmatchcase(s, g) for s in spellings for g in (glob, dotted(glob)))


def first_match(name: str, options: Options) -> tuple[str, Sharding] | None:
    return next((entry for entry in options.shard if matches(entry[0], name)), None)


def sharding_for(var: Var, options: Options) -> Sharding | None:
    found = first_match(var.name, options)
    return found and found[1]
