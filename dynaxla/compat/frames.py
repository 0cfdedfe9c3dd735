"""A function that Dynamo has traced. A bundle needs it, but not Dynamo's slow import."""

import re
from dataclasses import dataclass
from types import CodeType


@dataclass(frozen=True)
class Frame:
    name: str = "graph"
    file: str = ""
    line: int = 0
    compile_id: str = ""
    """Dynamo's, such as ``0/1``: the frame, and its guard set."""
    code: CodeType | None = None
    parameters: tuple[str, ...] | None = None
    """If `code` is a decorator's wrapper: what its ``*args`` are called in the user's function."""

    def in_own_terms(self, text: str) -> str:
        """``args[0]`` and ``kwargs['mask']`` become ``x`` and ``mask``."""
        if self.code is None or (parameters := self.parameters) is None:
            return text
        first = self.code.co_argcount + self.code.co_kwonlyargcount
        args, kwargs = self.code.co_varnames[first : first + 2]
        text = re.sub(rf"(?<![\w.]){kwargs}\['(\w+)'\]", r"\1", text)

        def named(found: re.Match[str]) -> str:
            return parameters[int(found[1])] if int(found[1]) < len(parameters) else found[0]

        return re.sub(rf"(?<![\w.]){args}\[(\d+)\]", named, text)

    @property
    def guard_set(self) -> int:
        number = self.compile_id.rpartition("/")[2]
        return int(number) if number.isdigit() else 0
